"""Single rows, gathered into tablets in the background."""

from iotpool._core.rows.accumulator import Appender
from iotpool.writer.failures import FailedRow, NotDrained, SpoolError
from iotpool.writer.flow import WriterStats
from iotpool.writer.writer import Writer

__all__ = ["Appender", "FailedRow", "NotDrained", "SpoolError", "Writer", "WriterStats"]
