"""Locate a shape model's object in an image, in the manner of an active shape model."""
