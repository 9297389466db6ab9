"""Parse tables of points independently of the file format, and convert shapes to such tables."""
