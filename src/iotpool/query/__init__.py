"""Runs SQL, and reads its results."""
