"""Says what each column of a file is for: time, tag, field, or nothing."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from iotpool.data.names import device_path, join_path, split_path, table_name
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats.layout import TYPED_NAME
from iotpool.formats.source import REJECT_COLUMNS, UNNAMED, Block, Source
from iotpool.formats.time_columns import time_candidates
from iotpool.importer.options import Options

ROW_NUMBERS = "row-numbers"

_TYPED = re.compile(rf"(.+){TYPED_NAME}", re.DOTALL)
_INDEX_NAME = re.compile(rf"{UNNAMED}1|Unnamed: 0|\.\.\.1|__index_level_0__")
_COUNTER_NAME = re.compile(
    r"#|no\.?|nr\.?|index|idx|row|row[ _]?(no|nr|num|number)|rownames|序号", re.IGNORECASE
)


class Field(NamedTuple):
    """``target`` is None where each row names its own device."""

    target: str | None
    name: str
    declared: DataType | None = None


@dataclass(frozen=True)
class Destination:
    """What the server's side says about the columns."""

    table: bool
    #: The columns of the table, if it exists.
    tags: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()


def unknown_column(option: str, name: str, columns: Sequence[str]) -> str:
    known = ", ".join(columns[:30]) + ", ..." * (len(columns) > 30)
    return f"{option} names {name!r}, but the columns are {known}"


class Roles:
    def __init__(self, source: Source, sample: Block, options: Options, destination: Destination) -> None:
        self._source, self._options, self.table = source, options, destination.table
        self._names = list(dict.fromkeys([*source.names, *sample.columns]))
        self._by_lower_case: dict[str, list[str]] = {}
        for name in self._names:
            self._by_lower_case.setdefault(name.strip().lower(), []).append(name)
        # Of several files, only some may have an excluded column; and a JSON key may come late.
        self.excluded = self._find(options.exclude, None)
        self.ignored = {name: "excluded" for name in self.excluded if name in self._names}
        self.ignored |= dict.fromkeys(set(REJECT_COLUMNS) & set(self._names), "added by an earlier import")
        self.pivot = self._find(options.pivot, "--pivot")
        self.tags = self._find(options.tags, "--tags")
        self.attributes = self._find(options.attributes, "--attributes")
        self.time = self._find(options.time, "--time")
        self.device = self._device_column(sample)
        self.time = self.time or self._find_time(sample)
        taken = self._taken()
        for name in taken:
            if taken.count(name) > 1:
                raise source.input.error(f"the column {name!r} is given more than one role")
        self._check_against(destination)
        self.tags += tuple(name for name in self._free() if name.lower() in destination.tags)
        self.attributes += tuple(name for name in self._free() if name.lower() in destination.attributes)
        self.ignored |= dict.fromkeys(self._row_numbers(sample), ROW_NUMBERS)
        self.labels = (*filter(None, [self.device]), *self.tags, *self.attributes, *self.pivot[:1])
        #: The labels on which a value's series depends, where that can affect its type.
        self.keys = self.pivot[:1] if self.table else self.labels
        self._not_values = {*self.time, *self.labels, *self.ignored, *self.excluded}
        if options.target and not self.table and not options.target.startswith("root."):
            raise DataError(
                f"--to {options.target} is not a path that starts with root.; a table needs --database"
            )
        self.target = options.target and (table_name if self.table else device_path)(options.target)
        if self.attributes and not self.table:
            raise DataError("only the table model has attributes; choose it with --database")

    def is_value(self, column: str) -> bool:
        return column not in self._not_values

    def field(self, column: str) -> Field:
        """Where a column's values go. With ``--pivot``, ``column`` is one of the names."""
        typed = None if self.pivot else _TYPED.fullmatch(column)
        target, name = self.target, typed[1] if typed else column
        if self.device is not None:
            target = None
            with suppress(DataError):
                (name,) = split_path(name) if name.startswith("`") else [name]
        elif name.startswith("root.") and not self.pivot and not self.tags and not self.table:
            try:
                *nodes, name = split_path(name)[1:]
                target = join_path(nodes)
            except DataError as error:
                raise self._source.input.error(f"column {column!r}: {error}") from error
        elif target is None:
            example = "TABLE" if self.table else "root.plant.pump1, or --database DB --to TABLE"
            raise self._source.input.error(f"say where {column!r} goes with --to {example}")
        types = self._options.types
        given = types.get(column, types.get(self.pivot[1] if self.pivot else name))
        return Field(target, name, DataType[typed[2]] if typed and given is None else given)

    def _find(self, wanted: Sequence[str], option: str | None) -> tuple[str, ...]:
        """The columns that an option names, in any letter case. Without ``option``, they need not exist."""
        found = []
        while wanted:
            # The command has cut its lists at every comma, also at those inside a name.
            ways = ((count, self._column(",".join(wanted[:count]))) for count in range(len(wanted), 0, -1))
            count, name = next(((count, name) for count, name in ways if name), (1, None))
            if name is None and option is not None:
                raise self._source.input.error(unknown_column(option, wanted[0], self._names))
            found.append(name or wanted[0])
            wanted = wanted[count:]
        return tuple(found)

    def _column(self, name: str) -> str | None:
        alike = self._by_lower_case.get(name.strip().lower(), [])
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def _check_against(self, table: Destination) -> None:
        for option, names, others in (
            ("--tags", self.tags, table.attributes),
            ("--attributes", self.attributes, table.tags),
        ):
            for name in names:
                if name.lower() in others + table.fields:
                    raise DataError(f"{option} names {name!r}, which is another kind of column in the table")

    def _taken(self) -> list[str]:
        return [*self.time, *self.tags, *self.attributes, *self.pivot, *self.ignored]

    def _free(self) -> list[str]:
        taken = set(self._taken())
        return [name for name in self._names if name not in taken]

    def _device_column(self, sample: Block) -> str | None:
        """The second column of IoTDB's ``Time,Device,...`` form."""
        second = [name for name in self._names if name not in REJECT_COLUMNS][1:2]
        if self.table or not second or second[0].lower() != "device" or second[0] not in self._free():
            return None
        paths = sample.columns[second[0]][:100].to_pylist()
        return second[0] if any(str(path).startswith("root.") for path in paths) else None

    def _find_time(self, sample: Block) -> tuple[str, ...]:
        free = [name for name in self._free() if name in sample.columns]
        if self._source.iotdb and free and free[0].lower() == "time":
            return (free[0],)
        choices = time_candidates({name: sample.columns[name] for name in free})
        if not choices:
            raise self._source.input.error(
                f"no column of times was found among {', '.join(free[:30])}; name it with --time"
            )
        if len(choices) > 1:
            listed = " or ".join(f"--time {','.join(choice)!r}" for choice in choices[:5])
            raise self._source.input.error(f"more than one column could be the time; say {listed}")
        return choices[0]

    def _row_numbers(self, sample: Block) -> list[str]:
        """A leading column of row numbers, or the index that pandas adds to Parquet files."""
        free = self._free()
        return [name for name in free[:1] + free[-1:] if self._counts_rows(name, sample.columns)]

    def _counts_rows(self, name: str, columns: Mapping[str, pa.Array]) -> bool:
        first = name == next(column for column in self._names if column not in REJECT_COLUMNS)
        index = _INDEX_NAME.fullmatch(name)
        if name not in columns or not (index or (first and _COUNTER_NAME.fullmatch(name))):
            return False
        if self._names[0] == REJECT_COLUMNS[0]:
            return ROW_NUMBERS in self._source.conventions
        sample = columns[name][:100].to_pylist()
        numbers = [int(cell) for cell in map(str, sample) if cell.isdecimal() and len(cell) < 19]
        if len(numbers) * 2 <= len(sample):
            return False
        return bool(index) or (numbers[0] <= 1 and numbers == sorted(set(numbers)))
