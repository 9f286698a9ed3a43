"""Turns batches into TsFiles, which a server loads faster than tablets."""
