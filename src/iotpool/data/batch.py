"""Makes a `Batch` of a `Tablet`: checks its names, converts its columns and finds its devices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch, Devices
from iotpool._core.columns.column import Column
from iotpool._core.columns.sort import distinct_rows
from iotpool._core.columns.time_converter import TimeConverter
from iotpool.data.columns import is_column, to_column, to_ticks
from iotpool.data.names import column_names, declared_types, device_path, table_name
from iotpool.data.rows import Tablet
from iotpool.data.tags import TagOrder, label_text, refuse_attributes, tag_path
from iotpool.data.types import DataType
from iotpool.errors import DataError

__all__ = ["Batch", "Column", "Devices", "text_at", "to_batch", "to_label"]

_Label = Column | str | None


def to_batch(
    tablet: Tablet,
    time_converter: TimeConverter,
    tag_order: TagOrder,
    *,
    table: bool,
    time_name: str = "time",
) -> Batch:
    """The batch of a tablet, whose columns, tags and attributes may also be ready `Column` objects."""
    times = to_ticks(tablet.times, time_converter, time_name)
    # Copies, or a change between the reading of names and of values would mix them up.
    given_columns = dict(tablet.columns.items())
    given_tags, given_attributes = dict(tablet.tags or {}), dict(tablet.attributes or {})
    labelled = (*given_tags, *given_attributes) if table else ()
    names = column_names((*given_columns, *labelled), table=table)
    columns = [_field(values, time_converter, name, len(times)) for name, values in given_columns.items()]
    tags = {name: _label(values, time_converter, name, len(times)) for name, values in given_tags.items()}
    if table:
        keys, numbers = _find_devices(tags, lambda key: key)
        tag_names = names[len(columns) : len(columns) + len(tags)]
        attributes = {
            stored: _last_of_each_device(
                _label(values, time_converter, name, len(times)), name, numbers, len(keys)
            )
            for stored, (name, values) in zip(
                names[len(columns) + len(tags) :], given_attributes.items(), strict=True
            )
        }
        devices = Devices(table_name(tablet.target), keys, tag_names, attributes)
    else:
        refuse_attributes(given_attributes)
        path = device_path(tablet.target)
        tags = {name: tags[name] for name in tag_order.arrange(path, tuple(tags))}
        keys, numbers = _find_devices(tags, lambda key: tag_path(path, tags, key))
        devices = Devices(None, keys)
    types = declared_types(tablet.types, table=table)
    return Batch(devices, times, names[: len(columns)], columns, numbers, types=types, aligned=tablet.aligned)


def _field(values: Any, time_converter: TimeConverter, name: str, rows: int) -> Column:
    column = values if type(values) is Column else to_column(values, time_converter, name)
    if column.length != rows:
        raise DataError(f"it has {len(column)} values for {rows} times", column=name)
    return column


def _label(values: Any, time_converter: TimeConverter, name: str, rows: int) -> _Label:
    return to_label(values, time_converter, name, rows) if is_column(values) else label_text(values, name)


def to_label(values: Any, time_converter: TimeConverter, name: str, rows: int) -> Column:
    """A column whose cells `text_at` reads as names."""
    if getattr(getattr(values, "type", None), "extension_name", None) == "arrow.uuid":
        values = values.to_pylist()
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.object_:
        values = [value if type(value) is str else label_text(value, name) for value in values]
    column = _field(values, time_converter, name, rows)
    if column.type == DataType.TIMESTAMP:
        raise DataError("a tag or attribute must be text, not a datetime", column=name)
    return column


def text_at(label: _Label, row: int, name: str) -> str | None:
    """The text of a tag or attribute in one row."""
    if not isinstance(label, Column):
        return label
    value = label.value(row)
    if value is None or type(value) is str:
        return value
    if label.type == DataType.DATE:
        return f"{value // 10000}-{value // 100 % 100:02}-{value % 100:02}"
    return label_text(np.float32(value) if label.type == DataType.FLOAT else value, name)


def _find_devices(
    tags: Mapping[str, _Label], make_key: Callable[[tuple[str | None, ...]], Any]
) -> tuple[list[Any], NDArray[np.int32] | None]:
    """The key of each distinct device, and each row's device number if there can be several."""
    if not tags:
        return [make_key(())], None
    varying = [label for label in tags.values() if isinstance(label, Column)]
    numbers, first_rows = distinct_rows(varying) if varying else (None, None)
    keys = []
    for row in [0] if first_rows is None else first_rows.tolist():
        try:
            keys.append(make_key(tuple([text_at(label, row, name) for name, label in tags.items()])))
        except DataError as error:
            error.row = row if varying else None
            raise
    distinct = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if numbers is not None and len(distinct) < len(keys):  # 0.0 and -0.0 have one text
        numbers = np.array([distinct[key] for key in keys], np.int32)[numbers]
    return list(distinct), numbers


def _last_of_each_device(
    label: _Label, name: str, numbers: NDArray[np.int32] | None, count: int
) -> list[str | None]:
    """The server keeps an attribute's last value, so find it before sorting changes which is last."""
    if not isinstance(label, Column):
        return [label] * count
    rows = np.flatnonzero(label.present())
    last = np.full(count, -1)
    np.maximum.at(last, np.zeros_like(rows) if numbers is None else numbers[rows], rows)
    return [None if row < 0 else text_at(label, row, name) for row in last.tolist()]
