"""Turns the surveys of all files into one plan: where each column goes, and as what type."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from iotpool._core.text.parse_number import Kind
from iotpool.data.columns import to_column
from iotpool.data.names import column_name, column_names, join_path
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.data.time_column import time_name_rank
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.formats.cells import Notation
from iotpool.formats.source import UNNAMED, Source
from iotpool.importer import column_types
from iotpool.importer.column_types import MARK_NAMES, NUMBER_TYPES, TypeVotes
from iotpool.importer.mixed_devices import mixed_devices
from iotpool.importer.options import Options
from iotpool.importer.roles import ROW_NUMBERS, Field, Roles, ServerFacts, Types, path_nodes, unknown_column
from iotpool.importer.scan import Key
from iotpool.importer.survey import Survey
from iotpool.importer.time_plan import ORDER_NAMES, TimePlan, plan_time, possible_orders

_UNNAMED = re.compile(rf"{UNNAMED}\d+")

_Series = tuple[str | None, str]


@dataclass
class ColumnPlan:
    """Where one column goes. ``name`` is as the server stores it."""

    target: str | None
    name: str
    #: The type for a new series, and whether the user or the header gave it. None if there are no values.
    type: DataType | None = None
    declared: bool = False
    notation: Notation | None = None
    #: What follows each number in its cell, and is taken off.
    unit: str | None = None
    #: Why its values cannot be stored, if they cannot.
    refusal: str | None = None
    #: What to ask the user, unless the type is declared or the series exists.
    doubt: str | None = None


class Route(NamedTuple):
    """Where the rows with one key go: to a device, or else nowhere, for the reason given."""

    target: str | None
    refusal: str | None = None


@dataclass
class FilePlan:
    """How one file that has rows is read."""

    survey: Survey
    roles: Roles
    time: TimePlan
    #: The decimal marks that it proves, or else that files like it do.
    marks: set[str]
    #: By the column's name in the file, or with ``--pivot`` by the name in the name column.
    columns: dict[str, ColumnPlan] = field(default_factory=dict)
    #: Only in the tree model, and only where the labels of a row choose its device.
    routes: dict[Key, Route] = field(default_factory=dict)
    #: The stored names of a table's tags and attributes.
    labels: tuple[str, ...] = ()

    @cached_property
    def conventions(self) -> list[str]:
        """What a later reading of only some of its rows has to be told, since they may not show it."""
        usual = self.survey.source.separator == "," and self.marks == {"."}
        notes = [ORDER_NAMES[self.time.order]] if self.time.order else []
        notes += [] if usual else sorted(MARK_NAMES[mark] for mark in self.marks)
        return notes + ([ROW_NUMBERS] if ROW_NUMBERS in self.roles.ignored.values() else [])

    @cached_property
    def targets(self) -> list[str]:
        routed: Iterable[Route | ColumnPlan] = (self.routes or self.columns).values()
        return list(dict.fromkeys(each.target for each in routed if each.target is not None))


class Plan:
    """The plan for all files of an import. Making it raises `DataError` for whatever is ambiguous."""

    def __init__(self, surveys: Sequence[Survey], options: Options, facts: ServerFacts) -> None:
        self.surveys, self.options, self._facts = surveys, options, facts
        #: By the place of the survey; a file without rows has none.
        self.files: dict[int, FilePlan] = {}
        self._votes: dict[_Series, TypeVotes] = defaultdict(TypeVotes)
        self._own_types: dict[_Series, set[DataType | None]] = defaultdict(set)
        self._declared: dict[_Series, DataType] = {}
        self._units: dict[_Series, str] = {}
        alike: dict[tuple[object, ...], dict[int, Survey]] = defaultdict(dict)
        for place, survey in enumerate(surveys):
            headings = (options.rename.get(name, name) for name in survey.source.names)
            alike[survey.source.separator, *headings][place] = survey
        with_rows = {id(survey.source.input) for survey in surveys if survey.scanner is not None}
        for group in alike.values():
            for survey in group.values():
                if id(survey.source.input) not in with_rows:
                    _check_without_rows(survey, options, any(each.rows for each in group.values()))
            self._add_like_files({place: survey for place, survey in group.items() if survey.scanner})
        self.files = dict(sorted(self.files.items()))
        self._settle_types()
        self._check_options()
        self._check_measurements()
        targets = list(dict.fromkeys(target for file in self.files.values() for target in file.targets))
        names = list({column.name: None for file in self.files.values() for column in file.columns.values()})
        self.existing: dict[str, Types] = dict(zip(targets, facts.lookup(targets, names), strict=True))
        for file in self.files.values():
            self._check_doubts(file)

    def type_of(self, column: ColumnPlan, target: str | None) -> DataType | None:
        """The type that a column gets in a device or table. An existing series decides."""
        existing = self.existing[target].get(column.name) if target in self.existing else None
        return column.type if existing is None else DataType(existing)

    def types_in(self, file: FilePlan, column: ColumnPlan) -> set[DataType]:
        """The types that a column gets in all the devices to which the file sends it."""
        kinds = (self.type_of(column, target) for target in self._unlike_targets(file, column))
        return {kind for kind in kinds if kind is not None}

    def exists(self, file: FilePlan, column: ColumnPlan) -> bool:
        return any(column.name in self.existing[target] for target in self._unlike_targets(file, column))

    def _unlike_targets(self, file: FilePlan, column: ColumnPlan) -> Iterable[str]:
        """One of each set of devices that have the same series."""
        targets = file.targets if file.routes or column.target is None else [column.target]
        return {id(self.existing[target]): target for target in targets}.values()

    def _add_like_files(self, surveys: dict[int, Survey]) -> None:
        """A file that cannot settle something by itself follows the others that have its header."""
        orders = possible_orders(list(surveys.values()))
        for place, survey in surveys.items():
            time = plan_time(survey, self._facts.time_converter, self.options, orders)
            self.files[place] = file = FilePlan(survey, survey.roles, time, set())
            self._add_columns(file)
            self._add_routes(file)
        files = [self.files[place] for place in surveys]
        all_marks = set().union(*(file.marks for file in files))
        for file in files:
            inherited = {mark for mark, name in MARK_NAMES.items() if name in file.survey.source.conventions}
            file.marks = file.marks or inherited or all_marks
            self._count_votes(file)
        if self.options.duplicates == "error":
            _doubt_mixed_devices(files)

    def _add_columns(self, file: FilePlan) -> None:
        survey, roles, error = file.survey, file.roles, file.survey.source.input.error
        try:
            labels = tuple(map(roles.renamed, roles.labels)) if roles.table else ()
            file.labels = column_names(labels, table=True)
        except DataError as refused:
            raise error(str(refused)) from refused
        taken = {(roles.target, name): label for name, label in zip(file.labels, labels, strict=True)}
        has_bare_numbers = any(
            not each.quoted and each.kinds[Kind.INTEGER :].any() for each in survey.columns.values()
        )
        for heading, evidence in survey.columns.items():
            place = roles.field(heading)
            file.columns[heading] = column = _plan_column(file, heading, place)
            if column.refusal is not None:
                continue
            series = column.target, column.name
            if taken.setdefault(series, heading) != heading:
                raise error(
                    f"{taken[series]!r} and {heading!r} would be one series; --rename or --exclude one"
                )
            self._declare(series, place, file)
            self._own_types[series].add(column.type)
            column.unit = column_types.unit_in_cells(evidence, place.declared)
            column.doubt = column_types.doubt(
                heading, evidence, column.unit, has_bare_numbers=has_bare_numbers
            )
            if column.unit and self._units.setdefault(series, column.unit) != column.unit:
                raise error(
                    f"column {heading!r} is in {column.unit} here and in {self._units[series]} in another"
                    " file; import the files apart, with --rename"
                )
        if survey.rows and not file.columns and not roles.pivot:
            raise error("there is no column of values beside the time; check --separator and --tags")
        file.marks = column_types.proven_marks(
            column_types.kinds_of(survey.columns[heading], column.unit)
            for heading, column in file.columns.items()
        )

    def _count_votes(self, file: FilePlan) -> None:
        survey, told = file.survey, self.options.decimal
        for heading, column in file.columns.items():
            evidence = survey.columns[heading]
            if column.refusal is not None or evidence.arrow_type is not None:
                column.notation = Notation()
                continue
            counts = column_types.kinds_of(evidence, column.unit)
            column.notation = (
                Notation(told, grouped=True)
                if told
                else column_types.notation(counts, survey.source, file.marks)
            )
            written = column.notation or Notation("," if counts[Kind.COMMA_OR_GROUP] else ".")
            self._votes[column.target, column.name].add(
                counts, written, column_types.cells_marked_as_text(survey, evidence)
            )

    def _declare(self, series: _Series, place: Field, file: FilePlan) -> None:
        if place.declared is not None and self._declared.setdefault(series, place.declared) != place.declared:
            raise file.survey.source.input.error(
                f"{place.name!r} is {place.declared.name} here and {self._declared[series].name} in another"
                " file; choose with --type"
            )

    def _add_routes(self, file: FilePlan) -> None:
        roles = file.roles
        names = [roles.renamed(name) for name in roles.tags]
        # A measurement's tags come sorted, whatever other tags its first points had.
        order = TagOrder() if file.survey.source.tags else self._facts.tag_order
        for key in file.survey.keys if roles.labels and not roles.table else ():
            target, *tags = key if roles.device else (roles.target, *key)
            try:
                if target is None:
                    raise DataError("the device is missing", column=roles.device)
                target = join_path(path_nodes(target)) if roles.device else target
                file.routes[key] = Route(order.device(target, dict(zip(names, tags, strict=True))))
            except DataError as refused:
                file.routes[key] = Route(None, str(refused))

    def _settle_types(self) -> None:
        for file in self.files.values():
            for column in file.columns.values():
                series = column.target, column.name
                column.declared = series in self._declared
                if column.refusal is None:
                    found = self._own_types[series] | {self._votes[series].winner(self.options.whole_numbers)}
                    column.type = self._declared.get(series, _common_type(found - {None}))

    def _check_options(self) -> None:
        options, files = self.options, list(self.files.values())
        for file in files:
            used = {column.target for column in file.columns.values()}
            if used and file.roles.target and file.roles.target not in used:
                raise file.survey.source.input.error("it names its own devices; leave out --to")
        if not files or options.incremental:  # Such a run sees only some of the files.
            return
        source = files[0].survey.source
        if absent := set.intersection(*({*file.roles.excluded} - file.survey.names for file in files)):
            raise DataError(unknown_column("--exclude", min(absent), source.names))
        headings = {name for file in files for name in file.columns}
        stored = {file.roles.field(name).name for file in files for name in file.columns}
        for name in options.types:
            if name not in headings and name not in stored and not options.pivot:
                raise DataError(f"--type names {name!r}, which is not a column of values")
        surveys = [file.survey for file in files]
        has_values = any(column.has_values for survey in surveys for column in survey.columns.values())
        if not (has_values or files[0].roles.attributes or any(survey.has_rejects for survey in surveys)):
            raise source.input.error("its rows have times but no values, so there is nothing to store")

    def _check_measurements(self) -> None:
        """InfluxDB keeps apart what differs in its measurement or in the keys of its tags, and so must we."""
        sources: dict[str, Source] = {}
        for file in self.files.values():
            source = file.survey.source
            for target in file.targets if source.measurement else ():
                other = sources.setdefault(target, source)
                if other.measurement != source.measurement:
                    remedy = "leave out --to, and each gets a table" if self.options.target else "rename one"
                    raise source.input.error(
                        f"the measurements {other.measurement!r} and {source.measurement!r} would both go to"
                        f" {target}; {remedy}"
                    )
                if not file.roles.table and other.tags != source.tags:
                    raise source.input.error(
                        f"points with the tags {', '.join(other.tags)} and with {', '.join(source.tags)}"
                        f" would both go to {target}; import them into tables, with --database"
                    )

    def _check_doubts(self, file: FilePlan) -> None:
        error = file.survey.source.input.error
        for heading, column in file.columns.items():
            if column.doubt and not column.declared and not self.exists(file, column):
                raise error(column.doubt)
            if column.notation is None and self.types_in(file, column) & NUMBER_TYPES:
                line, text = file.survey.find(
                    heading, (Kind.WORD,) if column.unit else (Kind.POINT_OR_GROUP, Kind.COMMA_OR_GROUP)
                )
                raise error(
                    f"{text!r} in column {heading!r} could be a fraction or thousands, and no number in"
                    " the file settles it; say --decimal . or --decimal ,",
                    line,
                )
            column.notation = column.notation or Notation()


def _plan_column(file: FilePlan, heading: str, place: Field) -> ColumnPlan:
    """Has the type that the file declares. A column that cannot be stored stops all, unless mostly empty."""
    survey, evidence = file.survey, file.survey.columns[heading]
    remedy = f"name it with --rename {shlex.quote(f'{heading}=NAME')}, or leave it out with --exclude"
    try:
        if _UNNAMED.fullmatch(place.name) and not file.roles.pivot:
            raise DataError("the column has values but no name")
        name = column_name(place.name, table=file.roles.table)
        remedy = "leave it out with --exclude"
        return ColumnPlan(place.target, name, _own_type(evidence.arrow_type, file.time.time_converter))
    except DataError as refused:
        reason = refused.args[0].partition("; rename")[0]
        filled = evidence.filled if evidence.arrow_type is None else survey.rows
        if filled * 2 > survey.rows and not file.roles.pivot:
            raise survey.source.input.error(f"column {heading!r}: {reason}; {remedy}") from refused
        return ColumnPlan(place.target, "unnamed", refusal=reason)


def _doubt_mixed_devices(files: Sequence[FilePlan]) -> None:
    evidence = [file.survey.device_columns for file in files if file.survey.device_columns]
    for name in {name for each in evidence for name in each.spans}:
        question = mixed_devices(name, evidence, [other for other in files[0].columns if other != name])
        for file in files:
            if question and name in file.columns:
                file.columns[name].doubt = question


def _check_without_rows(survey: Survey, options: Options, like_others: bool) -> None:
    """A file may have no rows, but it must not pass for that because it was not understood."""
    source, error = survey.source, survey.source.input.error
    if source.input.offset or like_others:
        return
    if survey.lines.rejected and survey.lines.first_malformed:
        line, reason = survey.lines.first_malformed
        raise error(
            f"{reason}, and no other line is a row either; check --separator, --header-line and --names",
            line.number,
        )
    for line, _ in survey.lines.above_header():
        raise error("this line reads like data, and there are no rows below the header", line.number)
    # A name of the time is the sign of a header. Between spaces, it could be a word of any sentence.
    ranks = [time_name_rank(name) - (" " in name) for name in source.names]
    names_time = max(ranks, default=0) > 0 and (source.separator != " " or options.separator)
    if not (names_time or source.declares_types or set(options.time) & set(source.names) or options.names):
        raise error("no table with a column of times was found in this text")


def _own_type(arrow_type: Any, time_converter: TimeConverter) -> DataType | None:
    if arrow_type is None:
        return None
    if pa.types.is_decimal(arrow_type):
        return DataType.DOUBLE if arrow_type.scale > 0 else DataType.INT64
    code = to_column(pa.nulls(0, arrow_type), time_converter, "").type
    return None if code == UNTYPED else DataType(code)


def _common_type(types: set[Any]) -> DataType | None:
    """One type for a series to which several files give different ones."""
    if len(types) <= 1:
        return next(iter(types), None)
    if types <= NUMBER_TYPES:
        return DataType.INT64 if types == {DataType.INT32, DataType.INT64} else DataType.DOUBLE
    return max(types & NUMBER_TYPES or types)  # type: ignore[no-any-return]
