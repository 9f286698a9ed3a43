"""Encodes requests, exchanges them with a server, and decodes the replies."""
