"""The reading pipeline: discover, read, clean, label and select."""
