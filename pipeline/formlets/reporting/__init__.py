"""Whole analyses, their findings and the HTML report."""
