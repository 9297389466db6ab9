"""The HTML page of a report, with its scripts and style."""
