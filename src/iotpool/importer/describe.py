"""Says in words what the importer understood: the plan that the user sees."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from iotpool.data.types import DataType
from iotpool.errors import counted
from iotpool.formats.times import TimeCells
from iotpool.importer.column_types import NUMBER_TYPES
from iotpool.importer.joining import parts_of
from iotpool.importer.plan import ColumnPlan, FilePlan, Plan
from iotpool.importer.reading import NO_VALUES

_MAX_LAYOUTS = 5
_MAX_TARGETS = 3
_MAX_COLUMNS = 40


def describe(plan: Plan) -> list[str]:
    """Files that are read alike are described once."""
    alike: dict[tuple[object, ...], list[FilePlan]] = {}
    for file in plan.files.values():
        source = file.survey.source
        alike.setdefault(
            (source.describe(), source.measurement, file.time.description, *source.names), []
        ).append(file)
    lines = [line for files in list(alike.values())[:_MAX_LAYOUTS] for line in _describe_files(plan, files)]
    if len(alike) > _MAX_LAYOUTS:
        lines.append(f"... and {len(alike) - _MAX_LAYOUTS:,} more kinds of file")
    rowless = [survey for place, survey in enumerate(plan.surveys) if place not in plan.files]
    return lines + [f"{survey.source.input.name}: no rows" for survey in rowless[:_MAX_LAYOUTS]]


def _describe_files(plan: Plan, files: list[FilePlan]) -> Iterator[str]:
    file = files[0]
    source, roles = file.survey.source, file.roles
    targets = list(dict.fromkeys(target for each in files for target in each.targets))
    count = sum(len(parts_of(each.survey.source.input)) for each in files)
    others = f" and {counted(count - 1, 'more file')}" if count > 1 else ""
    yield f"{source.input.name}{others}: {source.describe()}"
    more = f", ... ({len(targets):,} devices)" if len(targets) > _MAX_TARGETS else ""
    yield "  target   " + (
        f"table {roles.target}" if roles.table else ", ".join(targets[:_MAX_TARGETS]) + more
    )
    yield f"  time     {' + '.join(roles.time)}: {file.time.description}{_example(file)}"
    if skipped := _skipped(files):
        yield f"  skipped  {skipped}"
    rows = [(name, "device") for name in filter(None, [roles.device])]
    rows += [(name, "tag") for name in roles.tags] + [(name, "attribute") for name in roles.attributes]
    rows += [(name, "names of the series below") for name in roles.pivot[:1]]
    shown = list(file.columns.items())[:_MAX_COLUMNS]
    rows += [(heading, _type_text(plan, file, heading, column)) for heading, column in shown]
    rows += [(name, f"left out: {why}") for name, why in roles.ignored.items()]
    rows = [
        (name if roles.renamed(name) == name else f"{name} as {roles.renamed(name)}", text)
        for name, text in rows
    ]
    width = min(max((len(name) for name, _ in rows), default=0), 50)
    for place, (name, text) in enumerate(rows):
        yield f"  {'' if place else 'columns':9}{name:{width}}  {text}"
    if len(file.columns) > _MAX_COLUMNS:
        yield f"  {'':9}... and {len(file.columns) - _MAX_COLUMNS:,} more"


def _skipped(files: list[FilePlan]) -> str:
    """Why lines are skipped: with their numbers for one file, and with their count for several."""
    counts = sum((file.survey.lines.skipped for file in files), Counter[str]())
    parts = []
    for reason, count in counts.items():
        numbers = files[0].survey.lines.examples.get(reason, [])
        if len(files) > 1 or len(numbers) < count:
            parts.append(f"{reason} ({counted(count, 'line')})")
        else:
            parts.append(f"{reason} (line{'s' if count > 1 else ''} {', '.join(map(str, numbers))})")
    if any(file.survey.has_empty_rows for file in files):
        parts.append(f"{NO_VALUES} (rows that have only a time)")
    return ", ".join(parts)


def _example(file: FilePlan) -> str:
    example, time_converter = file.survey.times.first, file.time.time_converter
    if example is None or file.survey.scanner is None:
        return ""
    ticks, refusals = file.time.ticks(TimeCells.scan(example.cell, file.survey.scanner.time_format))
    if refusals:
        return ""
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(
        microseconds=int(ticks[0]) * 10**6 // time_converter.per_second
    )
    return f" ({example.text} is {moment.astimezone(time_converter.zone).isoformat()})"


def _type_text(plan: Plan, file: FilePlan, heading: str, column: ColumnPlan) -> str:
    kinds = plan.types_in(file, column)
    if not kinds:
        is_rejected = column.refusal is not None and file.survey.columns[heading].filled
        return f"rejected: {column.refusal}" if is_rejected else "no values"
    notes = []
    if plan.exists(file, column):
        overruled = column.declared and kinds != {column.type}
        notes.append("as the existing series" + (", whatever was declared" if overruled else ""))
    if kinds & {DataType.FLOAT, DataType.DOUBLE} and column.notation and column.notation.decimal == ",":
        notes.append("decimal comma")
    if kinds & NUMBER_TYPES and column.unit:
        notes.append(f"in {column.unit}")
    return " or ".join(sorted(kind.name for kind in kinds)) + (f" ({', '.join(notes)})" if notes else "")
