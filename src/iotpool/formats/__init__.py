"""Readers of the formats that the importer and the collector share. They know nothing of a server."""
