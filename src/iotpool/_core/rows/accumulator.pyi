from collections.abc import Iterable, Mapping
from typing import Any

from iotpool._core.columns.time_converter import TimeConverter
from iotpool._core.rows.rowlog import RowLog

class Appender:
    def __call__(self, time: Any, values: Iterable[Any]) -> None: ...
    def try_write(self, time: Any, values: Iterable[Any]) -> bool: ...

class Accumulator:
    limit: int
    ripe_size: int
    accepted: int
    log: RowLog
    def set_time_converter(self, converter: TimeConverter, provisional: bool = False) -> None: ...
    def write(
        self,
        target: str,
        time: Any,
        fields: Mapping[str, Any],
        tags: Mapping[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None: ...
    def try_write(
        self,
        target: str,
        time: Any,
        fields: Mapping[str, Any],
        tags: Mapping[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> bool: ...
    def appender(
        self, target: str, names: Iterable[str], tags: Mapping[str, Any] | None = None
    ) -> Appender: ...
    def add_record(self, target: str, record: Any, log: RowLog | None = None) -> None: ...
    def take(self) -> RowLog: ...
    def _on_growth(self) -> None: ...
    def _on_full(self, size: int, wait: bool) -> bool | None: ...
