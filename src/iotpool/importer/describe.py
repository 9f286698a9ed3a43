"""Says in words what the importer understood."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from iotpool.formats.times import TimeCells
from iotpool.importer.plan import ColumnPlan, FilePlan, Plan

_MAX_LAYOUTS = 5
_MAX_COLUMNS = 40


def describe(plan: Plan) -> list[str]:
    """Files that are read alike are described once."""
    alike: dict[tuple[object, ...], list[FilePlan]] = {}
    for file in plan.files.values():
        source = file.survey.source
        alike.setdefault((source.describe(), file.time.description, *source.names), []).append(file)
    lines = [line for files in list(alike.values())[:_MAX_LAYOUTS] for line in _describe_files(plan, files)]
    if len(alike) > _MAX_LAYOUTS:
        lines.append(f"... and {len(alike) - _MAX_LAYOUTS:,} more kinds of file")
    rowless = [survey for place, survey in enumerate(plan.surveys) if place not in plan.files]
    return lines + [f"{survey.source.input.name}: no rows" for survey in rowless[:_MAX_LAYOUTS]]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _describe_files(plan: Plan, files: list[FilePlan]) -> Iterator[str]:
    file = files[0]
    source, roles, targets = file.survey.source, file.roles, file.targets
    others = f" and {counted(len(files) - 1, 'more file')}" * (len(files) > 1)
    yield f"{source.input.name}{others}: {source.describe()}"
    target = f"table {roles.target}" if roles.table else ", ".join(targets[:3])
    yield f"  target   {target}" + f", ... ({len(targets):,} devices)" * (len(targets) > 3)
    yield f"  time     {' + '.join(roles.time)}: {file.time.description}{_example(file)}"
    rows = [(name, "device") for name in filter(None, [roles.device])]
    rows += [(name, "tag") for name in roles.tags] + [(name, "attribute") for name in roles.attributes]
    rows += [(name, "names of the series below") for name in roles.pivot[:1]]
    shown = list(file.columns.items())[:_MAX_COLUMNS]
    rows += [(heading, _type_text(plan, file, column)) for heading, column in shown]
    rows += [(name, f"left out: {why}") for name, why in roles.ignored.items()]
    width = min(max((len(name) for name, _ in rows), default=0), 50)
    for place, (name, text) in enumerate(rows):
        yield f"  {'' if place else 'columns':9}{name:{width}}  {text}"
    if len(file.columns) > _MAX_COLUMNS:
        yield f"  {'':9}... and {len(file.columns) - _MAX_COLUMNS:,} more"


def _example(file: FilePlan) -> str:
    example, clock = file.survey.first_time, file.time.clock
    if example is None or file.survey.scanner is None:
        return ""
    ticks, refusals = file.time.ticks(TimeCells.scan(example.cell, file.survey.scanner.time_format))
    if refusals:
        return ""
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(
        microseconds=int(ticks[0]) * 10**6 // clock.per_second
    )
    return f" ({example.text} is {moment.astimezone(clock.zone).isoformat()})"


def _type_text(plan: Plan, file: FilePlan, column: ColumnPlan) -> str:
    names = sorted(kind.name for kind in plan.types_in(file, column))
    if not names:
        return "no values" if column.refusal is None else f"rejected: {column.refusal}"
    notes = []
    if any(column.name in plan.existing[target] for target in plan.targets_of(file, column)):
        overruled = column.declared and column.type is not None and names != [column.type.name]
        notes.append("as the existing series" + ", whatever was declared" * overruled)
    if column.notation is not None and {"FLOAT", "DOUBLE", "INT32", "INT64"} & set(names):
        notes += ["decimal comma"] * (column.notation.decimal == "," and not names[0].startswith("INT"))
    return " or ".join(names) + (f" ({', '.join(notes)})" if notes else "")
