"""Collects single rows, and turns them into batches."""
