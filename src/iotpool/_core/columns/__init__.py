"""Typed columns, and the batches that are made of them."""
