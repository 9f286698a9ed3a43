"""Collects single rows in a `RowLog`, and turns a log into batches."""

from collections.abc import Iterable, Sequence
from typing import Any

from iotpool._core.rows.accumulator import Accumulator
from iotpool._core.rows.rowlog import RowLog, device_of
from iotpool._core.rows.transpose import to_batches
from iotpool.data.names import column_names, declared_types, is_unicode, table_name
from iotpool.data.rows import RowRecord
from iotpool.data.tags import TagOrder, label_text, refuse_attributes
from iotpool.data.time import TimeConverter
from iotpool.data.types import UNTYPED, Types
from iotpool.errors import DataError

__all__ = ["Labels", "Origin", "RowAccumulator", "RowLog", "device_of", "joined", "to_batches"]

Labels = tuple[tuple[str, str | None], ...]
Origin = tuple[str, Labels, Labels]
_Given = Sequence[tuple[str, object]]


class RowAccumulator(Accumulator):
    """An `Accumulator` with the rules for names. Each device and each set of fields is checked only once."""

    def __init__(
        self, tag_order: TagOrder, *, table: bool, types: Types | None = None, aligned: bool = True
    ) -> None:
        self._tag_order = tag_order
        self._table = table
        self._defaults = declared_types(types, table=table), bool(aligned)
        self._followed: tuple[str | None, ...] = ()

    def follow(self, precision: str | None, zone_id: str | None, time_unit: str | None) -> None:
        """Count in the server's precision. While that is unknown, rows keep all that `retime` needs."""
        if self._followed != (precision, zone_id, time_unit):
            self.set_time_converter(TimeConverter(precision or "ns", zone_id, time_unit), precision is None)
            self._followed = precision, zone_id, time_unit

    def add_records(self, pairs: Iterable[tuple[str, RowRecord]]) -> None:
        add = self.add_record
        for row, (target, record) in enumerate(pairs):
            if not isinstance(record, RowRecord):
                raise TypeError(f"need a RowRecord, not {type(record).__name__}")
            try:
                add(target, record)
            except DataError as error:
                error.row = row
                raise

    _label = staticmethod(label_text)

    def _describe_origin(self, target: str, tags: _Given, attributes: _Given) -> Origin:
        if not self._table:
            refuse_attributes(dict(attributes))
            return self._tag_order.device(target, dict(tags)), (), ()
        given = (*tags, *attributes)
        names = column_names(tuple([name for name, _ in given]), table=True)
        labels = tuple(zip(names, [_storable(value, name) for name, value in given], strict=True))
        return table_name(target), labels[: len(tags)], labels[len(tags) :]

    def _describe_layout(
        self, given: tuple[str, ...], options: tuple[Any, bool] | None
    ) -> tuple[tuple[str, ...], tuple[int, ...], bool]:
        if self._table and not given:
            raise DataError("a row of a table needs at least one field, which may be None")
        names = column_names(given, table=self._table)
        types, aligned = self._defaults
        if options is not None:
            types, aligned = declared_types(dict(options[0]), table=self._table), options[1]
        return names, tuple([int((types or {}).get(name, UNTYPED)) for name in names]), aligned

    def _check_together(self, origin: Origin, fields: tuple[str, ...]) -> None:
        column_names((*dict(origin[1]), *dict(origin[2]), *fields), table=True)


def _storable(value: object, name: str) -> str | None:
    text = label_text(value, name)
    if text and not is_unicode(text):
        raise DataError("the text is not valid Unicode", column=name)
    return text


def joined(logs: Iterable[RowLog]) -> RowLog:
    whole = RowLog()
    for log in logs:
        whole.extend(log)
    return whole
