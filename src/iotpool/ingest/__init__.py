"""The one write path: sends batches in order, and restores what a crash of the server took."""
