"""Parses delimited text, numbers and times."""
