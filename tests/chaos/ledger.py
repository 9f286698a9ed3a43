"""Numbered rows, what was promised for each, and the checker that holds a server's rows against that."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum

START = 1_700_000_000_000
FIELDS = ("n", "x", "s")

# Eight bytes that occur in a request only as a row's number.
_numbers = itertools.count(0x5EED << 32)


class Fate(Enum):
    KEPT = "kept"
    REPORTED = "reported"
    DELETED = "deleted"
    """Not a row, but another client's deletion of its point."""


def values_of(number):
    return number, number % 1000 / 7, f"r{number:x}" + "é" * (number % 23)


@dataclass(slots=True)
class Row:
    device: str
    time: int
    number: int
    fate: Fate | None = None

    @property
    def fields(self):
        return dict(zip(FIELDS, values_of(self.number), strict=True))


class Source:
    """Makes one thread's rows. Its first device only gets new times; the others also get old ones again."""

    def __init__(self, ledger, name, random, *, overwrites):
        self._ledger, self._random, self._overwrites = ledger, random, overwrites
        self._ends = {f"{name}_{index}": START for index in range(3)}
        self._in_order = f"{name}_0"

    def take(self, count):
        """Up to ``count`` rows, no two for one point."""
        points = dict.fromkeys(self._point() for _ in range(count))
        return [self._ledger.enter(*point) for point in points]

    def skip(self):
        """A device and a new time that gets no value."""
        self._ends[self._in_order] += 1
        return self._in_order, self._ends[self._in_order]

    def _point(self):
        random = self._random
        device = random.choice(list(self._ends))
        end = self._ends[device]
        if self._overwrites and device != self._in_order and end > START and random.random() < 0.2:
            return device, random.randint(random.choice([START + 1, max(START + 1, end - 5)]), end)
        self._ends[device] += 1
        return device, end + 1


class Ledger:
    def __init__(self):
        self.points = defaultdict(list)
        self.by_number = {}

    def enter(self, device, time):
        row = Row(device, time, next(_numbers))
        self.points[device, time].append(row)
        self.by_number[row.number] = row
        return row

    def check(self, stored, may_land_late=lambda number: False):
        """A count of each finding, and the broken promises. ``stored`` has (device, time, values)."""
        findings, broken, found = Counter(), [], {}

        def note(kind, point, detail):
            findings[kind] += 1
            broken.append(f"{kind}: {point}, {detail}")

        for device, time, values in stored:
            if (device, time) in found:
                note("twice", (device, time), values)
            found[device, time] = values
        for point in found.keys() - self.points.keys():
            note("never written", point, found[point])
        for point, rows in self.points.items():
            findings.update(row.fate.value for row in rows if row.fate)
            if any(row.fate is None for row in rows):
                note("no verdict", point, rows)
            last_kept = max((index for index, row in enumerate(rows) if row.fate is Fate.KEPT), default=-1)
            written = [values_of(row.number) for row in rows]
            if rows[-1].fate is Fate.DELETED:
                if point in found and not may_land_late(found[point][0]):
                    note("came back", point, rows)
            elif point not in found:
                if last_kept >= 0:
                    note("lost", point, rows)
            elif found[point] not in written:
                note("altered", point, found[point])
            elif written.index(found[point]) < last_kept:
                if may_land_late(found[point][0]):
                    findings["landed late"] += 1
                else:
                    note("stale", point, f"{found[point][0]} of {rows}")
        return findings, broken
