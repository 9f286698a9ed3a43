"""Every line ends as stored, rejected, or skipped for a named reason, and data is never skipped."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, note, settings
from hypothesis import strategies as st

from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats import delimited, json_rows
from iotpool.formats.detect import open_sources
from iotpool.formats.input import Input
from iotpool.formats.source import PieceCursor, ReadOptions
from iotpool.importer.options import Options
from iotpool.importer.reading import Reading
from iotpool.importer.roles import ServerFacts
from iotpool.importer.survey import Surveyor, Workers
from tests.support.reading import read_files
from tests.support.workbooks import workbook

ROWS = "2025-02-03 10:00,1.5\n2025-02-03 11:00,2.5\n"


def test_the_plan_names_what_is_skipped(read, any_piece_size):
    outcome = read(
        f"Boiler log\n\ntime,flow\nUTC,m3/h\n---\n{ROWS}# restarted\ntime,flow\n2025-02-03 12:00,\n"
        "\nflow: after the filter\nTotal,4\n"
    )
    assert (outcome["flow"], outcome.rejected) == ([1.5, 2.5], 0)
    assert outcome.skipped == {
        "title": 1,
        "header": 2,
        "units": 1,
        "decoration": 1,
        "comment": 1,
        "footer": 2,
        "blank": 2,
        "no values": 1,
    }
    for part in (
        "title (line 1)",
        "header (lines 3, 9)",
        "footer (lines 12, 13)",
        "blank (2 lines)",
        "no values",
    ):
        assert part in outcome.description


@pytest.mark.parametrize(
    "footer", ["Exported by the logger", "\nEND", "(2 rows)", "Average,2", "\nlegend,text", "\n1 = good"]
)
def test_a_footer_is_skipped(read, footer, any_piece_size):
    outcome = read(f"time,flow\n{ROWS}{footer}\n")
    assert (outcome.stored_rows, outcome.rejected, outcome.skipped["footer"]) == (2, 0, 1)


@pytest.mark.parametrize(
    "last", ["2025-02-03 1", "20", ",3.5", "\nERR,3.5", "ERR,ERR", "#2025-02-03 12:00,3", '"2025']
)
def test_a_last_line_that_could_be_a_row_is_rejected(read, last, any_piece_size):
    outcome = read(f"time,flow\n{ROWS}{last}\n")
    assert (outcome.stored_rows, outcome.rejected, outcome.skipped["footer"]) == (2, 1, 0)


def test_prose_among_the_rows_is_rejected(read, any_piece_size):
    assert read(f"time,flow\n{ROWS}\nSensor was replaced\n2025-02-03 12:00,3\n").rejected_lines == [5]


def test_a_sheet_has_footers_and_blank_rows_too(read):
    outcome = read(workbook({"Data": [["Log"], [], ["time", "v"], [1, 2], [], ["Checked by the shift"]]}))
    assert (outcome.stored_rows, outcome.skipped) == (1, {"title": 1, "header": 1, "blank": 2, "footer": 1})


def test_rows_above_the_header_are_never_taken_for_a_title(read):
    content = f"{ROWS}time,flow\n2025-02-03 12:00,3.5\n"
    with pytest.raises(DataError, match=r"lines 1 to 2 read like data.*--names time,flow"):
        read(content)
    assert read(content, names=["time", "flow"])["flow"] == [1.5, 2.5, 3.5]
    forced = read(content, header_line=3)
    assert (forced["flow"], forced.rejected_lines) == ([3.5], [1, 2])


def test_a_file_without_a_header_needs_names(read):
    for options in ({}, {"header_line": 1}):
        with pytest.raises(DataError, match="--names"):
            read(ROWS, **options)
    outcome = read(f"Logger 7\n{ROWS}2025-02-03 12:00,ERR\n", names=["at", "flow"])
    assert (outcome["flow"], outcome.rejected_lines) == ([1.5, 2.5], [4])
    (rejects,) = outcome.rejects_files
    rejects.write_text(rejects.read_text().replace("ERR", "3.5"))
    assert read_files(rejects, names=["at", "flow"])["flow"] == [3.5]


def test_names_replace_a_header_and_must_fit(read):
    assert read(f"a,b\n{ROWS}", names=["time", "flow"])["flow"] == [1.5, 2.5]
    with pytest.raises(DataError, match="only 2 of the header's 3 cells"):
        read(ROWS, names=["time", "flow", "level"])


@pytest.mark.parametrize("second", ["time,flow,level", "Zeit,Menge", "flow,time"])
def test_another_header_stops_the_import(read, second, any_piece_size):
    with pytest.raises(DataError, match="line 4: another table"):
        read(f"time,flow\n{ROWS}{second}\n2025-02-03 12:00,1,2\n")


@pytest.mark.parametrize(
    "content",
    [
        "Service unavailable, try again later\n",
        "no data at this time\n",
        "<html>\n<body>Not found</body>\n</html>\n",
        "Sorry, nothing for this date\n",
        "time,flow\n2025-02-03 10:00;1,5;2,5\n",
        "time,flow\n2025-02-03 10:00,\n",
        '{"error": "not found"}\n',
    ],
)
def test_text_of_which_nothing_can_be_stored_is_an_error(read, content):
    with pytest.raises(DataError, match=r"data\.csv"):
        read(content)


def test_a_file_without_rows_may_lie_among_others_like_it(write):
    paths = (
        write(f"stamp,flow\n{ROWS}", "a.csv"),
        write("stamp,flow\n", "b.csv"),
        write("stamp,flow\n20", "c.csv"),
    )
    outcome = read_files(*paths)
    assert (outcome.stored_rows, outcome.rejected) == (2, 1)


def test_stray_quotes_may_not_hide_rows(read, any_piece_size):
    content = 'time,flow,note\n2025-02-03 10:00,1,"\n2025-02-03 11:00,2,\n2025-02-03 12:00,3,"\n'
    with pytest.raises(DataError, match="line 2: a quote opens here and closes on line 4"):
        read(content)
    assert read(content, dialect="standard").stored_rows == 1


def test_nuls_cost_only_the_line_that_they_cut_off(read, any_piece_size):
    nuls = "\0" * 70
    outcome = read(f"t,v\n1,1.5\n{nuls}2,2.5\n3,3.{nuls}4,4.5\n{nuls}\n5,5.{nuls}")
    assert (outcome.points, outcome.rejected_lines) == ({"v": {1: 1.5, 2: 2.5, 4: 4.5}}, [4, 6])
    assert read(f'{{"t": 1, "v": 1}}\n{nuls}{{"t": 2, "v": 2}}\n{nuls}')["v"] == [1, 2]


START = 1_738_576_800
TIMES = {
    "iso": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%F %T}",
    "words": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%b %d %Y %T}",
    "epoch": lambda seconds: str(seconds * 1000),
}


@dataclass
class FileLine:
    text: str
    #: For a row, whole or damaged, its time in seconds.
    time: int | None = None
    intact: bool = True


@st.composite
def damaged_files(draw):
    """Logger files joined end to end, with lines cut, glued, or garbled, and perhaps the start cut off."""
    spell = TIMES[draw(st.sampled_from(sorted(TIMES)))]
    separator = draw(st.sampled_from([",", ";", "\t", "json"]))
    names = draw(st.permutations(["time", "flow", "state"]))
    quote = draw(st.sampled_from(["", '"']))
    title = draw(st.sampled_from([[], ["Export of the boiler house"], ["Site: north", ""]]))
    footer = draw(st.sampled_from([[], ["", "End of the report"]]))

    def row(seconds):
        cells = {"time": spell(seconds), "flow": seconds % 1000 + 0.5, "state": "running"}
        if separator == "json":
            return json.dumps({name: cells[name] for name in names})
        return separator.join(f"{quote}{cells[name]}{quote}" for name in names)

    lines = []
    for _ in range(draw(st.integers(1, 3))):
        lines += [] if separator == "json" else map(FileLine, [*title, separator.join(names)])
        count = draw(st.integers(3, 8))
        for place in range(count):
            seconds = START + len(lines)
            text = row(seconds)
            cut = draw(st.integers(2, len(text) - 2))
            damaged = {
                "end cut off": text[:cut],
                "glued": text[:cut] + row(seconds + 1000),
                "garbled": text[:cut] + "?" + text[cut + 1 :],
                "extra cell": text + separator + "7",
            }.get(draw(st.sampled_from(["end cut off", "glued", "garbled", "extra cell", *[None] * 12])))
            if place == count - 2:  # With no whole row among them, damaged ones cannot be told from a title.
                damaged = None
            lines.append(FileLine(damaged or text, seconds, damaged is None))
            lines += [FileLine("")] * (draw(st.integers(0, 9)) == 0)
    lines += [] if separator == "json" else map(FileLine, footer)
    return lines[draw(st.sampled_from([0, 0, 0, 0, 1, 2])) :] or lines


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
)
@given(damaged_files(), st.sampled_from(["\n", "\r\n"]), st.sampled_from([61, 1 << 20]))
def test_the_lines_of_a_damaged_file_add_up(tmp_path, monkeypatch, lines, ending, piece_bytes):
    monkeypatch.setattr(delimited, "_PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(delimited, "_PIECE_BYTES_PER_COLUMN", 0)
    monkeypatch.setattr(json_rows, "_PIECE_BYTES", piece_bytes)
    path = tmp_path / "log"
    path.write_bytes("".join(line.text + ending for line in lines).encode())
    note(path.read_text())
    try:
        flows, stored, rejected, skipped = account_for(path)
    except DataError:
        event("refused")
        first = next(line for line in lines if line.text)
        is_headless = first.time and not first.text.startswith("{")
        assert is_headless or not all(line.intact for line in lines)
        return
    event("read")
    assert len(stored | rejected) + skipped.total() == len(lines)
    for number, line in enumerate(lines, 1):
        if line.time and line.intact:
            assert (flows.get(number), number in rejected) == (
                (line.time * 1000, line.time % 1000 + 0.5),
                False,
            )
        else:
            assert number in stored | rejected if line.time else number not in stored


def account_for(path):
    """By line, the time and flow that would be stored; the stored and the rejected lines; the skipped."""
    flows, stored, rejected, skipped = {}, set(), set(), Counter()
    options, facts = (
        Options(target="root.a.b", types={"flow": DataType.DOUBLE}),
        ServerFacts(TimeConverter("ms", "UTC")),
    )
    with ExitStack() as stack, closing(Workers()) as workers:
        (source,) = open_sources(Input("log", path, path.stat().st_size), ReadOptions(), stack)
        survey = Surveyor(options, facts, workers, lambda _: None).survey(source)
        for step, piece in zip(
            Reading([survey], options, facts, workers).steps(), source.pieces(), strict=True
        ):
            for batch in step.batches:
                for name, column in zip(batch.names, batch.columns, strict=True):
                    rows = np.flatnonzero(column.present())
                    for row, line in zip(rows, piece.lines(batch.source.rows_of(name, rows)), strict=True):
                        stored.add(line.number)
                        if name == "flow":
                            flows[line.number] = batch.times[row], column.value(row)
            rejected.update(line.number for line, _ in step.rejected(PieceCursor()))
            skipped += step.skipped
    return flows, stored, rejected, skipped
