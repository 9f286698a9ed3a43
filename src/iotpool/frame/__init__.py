"""Turns data frames, and streams of them, into batches for a load."""

from iotpool.frame.write import write_frame
from iotpool.load import Report

__all__ = ["Report", "write_frame"]
