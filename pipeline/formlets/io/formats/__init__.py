"""Readers and writers of vector, table and array formats."""
