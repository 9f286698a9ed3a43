"""Converts frames into batches, checking their names, times and values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.sort import distinct_rows
from iotpool._core.columns.time_converter import epoch_counts
from iotpool._core.columns.values import mixed_type
from iotpool.client import Client
from iotpool.data.batch import Batch, Column, Devices, text_at, to_batch, to_label
from iotpool.data.columns import to_column, to_ticks
from iotpool.data.names import (
    column_names,
    declared_types,
    device_path,
    join_path,
    split_path,
    split_series,
    table_name,
)
from iotpool.data.origin import Origin, Rows, Source
from iotpool.data.pivot import pivot
from iotpool.data.rows import Tablet
from iotpool.data.tags import refuse_attributes
from iotpool.data.types import UNTYPED, DataType, Types, parse_type
from iotpool.errors import DataError
from iotpool.frame.inputs import Frame, Instants, label_name
from iotpool.frame.roles import Layout, Roles, assign_roles

T = TypeVar("T")

TypesSeen = dict[str, set[int]]
"""For each column whose type the user has not named, the types that it had in the pieces of a frame."""


class Converter:
    """Converts the frames of one write, and remembers what must hold for all of them together."""

    def __init__(self, client: Client, layout: Layout) -> None:
        self._client, self.layout = client, layout
        self._time_converter = client.time_converter.with_unit(layout.time_unit)
        self._table_model = client.table_model
        self._spellings: dict[str, str] = {}
        self.paths = PathRule()

    def convert(
        self, frame: Frame, source: Source | None = None, *, check_types: bool = False
    ) -> list[Batch]:
        """``check_types`` requires a column for each name in ``types``: a misspelt one would be ignored."""
        layout, roles = self.layout, self._roles(frame)
        types = {label_name(label): wanted for label, wanted in (layout.types or {}).items()}
        if not roles.fields:
            raise DataError("the frame has no column of values besides its time and tags")
        if layout.pivot:
            return self._pivot(frame, roles, types, source)
        if check_types and types:
            self._check_types(roles, types)
        types.pop(roles.time_name, None)
        fields = {name: self._field(frame, number, name) for name, number in roles.fields.items()}
        if self._has_paths(roles, fields):
            return self._by_path(self._times(frame, roles), fields, types, source)
        batch = self._batch(frame, roles, fields, types)
        labels = dict(zip(batch.names, fields, strict=True)) if self._table_model else None
        return [batch.replace(source=Origin(source, None, labels))]

    def note_types(self, seen: TypesSeen, batches: Iterable[Batch]) -> None:
        for batch in batches:
            for name, column in zip(batch.names, batch.columns, strict=True):
                if column.type != UNTYPED and name not in (batch.types or ()):
                    label = name if self.layout.pivot else Origin.of(batch).label(name)
                    seen.setdefault(label, set()).add(column.type)

    def _roles(self, frame: Frame) -> Roles:
        client, layout = self._client, self.layout
        if not self._table_model:
            return assign_roles(frame, layout, None)
        if layout.target is None:
            raise DataError("name the table to write to: a pool with a database writes no device paths")
        name = table_name(layout.target)
        entry = client.schema.live(name)
        roles = assign_roles(
            frame, layout, entry.series if entry else client.schema.table(client.executor, name)
        )
        for device in roles.dropped_devices:
            self.paths.admit(name, device)
        return roles

    def _check_types(self, roles: Roles, types: Types) -> None:
        names = {roles.time_name, *roles.tags, *roles.attributes, *roles.fields}
        if self._table_model:
            names = set(map(str.lower, names))
        else:
            names |= {split_series(name)[1] for name in roles.fields if name.startswith("root.")}
        for name in types:
            if (name.lower() if self._table_model else name) not in names:
                raise DataError("types= names it, but there is no such column", column=name)

    def _has_paths(self, roles: Roles, names: Iterable[str]) -> bool:
        if self._table_model or roles.device is not None:
            return False
        return self.layout.target is None or "root." in [name[:5] for name in names]

    def _batch(self, frame: Frame, roles: Roles, fields: dict[str, Column], types: Types) -> Batch:
        target = self.layout.target
        if roles.device is not None:
            label = label_name(frame.labels[roles.device])
            ticks, column = self._times(frame, roles), self._field(frame, roles.device, label)
            paths, numbers = _number_texts(
                column, label, lambda path: self.paths.device(device_path(path), target)
            )
            return self._tree_batch(paths, numbers, ticks, fields, types)
        assert target is not None
        tablet = Tablet(
            target,
            self._values(frame, roles.time, roles.time_name),
            fields,
            tags={name: self._values(frame, number, name) for name, number in roles.tags.items()},
            attributes={name: self._values(frame, number, name) for name, number in roles.attributes.items()},
            types=types,
            aligned=self.layout.aligned,
        )
        order = self._client.tag_order
        return to_batch(
            tablet, self._time_converter, order, table=self._table_model, time_name=roles.time_name
        )

    def _by_path(
        self, ticks: NDArray[np.int64], fields: dict[str, Column], types: Types, source: Source | None
    ) -> list[Batch]:
        """A batch for each device that the columns' paths name."""
        devices: dict[str, dict[str, str]] = defaultdict(dict)
        for label in fields:
            device, name = self.paths.series(label, self.layout.target)
            if devices[device].setdefault(name, label) != label:
                raise DataError(f"it is the same series as {devices[device][name]!r}", column=label)
        batches = []
        for device, labels in devices.items():
            declared = {
                name: types[key] for name, label in labels.items() for key in (name, label) if key in types
            }
            columns = {name: fields[label] for name, label in labels.items()}
            batch = self._tree_batch([device], None, ticks, columns, declared)
            batches.append(batch.replace(source=Origin(source, None, labels)))
        return batches

    def _pivot(self, frame: Frame, roles: Roles, types: Types, source: Source | None) -> list[Batch]:
        (name_label, name_column), (value_label, value_column) = roles.fields.items()
        given = to_label(
            self._values(frame, name_column, name_label), self._time_converter, name_label, frame.rows
        )
        names, numbers = _number_texts(given, name_label, str)
        if self._has_paths(roles, names):
            series = [self.paths.series(name, self.layout.target) for name in names]
            devices, device_numbers = _numbered([path for path, _ in series])
            batch = self._tree_batch(devices, device_numbers[numbers], self._times(frame, roles), {}, {})
        else:
            series, batch = [("", name) for name in names], self._batch(frame, roles, {}, {})
        for name in names if self._table_model else ():
            # Two names that differ only in case may lie in different pieces.
            if (first := self._spellings.setdefault(name.lower(), name)) != name:
                column_names((first, name), table=True)
        values = self._values(frame, value_column, value_label)
        if getattr(values, "dtype", None) != np.object_:  # Objects may have another type for each name.
            values = to_column(values, self._time_converter, value_label)
        batch = batch.replace(source=Origin(source))
        batches = []
        for fields, field_numbers in _layers(series, self._declared(names, series, types, value_label)):
            declared = {field: kind for field, kind in fields.items() if kind != UNTYPED}
            batches += pivot(
                batch,
                list(fields),
                field_numbers[numbers],
                values,
                types=declared,
                label=value_label,
                time_converter=self._time_converter,
            )
        return batches

    def _declared(
        self, names: Sequence[str], series: Sequence[tuple[str, str]], types: Types, value_label: str
    ) -> list[int]:
        """The type for each name of a pivot. ``types`` may give it for the name, its field or all values."""
        fold = str.lower if self._table_model else str
        wanted = {fold(name): parse_type(kind, name) for name, kind in types.items()}
        own = {
            each: wanted[fold(name)] for name, each in zip(names, series, strict=True) if fold(name) in wanted
        }
        default = UNTYPED if value_label in names else wanted.get(fold(value_label), UNTYPED)
        return [own.get(each, wanted.get(each[1], default)) for each in series]

    def _tree_batch(
        self,
        paths: list[str],
        numbers: Rows | None,
        ticks: NDArray[np.int64],
        fields: dict[str, Column],
        types: Types,
    ) -> Batch:
        names, declared = column_names(tuple(fields), table=False), declared_types(types, table=False)
        return Batch(
            Devices(None, paths),
            ticks,
            names,
            fields.values(),
            numbers,
            types=declared,
            aligned=self.layout.aligned,
        )

    def _times(self, frame: Frame, roles: Roles) -> NDArray[np.int64]:
        """The times of a frame whose devices come from full paths, and so not from tags."""
        refuse_attributes(roles.attributes)
        for name in roles.tags:
            raise DataError("full paths name their own devices, so they take no tags", column=name)
        return to_ticks(
            self._values(frame, roles.time, roles.time_name), self._time_converter, roles.time_name
        )

    def _values(self, frame: Frame, number: int, name: str) -> Any:
        try:
            values = frame.column(number)
            if not isinstance(values, Instants):
                return values
            counts, unit = epoch_counts(values.values)
            missing = np.isnat(values.values)
            validity = np.packbits(~missing, bitorder="little") if missing.any() else None
            return self._time_converter.instants(Column(DataType.INT64, counts, validity), unit, False)
        except DataError as error:
            error.column = name
            raise

    def _field(self, frame: Frame, number: int, name: str) -> Column:
        column = to_column(self._values(frame, number, name), self._time_converter, name)
        # The dtype of an empty column is only the guess of whatever made the frame.
        return Column.nulls(column.length) if column.null_count == column.length else column


class PathRule:
    """Decides where full paths go. Those under the target are kept; a single other device moves to it.

    That holds for all frames of a write together, or two devices could end up as one.
    """

    def __init__(self) -> None:
        self.examples: dict[str, str] = {}
        """For each target, one of the other devices that paths have named."""

    def series(self, label: str, target: str | None) -> tuple[str, str]:
        """The device and field of a label, which is a full path or else a field of ``target``."""
        if not label.startswith("root."):
            if target is None:
                raise DataError("it is not a full path, so name a target to write it to", column=label)
            return device_path(target), label
        try:
            _, *nodes, field = split_path(label)
            device = device_path(join_path(nodes))
        except DataError as error:
            error.column = label
            raise
        return self.device(device, target), field

    def device(self, device: str, target: str | None) -> str:
        if target is None or device == (target := device_path(target)):
            return device
        self.admit(target, device)
        return device if device.startswith(f"{target}.") else target

    def admit(self, target: str, device: str) -> None:
        first = self.examples.setdefault(target, device)
        if first != device and not (first.startswith(f"{target}.") and device.startswith(f"{target}.")):
            advice = (
                "leave out the target to write to those paths, or change them"
                if target.startswith("root.")
                else "query with ALIGN BY DEVICE, whose column Device becomes a tag"
            )
            raise DataError(
                f"the paths name several devices, such as {first} and {device}, that would become one"
                f" in {target}; {advice}"
            )


def with_common_types(layout: Layout, seen: Mapping[str, set[int]]) -> Layout:
    """The layout with a type for each of these columns that holds all that it was seen to have."""
    common = {label: DataType(mixed_type(sorted(kinds))) for label, kinds in seen.items()}
    return replace(
        layout, types=common | {label_name(key): kind for key, kind in (layout.types or {}).items()}
    )


def _layers(series: Sequence[tuple[str, str]], declared: Sequence[int]) -> list[tuple[dict[str, int], Rows]]:
    """Fields with their types, and each name's number among them or -1.

    There is one such layer, unless paths give a field different types in different devices.
    """
    layers: list[tuple[dict[str, int], Rows]] = []
    distinct, numbers = _numbered([(field, kind) for (_, field), kind in zip(series, declared, strict=True)])
    for number, (field, kind) in enumerate(distinct):
        if all(field in fields for fields, _ in layers):
            layers.append(({}, np.full(len(distinct), -1, np.int32)))
        fields, renumbered = next(layer for layer in layers if field not in layer[0])
        renumbered[number] = len(fields)
        fields[field] = kind
    return [(fields, renumbered[numbers]) for fields, renumbered in layers]


def _numbered(items: Sequence[T]) -> tuple[list[T], Rows]:
    """The distinct items, and the number of each one given."""
    numbers = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(numbers), np.array([numbers[item] for item in items], np.int32)


def _number_texts(column: Column, label: str, canonical: Callable[[str], str]) -> tuple[list[str], Rows]:
    """`_numbered` for the cells of a column, none of which may be null."""
    numbers, first_rows = distinct_rows([column])
    texts = []
    for row in first_rows.tolist():
        try:
            if (text := text_at(column, row, label)) is None:
                raise DataError("the name is missing")
            texts.append(canonical(text))
        except DataError as error:
            error.column, error.row = label, row
            raise
    distinct, renumbered = _numbered(texts)
    return distinct, numbers if len(distinct) == len(texts) else renumbered[numbers]
