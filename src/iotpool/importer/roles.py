"""Says what each column of a file is for (time, tag, field or nothing) and where its values go."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from iotpool.data.names import join_path, split_path, table_name, tree_node
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.data.time_column import text_candidates
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats.delimited import TYPED_NAME
from iotpool.formats.source import REJECT_COLUMNS, UNNAMED, Block, Source
from iotpool.formats.times import sample_of
from iotpool.importer.options import Options

ROW_NUMBERS = "row-numbers"

# Rejects files have such columns, to say where each row came from and why it was rejected.
_OWN_PREFIX = "iotpool_"
_SHOWN_NAMES = 30
_SAMPLE_ROWS = 100
_TYPED = re.compile(rf"(.+){TYPED_NAME}", re.DOTALL)
_NODE = re.compile(r"(?:`((?:[^`]|``)+)`|([^.`*]+))(?:\.(?!\Z)|\Z)")
_INDEX_NAME = re.compile(rf"{UNNAMED}1|Unnamed: 0|\.\.\.1|__index_level_0__")
_COUNTER_NAME = re.compile(r"(?i)#|no\.?|nr\.?|index|idx|row|row[ _]?(no|nr|num|number)|rownames|序号")
_YEAR_NAME = re.compile(r"(?i)year|yr|yy|yyyy|jahr")
_INTERVAL = re.compile(r".*\d:\d\d.*( to | ?[-\u2013/] ?).*\d:\d\d")

Types = Mapping[str, int]


class TableColumns(NamedTuple):
    """The names in an existing table, by their kind."""

    tags: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServerFacts:
    """What reading needs to know of the server. The defaults describe an empty one."""

    time_converter: TimeConverter
    table_model: bool = False
    table: Callable[[str], TableColumns] = lambda _: TableColumns()
    #: Given devices or tables, and names of fields: the types of the series that exist in each.
    lookup: Callable[[Sequence[str], Sequence[str]], Sequence[Types]] = lambda targets, _: [{}] * len(targets)
    tag_order: TagOrder = field(default_factory=TagOrder)


class Field(NamedTuple):
    """Where a column's values go. ``target`` is None where each row names its own device."""

    target: str | None
    name: str
    declared: DataType | None = None


def path_nodes(path: str) -> list[str]:
    """The nodes below ``root`` of a path as people write it: ``root.farm.WTG-01`` needs no backticks."""
    matches = list(_NODE.finditer(path))
    if not path.startswith("root.") or "".join(match[0] for match in matches) != path:
        raise DataError(f"{path!r} is not a path such as root.plant.pump1")
    return [match[2] or match[1].replace("``", "`") for match in matches[1:]]


def unknown_column(option: str, name: str, columns: Sequence[str]) -> str:
    return f"{option} names {name!r}, but the columns are {_listed(columns)}"


class Roles:
    """The roles of one file's columns, from the options, the existing table and a sample of its rows.

    Columns go by their names in the file. ``--rename`` applies only to what is stored, in `renamed`.
    """

    def __init__(self, source: Source, sample: Block, options: Options, facts: ServerFacts) -> None:
        self._source, self._sample, self._options = source, sample, options
        self.table = facts.table_model
        self._names = list(dict.fromkeys([*source.names, *sample.columns]))
        self._by_lower_case: dict[str, list[str]] = {}
        for name in self._names:
            for spelling in {name.strip().lower(), self.renamed(name).lower()}:
                self._by_lower_case.setdefault(spelling, []).append(name)
        self.target = self._find_target()
        # Of several files, only some may have an excluded column; and a JSON key may come late.
        self.excluded = self._find(options.exclude, None)
        self.ignored = {name: "excluded" for name in self.excluded if name in self._names}
        self.ignored |= {name: "added by iotpool" for name in self._names if name.startswith(_OWN_PREFIX)}
        self.pivot = self._find(options.pivot, "--pivot")
        self.attributes = self._find(options.attributes, "--attributes")
        if self.attributes and not self.table:
            raise DataError("only the table model has attributes; choose it with --database")
        self.tags = self._find_tags()
        self.time = self._find(options.time, "--time") or source.time
        self.device = self._find_device()
        self.time = self.time or self._find_time()
        taken = self._taken()
        for name in taken:
            if taken.count(name) > 1:
                raise source.input.error(f"the column {name!r} is given more than one role")
        if self.table and self.target:
            self._follow_table(facts.table(self.target))
        free = self._free()
        self.ignored |= {name: ROW_NUMBERS for name in free[:1] + free[-1:] if self._numbers_rows(name)}
        #: The columns that say which device a row belongs to, and what its attributes are.
        self.labels = (*filter(None, [self.device]), *self.tags, *self.attributes)
        self._not_values = {*self.time, *self.labels, *self.pivot[:1], *self.ignored, *self.excluded}

    def is_value(self, column: str) -> bool:
        return column not in self._not_values and not column.startswith(_OWN_PREFIX)

    def renamed(self, name: str) -> str:
        return self._options.rename.get(name, name)

    def field(self, column: str) -> Field:
        """Where a column's values go. With ``--pivot``, ``column`` is one of the names."""
        heading = self.renamed(column)
        typed = None if self.pivot else _TYPED.fullmatch(heading)
        target, name = self.target, typed[1] if typed else heading
        if self.device is not None:
            target = None
            with suppress(DataError):
                (name,) = split_path(name) if name.startswith("`") else [name]
        elif name.startswith("root.") and not self.pivot and not self.tags and not self.table:
            try:
                *nodes, name = path_nodes(name)
                target = join_path(nodes)
            except DataError as error:
                raise self._source.input.error(f"column {column!r}: {error}") from error
        elif target is None:
            example = "TABLE" if self.table else "root.plant.pump1, or --database DB --to TABLE"
            raise self._source.input.error(f"nothing says where {column!r} goes; add --to {example}")
        name = self.renamed(name) if heading == column else name
        spellings = (heading, column, *([self.pivot[1]] if self.pivot else [name]))
        given = next((self._options.types[each] for each in spellings if each in self._options.types), None)
        return Field(target, name, DataType[typed[2]] if typed and given is None else given)

    def _find_target(self) -> str | None:
        given, measurement = self._options.target, self._source.measurement
        if self.table:
            return table_name(name) if (name := given or measurement) else None
        if given is None:
            return None
        if not given.startswith("root."):
            raise DataError(f"--to {given} is not a path that starts with root.; a table needs --database")
        path = join_path(path_nodes(given))
        try:
            return path if measurement is None else f"{path}.{tree_node(measurement)}"
        except DataError as error:
            raise self._source.input.error(str(error)) from error

    def _find_tags(self) -> tuple[str, ...]:
        """The file's constant tags, the format's own, then ``--tags``, which may also place the others."""
        named, source = self._find(self._options.tags, "--tags"), self._source
        constant = [name for name, _ in source.input.tags]
        for name in constant:
            if name in source.names and name not in self.excluded:
                raise source.input.error(
                    f"{name!r} is both a column and a tag for the whole file; give the tag another name"
                )
            self.ignored.pop(name, None)
        own = [name for name in source.tags if name not in self.excluded and name not in self.attributes]
        return (*(name for name in constant + own if name not in named), *named)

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

    def _follow_table(self, table: TableColumns) -> None:
        """An existing table's tags and attributes need not be named, and cannot be named as anything else."""
        for kind, names, others in (
            ("a tag", self.tags, table.attributes),
            ("an attribute", self.attributes, table.tags),
        ):
            for name in names:
                if self.renamed(name).lower() in others + table.fields:
                    raise DataError(
                        f"{name!r} is given as {kind}, but is another kind of column in {self.target}"
                    )
        self.tags += tuple(name for name in self._free() if self.renamed(name).lower() in table.tags)
        self.attributes += tuple(
            name for name in self._free() if self.renamed(name).lower() in table.attributes
        )

    def _taken(self) -> list[str]:
        return [*self.time, *self.tags, *self.attributes, *self.pivot, *self.ignored]

    def _free(self) -> list[str]:
        taken = set(self._taken())
        return [name for name in self._names if name not in taken]

    def _first_cells(self, name: str) -> list[str]:
        return [str(cell) for cell in self._sample.column(name)[:_SAMPLE_ROWS].to_pylist()]

    def _find_device(self) -> str | None:
        """The second column of IoTDB's ``Time,Device,...`` form."""
        second = [name for name in self._names if not name.startswith(_OWN_PREFIX)][1:2]
        if self.table or not second or second[0].lower() != "device" or second[0] not in self._free():
            return None
        return second[0] if any(path.startswith("root.") for path in self._first_cells(second[0])) else None

    def _find_time(self) -> tuple[str, ...]:
        error, sample = self._source.input.error, self._sample
        free = {self.renamed(name): name for name in self._free() if name in sample.columns}
        if self._source.iotdb and (first := next(iter(free), "")).lower() == "time":
            return (free[first],)
        choices = text_candidates(
            list(free), lambda name: sample_of(sample.columns[free[name]][:_SAMPLE_ROWS])
        )
        choices = [tuple(map(free.__getitem__, choice)) for choice in choices]
        if not choices:
            raise error(self._why_no_time(list(free.values())))
        if len(choices) > 1:
            listed = " or ".join(f"--time {shlex.quote(','.join(choice))}" for choice in choices[:5])
            raise error(f"more than one column could be the time; say {listed}")
        for name in choices[0]:
            twin = f"{name}_2"
            if twin in free.values() and self._first_cells(twin) != self._first_cells(name):
                raise error(
                    f"{name!r} and {twin!r} hold different times, as if tables stood side by side;"
                    f" import each with --time, and leave out the other's columns with --exclude"
                )
            if twin in free.values():
                self.ignored[twin] = "the same times again"
        return choices[0]

    def _why_no_time(self, names: Sequence[str]) -> str:
        for name in names[:_SHOWN_NAMES]:
            if _INTERVAL.match(cell := self._first_cells(name)[0]):
                return (
                    f"the column {name!r} holds intervals such as {cell!r}, but a row is stored at one time;"
                    " split it into a start and an end, and choose one with --time"
                )
        if names and self._sample.columns[names[0]].null_count == self._sample.size:
            return (
                f"the rows have no times: the column {names[0]!r} is empty, and iotpool does not work"
                " them out from a start and a step; export the file with its times"
            )
        advice = "name it with --time"
        if any(_YEAR_NAME.fullmatch(name) for name in names):
            advice = "list its parts with --time, and describe them as in --time-format '%Y %m %d %H %M'"
        return f"no column of times was found among {_listed(names)}; {advice}"

    def _numbers_rows(self, name: str) -> bool:
        """Whether it is a leading column of row numbers, or the index that pandas adds to Parquet files."""
        is_first = name == next(column for column in self._names if not column.startswith(_OWN_PREFIX))
        is_index = _INDEX_NAME.fullmatch(name) is not None
        if name in self._options.rename or not (is_index or (is_first and _COUNTER_NAME.fullmatch(name))):
            return False
        if self._names[0] == REJECT_COLUMNS[0]:
            return ROW_NUMBERS in self._source.conventions
        cells = self._first_cells(name)
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
        if len(numbers) * 2 <= len(cells):
            return False
        return is_index or (numbers[0] <= 1 and numbers == sorted(set(numbers)))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "")
