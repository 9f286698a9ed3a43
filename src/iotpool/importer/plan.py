"""Turns the surveys of all files into one plan: where each column goes, and as what type."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from iotpool._core.text.parse_number import Kind
from iotpool.data.columns import to_column
from iotpool.data.names import column_name, column_names, device_path
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.formats.cells import Notation
from iotpool.formats.source import UNNAMED
from iotpool.importer.inference import MARK_NAMES, ORDER_NAMES, Tally, notation, possible_orders, proven_marks
from iotpool.importer.options import Options
from iotpool.importer.roles import ROW_NUMBERS, Field, Roles, unknown_column
from iotpool.importer.scanning import Key
from iotpool.importer.survey import Survey
from iotpool.importer.time_plan import TimePlan, plan_time

Types = Mapping[str, int]
Lookup = Callable[[Sequence[str], Sequence[str]], Sequence[Types]]
"""Given devices or a table, and names: the types of the series that exist in each."""

_NUMBERS = (DataType.INT32, DataType.INT64, DataType.FLOAT, DataType.DOUBLE)
_Series = tuple[str | None, str]


@dataclass
class ColumnPlan:
    """``name`` is as the server stores it. ``type`` is for a new series, and None if there is no value."""

    target: str | None
    name: str
    notation: Notation | None = None
    type: DataType | None = None
    declared: bool = False
    #: Why its values cannot be stored, if they cannot.
    refusal: str | None = None


class Route(NamedTuple):
    """Where the rows with one key go: a device or table, or else nowhere, for the reason given."""

    target: str | None
    refusal: str | None = None


@dataclass
class FilePlan:
    survey: Survey
    roles: Roles
    time: TimePlan
    #: The decimal marks that it proves, or else that files like it do.
    marks: set[str]
    #: By the column's name in the file, or with ``--pivot`` by the name in the name column.
    columns: dict[str, ColumnPlan] = field(default_factory=dict)
    routes: dict[Key, Route] = field(default_factory=dict)

    @cached_property
    def conventions(self) -> list[str]:
        """What a rejects file has to be told, since its few rows may not show it."""
        usual = self.survey.source.separator == "," and self.marks == {"."}
        notes = [ORDER_NAMES[self.time.order]] if self.time.order else []
        notes += [] if usual else sorted(MARK_NAMES[mark] for mark in self.marks)
        return notes + [ROW_NUMBERS] * (ROW_NUMBERS in self.roles.ignored.values())

    @cached_property
    def targets(self) -> list[str]:
        routed: Iterable[Route | ColumnPlan] = (
            self.routes.values() if self.roles.keys else self.columns.values()
        )
        return list(dict.fromkeys(each.target for each in routed if each.target is not None))


class Plan:
    def __init__(
        self,
        surveys: list[Survey],
        options: Options,
        clock: TimeConverter,
        tag_order: TagOrder,
        lookup: Lookup,
    ) -> None:
        self.surveys, self._options, self._tag_order = surveys, options, tag_order
        #: By the place of the survey; a file without rows has none.
        self.files: dict[int, FilePlan] = {}
        self._tallies: dict[_Series, Tally] = defaultdict(Tally)
        self._own_types: dict[_Series, set[DataType]] = defaultdict(set)
        self._declared: dict[_Series, DataType] = {}
        alike = defaultdict(list)
        for place, survey in enumerate(surveys):
            if survey.scanner is not None:
                alike[survey.source.separator, tuple(survey.source.names)].append(place)
        for places in alike.values():
            # A file that cannot settle something by itself follows the others with its header.
            orders = possible_orders(surveys[place] for place in places)
            marks = {place: proven_marks(surveys[place]) for place in places}
            all_marks = set().union(*marks.values())
            for place in places:
                survey = surveys[place]
                assert survey.scanner is not None
                time = plan_time(survey, clock, options, orders)
                file = FilePlan(survey, survey.scanner.roles, time, marks[place] or all_marks)
                self._add_columns(file)
                self._add_routes(file)
                self.files[place] = file
        self._settle_types()
        self._check_options()
        targets = list(dict.fromkeys(target for file in self.files.values() for target in file.targets))
        names = list({column.name: None for file in self.files.values() for column in file.columns.values()})
        self.existing: dict[str, Types] = dict(zip(targets, lookup(targets, names), strict=True))
        for file in self.files.values():
            self._check_notations(file)

    def type_of(self, column: ColumnPlan, target: str | None) -> DataType | None:
        """An existing series decides."""
        existing = self.existing[target].get(column.name) if target in self.existing else None
        return column.type if existing is None else DataType(existing)

    def targets_of(self, file: FilePlan, column: ColumnPlan) -> Sequence[str]:
        return file.targets if file.roles.keys or column.target is None else [column.target]

    def types_in(self, file: FilePlan, column: ColumnPlan) -> set[DataType]:
        """The types that a column has in the devices to which the file sends it."""
        targets = self.targets_of(file, column)
        unlike = {id(self.existing[target]): target for target in targets}.values()
        return {kind for target in unlike if (kind := self.type_of(column, target)) is not None}

    def _add_columns(self, file: FilePlan) -> None:
        survey, error = file.survey, file.survey.source.input.error
        taken, told = _label_columns(file), self._options.decimal
        for heading in {**survey.kinds, **survey.arrow_types}:
            counts = survey.kinds[heading].tolist() if heading in survey.kinds else None
            filled = survey.rows if counts is None else sum(counts[Kind.WORD :])
            place = file.roles.field(heading)
            try:
                if heading.startswith(UNNAMED) and not file.roles.pivot and heading[len(UNNAMED) :].isdigit():
                    raise DataError("the column has values but no name")
                column = ColumnPlan(place.target, column_name(place.name, table=file.roles.table))
                own_type = _own_type(survey.arrow_types.get(heading), file.time.clock)
            except DataError as refused:
                if filled * 2 > survey.rows and not file.roles.pivot:
                    raise error(f"column {heading!r}: {refused.args[0]}, or use --exclude") from refused
                file.columns[heading] = ColumnPlan(place.target, "unnamed", refusal=refused.args[0])
                continue
            series = column.target, column.name
            if taken.setdefault(series, heading) != heading:
                raise error(f"{taken[series]!r} and {heading!r} would be one series; rename or --exclude one")
            file.columns[heading] = column
            self._declare(series, place, file)
            if own_type is not None:
                self._own_types[series].add(own_type)
            if counts is not None:
                column.notation = (
                    Notation(told, grouped=True) if told else notation(survey, heading, file.marks)
                )
                written = column.notation or Notation("," if counts[Kind.COMMA_OR_GROUP] else ".")
                marked_text = 0 if heading in survey.typed else survey.marked_text.get(heading, 0)
                self._tallies[series].add(counts, written, marked_text)
        if not file.columns and not file.roles.pivot:
            raise error("there is no column of values beside the time; check --separator and --tags")

    def _declare(self, series: _Series, place: Field, file: FilePlan) -> None:
        if place.declared is not None and self._declared.setdefault(series, place.declared) != place.declared:
            raise file.survey.source.input.error(
                f"{place.name!r} is {place.declared.name} here and {self._declared[series].name} in another"
                " file; choose with --type"
            )

    def _add_routes(self, file: FilePlan) -> None:
        roles = file.roles
        for key in file.survey.keys:
            labels = dict(zip(roles.keys, key, strict=True))
            try:
                if roles.pivot and not labels.pop(roles.pivot[0]):
                    raise DataError("the name is missing", column=roles.pivot[0])
                target = roles.target if roles.device is None else labels.pop(roles.device)
                if target is None:
                    raise DataError("the device is missing", column=roles.device)
                target = self._tag_order.device(target, labels) if labels else target
                file.routes[key] = Route(target if roles.table else device_path(target))
            except DataError as refused:
                file.routes[key] = Route(None, str(refused))

    def _settle_types(self) -> None:
        for file in self.files.values():
            for column in file.columns.values():
                series = column.target, column.name
                column.declared = series in self._declared
                if column.refusal is None:
                    found = self._own_types[series] | {self._tallies[series].type()}
                    column.type = self._declared.get(series, _common_type(found - {None}))

    def _check_options(self) -> None:
        options, files = self._options, self.files.values()
        if files and (absent := set.intersection(*({*f.roles.excluded} - f.survey.names for f in files))):
            raise DataError(unknown_column("--exclude", min(absent), self.surveys[0].source.names))
        known = {name for file in files for name in file.columns}
        known |= {file.roles.field(name).name for file in files for name in file.columns}
        for name in options.types:
            if files and name not in known and not options.pivot:
                raise DataError(f"--type names {name!r}, which is not a column of values")
        for file in files:
            used = {column.target for column in file.columns.values()}
            if used and file.roles.target and file.roles.target not in used:
                raise file.survey.source.input.error("it names its own devices; leave out --to")

    def _check_notations(self, file: FilePlan) -> None:
        for heading, column in file.columns.items():
            if column.notation is None and heading in file.survey.kinds:
                if self.types_in(file, column) & set(_NUMBERS):
                    line, text = file.survey.find(heading, (Kind.POINT_OR_GROUP, Kind.COMMA_OR_GROUP))
                    raise file.survey.source.input.error(
                        f"{text!r} in column {heading!r} could be a fraction or thousands, and no number in"
                        " the file settles it; say --decimal . or --decimal ,",
                        line,
                    )
                column.notation = Notation()


def _label_columns(file: FilePlan) -> dict[_Series, str]:
    """In a table, tags and attributes take names that no field can have too."""
    roles = file.roles
    try:
        labels = roles.tags + roles.attributes if roles.table else ()
        names = column_names(labels, table=True)
    except DataError as error:
        raise file.survey.source.input.error(str(error)) from error
    return {(roles.target, name): label for name, label in zip(names, labels, strict=True)}


def _own_type(arrow_type: Any, clock: TimeConverter) -> DataType | None:
    if arrow_type is None:
        return None
    if pa.types.is_decimal(arrow_type):
        return DataType.DOUBLE if arrow_type.scale > 0 else DataType.INT64
    code = to_column(pa.nulls(0, arrow_type), clock, "").type
    return None if code == UNTYPED else DataType(code)


def _common_type(types: set[Any]) -> DataType | None:
    """One type for a series that several files give different ones."""
    if len(types) <= 1:
        return next(iter(types), None)
    if types <= set(_NUMBERS):
        return DataType.INT64 if types == {DataType.INT32, DataType.INT64} else DataType.DOUBLE
    return max(types & set(_NUMBERS) or types)  # type: ignore[no-any-return]
