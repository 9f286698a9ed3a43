"""Hands a pool's resources to borrowers and takes them back."""
