"""Times and zones. The rules are compiled, because the writer applies them to every row."""

from iotpool._core.columns.time_converter import ISO_TIME, PER_SECOND, TimeConverter, parse_zone

__all__ = ["ISO_TIME", "PER_SECOND", "TimeConverter", "parse_zone"]
