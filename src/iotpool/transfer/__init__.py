"""Backup and migration: exports to a folder, restores from one, and copies between servers."""
