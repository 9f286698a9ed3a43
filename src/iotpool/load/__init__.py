"""The engine under frames, imports and copies, which takes batches that know their source rows."""

from iotpool.load.engine import Load, Report

__all__ = ["Load", "Report"]
