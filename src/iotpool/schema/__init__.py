"""Knows the types of the server's series, and casts batches to them."""
