"""The cells of a column of values: scanned once, and converted when the whole file has settled their type."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.text.parse_number import Kind, scan
from iotpool.formats.arrays import (
    Array,
    Mask,
    as_text,
    compute,
    is_in,
    present,
    string_buffers,
    to_arrow,
    to_numpy,
    without,
)

Counts = NDArray[np.int64]
"""How many cells there are of each `Kind`."""

_EXACT = 2**53
_NEEDS_TEXT = [Kind.WORD, Kind.CODE, Kind.HUGE]
_MAY_NOT_FIT = [Kind.BIG, Kind.CODE, Kind.COMMA_GROUPS, Kind.HUGE]
_WHOLE = [Kind.INTEGER, Kind.BIG]
_TRUE_WORDS = ("yes", "y", "on", "t", "wahr", "vrai", "vero", "verdadero", "verdadeiro", "waar")
_FALSE_WORDS = ("no", "n", "off", "f", "falsch", "faux", "falso", "onwaar")
_HEX = re.compile(r"(?:0[xX])?((?:[0-9a-fA-F]{2})*)|[xX]'((?:[0-9a-fA-F]{2})*)'")
# A number with its unit, such as 41.5 °C. Python and Arrow read this pattern alike.
_WITH_UNIT = (
    "^ *(?P<number>[-+\u2212]?[0-9.,]*[0-9])(?P<unit>[ \xa0\u202f]?[^-+0-9.,:/ \xa0\u202f][^ ]{0,11}) *$"
)
_KNOWN_UNIT = re.compile(
    r"[%‰]|%?r[HhF]|[°º℃℉][CFK]?|deg[CF]?|rpm|RPM|pp[mb]|psi[ag]?|mph|kn|dB[mAi]?|lx|lux|min|sec|ft|in|gal|lbs?"
    r"|inHg|mmHg|NTU|[KMGT]i?B|[nµμumchkMG]?(?:Wh?|VAh?|[vV][aA]rh?|V|Ah?|Hz|Pa|bar|Nm?|J|g|t|[lL]|s|h|S|Ω|K|C|F"
    r"|m[23²³]?)(?:/\w{1,4})?"
)
_SAMPLED_WORDS = 8


class Notation(NamedTuple):
    """How numbers are written. With ``grouped``, the other mark before three digits parts thousands."""

    decimal: str = "."
    grouped: bool = False

    @cache  # noqa: B019 (there are only four)
    def kinds(self) -> tuple[list[Kind], list[Kind], list[Kind]]:
        """The kinds that hold an integer, a double, and a double that is a thousandth of an integer."""
        integers = [Kind.INTEGER, Kind.BIG, Kind.CODE]
        if self.decimal == ".":
            reals = [Kind.POINT, Kind.GROUPED_POINT, Kind.POINT_OR_GROUP]
            groups, thousands = Kind.COMMA_GROUPS, Kind.COMMA_OR_GROUP
        else:
            reals = [Kind.COMMA, Kind.GROUPED_COMMA, Kind.COMMA_OR_GROUP]
            groups, thousands = Kind.POINT_GROUPS, Kind.POINT_OR_GROUP
        return [*integers, groups], [*reals, Kind.UNMARKED, Kind.HUGE], [thousands] * self.grouped


class Values(NamedTuple):
    """A converted column. ``refused`` marks the cells that its type cannot hold, which are null."""

    array: Array
    refused: Mask | None = None


@dataclass
class Cells:
    """A scanned column: how each cell is spelled, and the number that it stands for."""

    kinds: NDArray[np.uint8]
    values: NDArray[np.int64]
    counts: Counts
    #: What was scanned. Numbers let go of it, to save memory.
    source: Array | None

    @classmethod
    def scan(cls, cells: Array) -> Self:
        """From strings, or from JSON's int64, double, boolean or null."""
        if cells.type != pa.string():
            return cls._of_values(cells)
        kinds, values, counts, (rows, offsets, text) = scan(*string_buffers(cells))
        if len(rows):
            spelled = pa.StringArray.from_buffers(len(rows), pa.py_buffer(offsets), pa.py_buffer(text))
            reals = to_numpy(spelled.cast(pa.float64()), np.float64)
            values[rows] = reals.view(np.int64)
            if np.isinf(reals).any():
                kinds[rows[np.isinf(reals)]] = Kind.WORD
                counts = count_kinds(kinds)
        return cls(kinds, values, counts, cells)

    @classmethod
    def _of_values(cls, cells: Array) -> Self:
        real = cells.type == pa.float64()
        values = to_numpy(cells if real else cells.cast(pa.int64()), np.int64)
        kind = Kind.UNMARKED if real else Kind.BOOLEAN if cells.type == pa.bool_() else Kind.INTEGER
        kinds = np.full(len(cells), kind, np.uint8)
        if real:
            kinds[np.isnan(values.view(np.float64))] = Kind.MISSING
        else:
            kinds[(values > _EXACT) | (values < -_EXACT)] = Kind.BIG
        kinds[~present(cells)] = Kind.EMPTY
        return cls(kinds, values, count_kinds(kinds), cells)

    def unmark(self, typed: Mask) -> None:
        """Takes these cells for what they are, and for no evidence of a decimal mark."""
        self.kinds[typed & (self.kinds > int(Kind.HUGE))] = Kind.UNMARKED
        self.counts = count_kinds(self.kinds)

    def blank(self, nulls: "NullWords") -> None:
        """Empties the cells that ``--null`` names."""
        if not nulls.words:
            return
        found = nulls.matches(self.text)
        found |= self.among(_WHOLE) & np.isin(self.values, nulls.integers)
        found |= (self.kinds > Kind.HUGE) & np.isin(self.values.view(np.float64), nulls.numbers)
        if found.any():
            self.kinds[found] = Kind.EMPTY
            self.counts = count_kinds(self.kinds)
            self.source = without(self.text, found)

    def some_words(self) -> list[str]:
        """A few of the cells that are no numbers, from all over the column."""
        rows = np.flatnonzero(self.among([Kind.WORD]))
        return [self.text[row].as_py() for row in rows[:: len(rows) // _SAMPLED_WORDS + 1].tolist()]

    def units(self) -> Counter[str]:
        """If most cells are a number with a unit, as in ``41.5 °C``, how many have each unit."""
        if self.counts[Kind.WORD] * 2 <= self.counts[Kind.WORD :].sum():
            return Counter()
        matches = [re.match(_WITH_UNIT, word) for word in self.some_words()]
        # Letters that cling to a number may be part of a code, unless they are a known unit.
        if not any(match and (match["unit"][0].isspace() or is_unit(match["unit"])) for match in matches):
            return Counter()
        units = self._split_units()[1].drop_null().value_counts()
        return Counter(dict(zip(*(part.to_pylist() for part in units.flatten()), strict=True)))

    def without_unit(self, unit: str) -> "Cells":
        numbers, units = self._split_units()
        return Cells.scan(compute().if_else(to_arrow(is_in(units, [unit])), numbers, self.text))

    def _split_units(self) -> tuple[Array, Array]:
        numbers, units = compute().extract_regex(self.text, _WITH_UNIT).flatten()
        return numbers, without(compute().utf8_trim_whitespace(units), ~self.among([Kind.WORD]))

    def shrink(self) -> None:
        """Keeps only the numbers, or only the text, where the cells are all of one sort."""
        if not self._count(_NEEDS_TEXT):
            self.source = None
        elif not self.counts[Kind.BOOLEAN :].any():
            self.values = np.broadcast_to(np.int64(0), len(self.kinds))

    def take(self, rows: NDArray[np.intp]) -> "Cells":
        kinds = self.kinds[rows]
        source = None if self.source is None else self.source.take(to_arrow(rows))
        return Cells(kinds, self.values[rows], count_kinds(kinds), source)

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def nbytes(self) -> int:
        return (1 + self.values.strides[0]) * len(self.kinds) + (
            0 if self.source is None else int(self.source.nbytes)
        )

    @property
    def text(self) -> Array:
        assert self.source is not None
        return as_text(self.source)

    def among(self, kinds: Sequence[Kind]) -> Mask:
        found = np.zeros(len(self.kinds), np.bool_)
        for kind in kinds:
            if self.counts[kind]:
                found |= self.kinds == int(kind)
        return found

    def _count(self, kinds: Sequence[Kind]) -> int:
        counts = self.counts.tolist()
        return sum([counts[kind] for kind in kinds])

    def _values(self, values: NDArray[np.generic], good: Mask | None) -> Values:
        if good is None:
            return Values(to_arrow(values))
        refused = ~good & (self.kinds > int(Kind.MISSING))
        return Values(to_arrow(values, good), refused if refused.any() else None)

    def _mask(self, kinds: Sequence[Kind]) -> Mask | None:
        return None if self._count(kinds) == len(self.kinds) else self.among(kinds)

    def reals(self, notation: Notation) -> Values:
        """Converts in place, so the cells cannot be read again."""
        integer_kinds, real_kinds, thousands_kinds = notation.kinds()
        reals = np.require(self.values, requirements="W").view(np.float64)
        good = self._mask(integer_kinds + real_kinds + thousands_kinds)
        rows = np.flatnonzero(self.among(integer_kinds))
        integers = self.values[rows]
        reals[rows] = integers
        if self._count(thousands_kinds):
            thousands = self.among(thousands_kinds)
            reals[thousands] = np.rint(reals[thousands] * 1000)
        if self._count(_MAY_NOT_FIT):
            good = np.ones(len(reals), np.bool_) if good is None else good
            good[rows] = (reals[rows] < 2.0**63) & (_as_integers(reals[rows]) == integers)
            for row in np.flatnonzero(self.among([Kind.HUGE])).tolist():
                # It is a double written out in full, or it would change.
                digits = Decimal(re.sub(r"\D", "", self.text[row].as_py()))
                good[row] = digits in (Decimal(abs(reals[row])), Decimal(str(abs(reals[row]))))
        return self._values(reals, good)

    def integers(self, notation: Notation) -> Values:
        integer_kinds, real_kinds, thousands_kinds = notation.kinds()
        if not self._count(real_kinds + thousands_kinds):
            return self._values(self.values, self._mask(integer_kinds))
        integers, good = self.values.copy(), self.among(integer_kinds)
        rows = np.flatnonzero(self.among(real_kinds + thousands_kinds))
        reals = self.values.view(np.float64)[rows]
        thousands = self.among(thousands_kinds)[rows]
        reals[thousands] = np.rint(reals[thousands] * 1000)
        integers[rows] = _as_integers(reals)
        good[rows] = (integers[rows] == reals) & (np.abs(reals) < _EXACT)
        return self._values(integers, good)

    def booleans(self) -> Values:
        good, truths = self._mask([Kind.BOOLEAN]), self.values != 0
        if good is not None:
            good |= self.among([Kind.INTEGER]) & (self.values >= 0) & (self.values <= 1)
            good |= self.among([Kind.POINT, Kind.COMMA]) & np.isin(self.values.view(np.float64), (0, 1))
            if self.counts[Kind.WORD]:
                words = compute().ascii_lower(self.text)
                true, false = is_in(words, _TRUE_WORDS), is_in(words, _FALSE_WORDS)
                good, truths = good | true | false, truths | true
        return self._values(truths, good)

    def blobs(self) -> Values:
        matches = [None if cell is None else _HEX.fullmatch(cell) for cell in self.text.to_pylist()]
        blobs = pa.array(
            [match and bytes.fromhex(match[1] or match[2] or "") for match in matches], pa.binary()
        )
        return self.with_values(blobs)

    def with_values(self, array: Array) -> Values:
        """Takes values that were converted elsewhere. A null where there was a cell counts as refused."""
        refused = ~present(array) & (self.kinds > int(Kind.MISSING))
        return Values(array, refused if refused.any() else None)


def is_unit(text: str) -> bool:
    """Whether it is the symbol of a common unit of measurement."""
    return _KNOWN_UNIT.fullmatch(text) is not None


def _as_integers(reals: NDArray[np.float64]) -> NDArray[np.int64]:
    with np.errstate(invalid="ignore"):
        return reals.astype(np.int64)


def count_kinds(kinds: NDArray[np.uint8]) -> Counts:
    return np.bincount(kinds, minlength=len(Kind))


class NullWords:
    """The words of ``--null``. A number among them is missing however it is spelled: -200 or -200,0."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.numbers: list[float] = []
        self.integers: list[int] = []
        if words:
            for notation in (Notation("."), Notation(",")):
                cells = Cells.scan(pa.array(words, pa.string()))
                self.integers += cells.integers(notation).array.drop_null().to_pylist()
                self.numbers += cells.reals(notation).array.drop_null().to_pylist()

    def matches(self, strings: Array) -> Mask:
        return is_in(strings, self.words)

    def blanked(self, array: Array) -> Array:
        """For a column that is not scanned: labels, or values of a declared type."""
        if not self.words:
            return array
        if array.type == pa.string():
            return without(array, self.matches(array))
        if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            values = to_numpy(array, array.type.to_pandas_dtype())
            wanted = self.integers if values.dtype.kind in "iu" else np.array(self.numbers, values.dtype)
            return without(array, np.isin(values, wanted))
        return array
