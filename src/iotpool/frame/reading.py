"""Converts a frame into parts: checks its names, times and values, and merges rows that share a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.time_converter import epoch_counts
from iotpool.client import Client
from iotpool.data.batch import Batch, Column, Devices, to_batch, to_label
from iotpool.data.columns import to_column, to_ticks
from iotpool.data.names import column_names, declared_types, device_path, table_name
from iotpool.data.rows import Tablet
from iotpool.data.tags import refuse_attributes
from iotpool.data.types import DataType, Types
from iotpool.errors import DataError
from iotpool.frame.base import Frame, Instants, label_name
from iotpool.frame.parts import Part, merged, without_empty_rows
from iotpool.frame.paths import Places, number_texts, numbered
from iotpool.frame.pivot import Readings, declare, spread
from iotpool.frame.roles import Layout, Roles, assign_roles


class Reader:
    def __init__(self, client: Client, *, time_unit: str | None, aligned: bool, last_wins: bool) -> None:
        self._client, self._aligned, self._last_wins = client, aligned, last_wins
        self._clock = client.clock.with_unit(time_unit)
        self._table_model = client.table_model
        self._spellings: dict[tuple[str, str], str] = {}
        self.places = Places()

    def roles(self, frame: Frame, layout: Layout) -> Roles:
        if not self._table_model:
            return assign_roles(frame, layout, None)
        if layout.target is None or layout.device is not None:
            raise DataError("name the table to write to: a pool with a database writes no device paths")
        name, schema = table_name(layout.target), self._client.schema
        entry = schema.live(name)
        return assign_roles(frame, layout, entry.series if entry else schema.table(self._client.caller, name))

    def read(self, frame: Frame, layout: Layout) -> list[Part]:
        roles = self.roles(frame, layout)
        types = {label_name(label): wanted for label, wanted in (layout.types or {}).items()}
        if not roles.fields:
            raise DataError("the frame has no column of values besides its time and tags")
        if layout.pivot:
            return self._pivot(frame, layout, roles, types)
        types.pop(roles.time_name, None)
        fields = {name: self._field(frame, number, name) for name, number in roles.fields.items()}
        if not self._table_model and roles.device is None and _has_paths(layout.target, fields):
            return self._by_series(self._pathless_times(frame, roles), fields, layout.target, types)
        batch = self._batch(frame, layout, roles, fields, types)
        return [self._part(batch, tuple(fields))]

    def _part(self, batch: Batch, labels: Sequence[str]) -> Part:
        part = merged(Part(batch, labels), self._last_wins)
        return part if self._table_model else without_empty_rows(part)

    def _batch(
        self, frame: Frame, layout: Layout, roles: Roles, fields: dict[str, Column], types: Types
    ) -> Batch:
        if roles.device is not None:
            label = label_name(frame.labels[roles.device])
            ticks, paths = self._pathless_times(frame, roles), self._field(frame, roles.device, label)
            return self._tree_batch(*number_texts(paths, label, device_path), ticks, fields, types)
        assert layout.target is not None
        tablet = Tablet(
            layout.target,
            self._values(frame, roles.time, roles.time_name),
            fields,
            tags={name: self._values(frame, number, name) for name, number in roles.tags.items()},
            attributes={name: self._values(frame, number, name) for name, number in roles.attributes.items()},
            types=types,
            aligned=self._aligned,
        )
        order = self._client.tag_order
        return to_batch(tablet, self._clock, order, table=self._table_model, time_name=roles.time_name)

    def _pivot(self, frame: Frame, layout: Layout, roles: Roles, types: Types) -> list[Part]:
        (name_label, name_column), (value_label, value_column) = roles.fields.items()
        given = to_label(self._values(frame, name_column, name_label), self._clock, name_label, frame.rows)
        names, numbers = number_texts(given, name_label, str)
        if not self._table_model and roles.device is None and _has_paths(layout.target, names):
            series = self.places.of(names, layout.target)
            devices, device_numbers = numbered([path for path, _ in series])
            ticks = self._pathless_times(frame, roles)
            batch = self._tree_batch(devices, device_numbers[numbers], ticks, {}, {})
        else:
            series, batch = [("", name) for name in names], self._batch(frame, layout, roles, {}, {})
        if self._table_model:
            self._refuse_other_spellings(str(batch.devices.table), names)
        values = self._values(frame, value_column, value_label)
        if getattr(values, "dtype", None) != np.object_:  # Objects may have another type for each name.
            values = to_column(values, self._clock, value_label)
        fields, field_numbers = numbered(declare(names, series, types, value_label, table=self._table_model))
        numbers = numbers if len(fields) == len(names) else field_numbers[numbers]
        return spread(Readings(batch, fields, numbers, values, value_label), self._clock, self._last_wins)

    def _refuse_other_spellings(self, table: str, names: Iterable[str]) -> None:
        """Two names that differ only in case may lie in different pieces."""
        for name in names:
            if (first := self._spellings.setdefault((table, name.lower()), name)) != name:
                column_names((first, name), table=True)

    def _by_series(
        self, ticks: NDArray[np.int64], fields: dict[str, Column], target: str | None, types: Types
    ) -> list[Part]:
        """A part for each device that the columns' paths name."""
        devices: dict[str, dict[str, str]] = defaultdict(dict)
        for label, (device, name) in zip(fields, self.places.of(list(fields), target), strict=True):
            if devices[device].setdefault(name, label) != label:
                raise DataError(f"it is the same series as {devices[device][name]!r}", column=label)
        parts = []
        for device, labels in devices.items():
            wishes = {
                name: types[key] for name, label in labels.items() for key in (name, label) if key in types
            }
            columns = {name: fields[label] for name, label in labels.items()}
            batch = self._tree_batch([device], None, ticks, columns, wishes)
            parts.append(self._part(batch, tuple(labels.values())))
        return parts

    def _tree_batch(
        self,
        paths: list[str],
        numbers: NDArray[np.int32] | None,
        ticks: NDArray[np.int64],
        fields: dict[str, Column],
        types: Types,
    ) -> Batch:
        names, wishes = column_names(tuple(fields), table=False), declared_types(types, table=False)
        return Batch(
            Devices(None, paths), ticks, names, fields.values(), numbers, types=wishes, aligned=self._aligned
        )

    def _pathless_times(self, frame: Frame, roles: Roles) -> NDArray[np.int64]:
        """The times of a frame whose devices come from full paths, and so not from tags."""
        refuse_attributes(roles.attributes)
        for name in roles.tags:
            raise DataError("full paths name their own devices, so they take no tags", column=name)
        return to_ticks(self._values(frame, roles.time, roles.time_name), self._clock, roles.time_name)

    def _values(self, frame: Frame, number: int, name: str) -> Any:
        try:
            values = frame.column(number)
            if not isinstance(values, Instants):
                return values
            counts, unit = epoch_counts(values.values)
            missing = np.isnat(values.values)
            validity = np.packbits(~missing, bitorder="little") if missing.any() else None
            return self._clock.instants(Column(DataType.INT64, counts, validity), unit, False)
        except DataError as error:
            error.column = name
            raise

    def _field(self, frame: Frame, number: int, name: str) -> Column:
        column = to_column(self._values(frame, number, name), self._clock, name)
        # The dtype of an empty column is only the guess of whatever made the frame.
        return Column.nulls(column.length) if column.null_count == column.length else column


def _has_paths(target: str | None, names: Iterable[str]) -> bool:
    return target is None or any(name.startswith("root.") for name in names)
