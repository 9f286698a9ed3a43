"""Encodes the data of a TsFile."""
