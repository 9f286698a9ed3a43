"""The writer: takes single rows, and stores them in batches in the background."""

from iotpool._core.rows.accumulator import Appender
from iotpool.ingest.failures import FailedRow, NotDrained
from iotpool.writer.buffer import WriterStats
from iotpool.writer.spool import SpoolError
from iotpool.writer.writer import Writer

__all__ = ["Appender", "FailedRow", "NotDrained", "SpoolError", "Writer", "WriterStats"]
