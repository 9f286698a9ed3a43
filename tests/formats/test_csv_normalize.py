"""The rewriting of delimited text, against Python's csv module and on arbitrary bytes."""

import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool._core.text.csv_normalize import Verdict, count_lines, normalize

NASTY = st.text('a1 \t,"`\\\r\né', max_size=60)
seeded = settings(derandomize=True, max_examples=300, deadline=None)


def rows_of(strict):
    return list(csv.reader(io.StringIO(strict.tobytes().decode(), newline="")))


@seeded
@given(st.lists(st.tuples(NASTY, NASTY), min_size=1, max_size=5))
def test_what_a_csv_writer_wrote_is_unchanged(cells):
    rows, text = [["1", *pair] for pair in cells], io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    content = text.getvalue().encode()
    strict, _, _, used, lines, _ = normalize(content, ord(","), iotdb=False, width=3, max_width=3, patience=0)
    assert (rows_of(strict), used, lines) == (rows, len(content), len(content.splitlines()))


@seeded
@given(NASTY, st.booleans())
def test_any_text_becomes_rows_of_the_headers_width_with_true_line_numbers(text, iotdb):
    content = text.encode() + b"\n"
    strict, records, _, used, lines, _ = normalize(
        content, ord(","), iotdb=iotdb, width=2, max_width=3, patience=0
    )
    assert [len(row) for row in rows_of(strict)] == [2] * (records[:, 0] == Verdict.GOOD).sum()
    assert (used, lines, count_lines(content)) == (len(content), *[len(content.splitlines())] * 2)
    assert records[:, 3].tolist() == [len(content[:start].splitlines()) for start in records[:, 1]]
