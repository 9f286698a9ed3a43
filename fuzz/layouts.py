"""Delimited text and JSON: the layout, the rows, and each cell as a number and as a time.

The first byte picks the options, and the rest is the file. A `DataError` is a clean refusal.
"""

import csv
import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from iotpool import DataError
from iotpool.formats.cells import Cells
from iotpool.formats.delimited import SEPARATORS, open_delimited
from iotpool.formats.input import Input
from iotpool.formats.json_rows import JsonSource
from iotpool.formats.source import ReadOptions
from iotpool.formats.times import TimeCells

LARGEST_ALLOCATION = 32
FOLDER = tempfile.TemporaryDirectory(prefix="iotpool-fuzz-")
OPTIONS = [
    ReadOptions(),
    ReadOptions(dialect="iotdb"),
    ReadOptions(header_line=2),
    ReadOptions(separator=";", encoding="cp1252"),
    ReadOptions(names=("time", "flow")),
]
MOST_SCANNED = 4


def run(data):
    if not data:
        return
    path, options = Path(FOLDER.name, "readings.csv"), OPTIONS[data[0] % len(OPTIONS)]
    file = Input(path.name, path, path.write_bytes(data[1:]))
    with suppress(DataError):
        if data[1:].lstrip(b"[ \n").startswith(b'{"'):
            read(JsonSource(file, options))
        elif (source := open_delimited(file, options)) is not None:
            read(source)


def read(source):
    assert source.describe() and source.rejects_header([])[-1:] in ("", "\n")
    for piece in source.pieces():
        block = piece.read()
        assert len(piece.lines(np.arange(block.size))) == block.size
        assert len([source.kind_of(line) for line, _ in piece.malformed()]) == block.malformed
        assert all(len(block.column(name)) == block.size for name in block.columns)
        for name in list(block.columns)[:MOST_SCANNED]:
            cells = block.column(name)
            assert len(Cells.scan(cells).kinds) == len(TimeCells.scan(cells).forms) == block.size
    source.reconsidered()


def seeds():
    rows = [
        ["time", "flow", "state"],
        ["", "m3/h", "[-]"],
        ["2024-02-29T10:00:00.5+01:00", "1,234.5", 'a "b"'],
        ["Thu, Feb 29 2024 1:02:03 PM", "-1e-30", "two\nlines"],
        ["01.02.2024 10:00", "9007199254740993", "NA"],
        ["1700000000.25", "007", "true"],
    ]
    for separator in SEPARATORS:
        for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_ALL:
            text = io.StringIO()
            csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
            yield b"\0" + text.getvalue().encode()
            yield b"\2" + f"sep={separator}\n{text.getvalue()}".encode()
    yield b"\0" + "Plant export\n# time\tv\n1\t2\n".encode("utf-16")
    yield b"\0a,b\n1,2024-01-01,3\n2,2024-01-02,4\n"
    yield b'\0Time,root.a.d.v(DOUBLE),root.a.d.s\n1,2.5,"a\\,b"\n2,,`c``d`\n'
    yield b'\1Time,Device,v\n1,root.a.d,"x\\ny"\n'
    yield "\3Zeit;°C\n1.1.2024 10:00;1,5\n".encode("cp1252")
    yield b'\0time,id\n1,="007"\n2,"=""008"""\n3,4\0\0\0\0\x005,6\n\nTotal,2\n'
    yield b"\0Time,Pump 1,,Pump 2,\n,flow,temp,flow,temp\n2024-01-01 10:00 CET,1,2,3,4\n"
    yield b"\x042024-01-01,1.5\n2024-01-02,2 kW\n"
    yield b'\0{"time": 1, "gps": {"lat": 1.5}}\n{"unit": "a", "rows": [{"time": 2, "v": true}]}\n'
    yield b'\0[{"time": 1,\n "v": "a"}, {"time": 2, "v": null}]'
