"""Errors, units, options, the schema, result kinds and the shape table."""
