"""Notices a file that holds several sensors but was given no tags, so that they would share their series."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from iotpool._core.text.parse_number import Kind
from iotpool.formats.arrays import distinct
from iotpool.formats.cells import Cells
from iotpool.formats.source import Block
from iotpool.formats.times import Ticks
from iotpool.importer.scan import Scan, Scanner

_MAX_DEVICES = 10_000
_MAX_TEXT_COLUMNS = 20
_DEVICE = (
    "entity|sensor|device|tag|station|meter|machine|asset|turbine|inverter|logger|topic|channel|metric"
    "|measurement|series|signal|variable|parameter|point|node|mac|serial|site|host"
)
# A column of numbers is a sensor's number only if its name says so: "sensor" may hold the reading.
_NAMES_TEXT = re.compile(rf"(?i)(?:{_DEVICE}|)[ _.-]?(?:id|name|no|number|path|)")
_NAMES_NUMBERS = re.compile(rf"(?i)(?:{_DEVICE})[ _.-]?(?:id|no)")


class DeviceColumns:
    """For each column that may say which sensor a row is from, the span of time of each of its values."""

    def __init__(self, scanner: Scanner, block: Block, scan: Scan) -> None:
        """Takes the first block that has rows."""
        self._scanner, roles = scanner, scanner.roles
        self.spans: dict[str, dict[str, tuple[int, int]]] = {}
        self.rows = 0
        if roles.labels or roles.pivot or len(scan.values) < 2:
            return
        texts = [
            name
            for name, cells in scan.values.items()
            if isinstance(cells, Cells) and cells.counts[Kind.WORD]
        ]
        names = [*filter(_NAMES_TEXT.fullmatch, texts), *filter(_NAMES_NUMBERS.fullmatch, scan.values)]
        # Whatever its name, a column is suspect if time starts again wherever its value changes.
        restarts = np.flatnonzero(np.diff(_seconds(scan)) < 0)
        for name in texts[:_MAX_TEXT_COLUMNS] if 0 < len(restarts) * 3 <= len(scan.rows) else ():
            _, numbers = distinct([scanner.label(block, scan, name)])
            if np.array_equal(np.flatnonzero(np.diff(numbers)), restarts):
                names.append(name)
        self.spans = {name: {} for name in names}

    def add(self, block: Block, scan: Scan) -> None:
        self.rows += len(scan.rows)
        for name, spans in list(self.spans.items()):
            values, numbers = distinct([self._scanner.label(block, scan, name)])
            seconds = _seconds(scan)
            first, last = np.full(len(values), seconds.max()), np.full(len(values), seconds.min())
            np.minimum.at(first, numbers, seconds)
            np.maximum.at(last, numbers, seconds)
            for (value,), *span in zip(values, first.tolist(), last.tolist(), strict=True):
                if value:
                    span += spans.get(value, ())
                    spans[value] = min(span), max(span)
            if len(spans) > _MAX_DEVICES:
                del self.spans[name]


def mixed_devices(name: str, files: Sequence[DeviceColumns], others: Sequence[str]) -> str | None:
    """What to tell the user if two values of a column overlap in time. ``others`` are the other columns."""
    spans = sorted((*span, value) for file in files for value, span in file.spans.get(name, {}).items())
    if len({value for *_, value in spans}) * 4 > sum(file.rows for file in files) * 3:
        return None  # Nearly every row has its own, as with the number of an event.
    reached, holder = None, ""
    for first, last, value in spans:
        if reached is not None and first < reached and value != holder:
            column = shlex.quote(name)
            pivot = f" or --pivot {shlex.quote(f'{name},{others[0]}')}" if len(others) == 1 else ""
            return (
                f"the column {name!r} seems to name several sensors, such as {holder!r} and {value!r}, whose"
                f" readings would be mixed in one series; say --tags {column}{pivot}, or if it is an ordinary"
                f" value, --type {shlex.quote(f'{name}=STRING')}"
            )
        if reached is None or last > reached:
            reached, holder = last, value
    return None


def _seconds(scan: Scan) -> Ticks:
    return scan.times.in_order(next(iter(scan.times.possible_orders()), None))[0].seconds
