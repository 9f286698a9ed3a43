"""The servers of a pool: their sessions, and the one path by which calls reach them."""
