import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iotpool import DataError, DataType
from iotpool.frame import write
from tests.support.frames import stored_cells
from tests.support.servers import fresh_name
from tests.support.tablets import VALUES

ARROW_TYPES = {
    DataType.BOOLEAN: pa.bool_(),
    DataType.INT32: pa.int32(),
    DataType.INT64: pa.int64(),
    DataType.FLOAT: pa.float32(),
    DataType.DOUBLE: pa.float64(),
    DataType.TIMESTAMP: pa.timestamp("ms", "UTC"),
    DataType.DATE: pa.date32(),
    DataType.BLOB: pa.binary(),
    DataType.STRING: pa.string(),
}
CELLS = VALUES | {DataType.TIMESTAMP: st.integers(-(10**12), 10**12)}
NAMES = ["v", "rh (%)", "a.b", "1e3", "`", "温度"]
NULLABLE = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
FORMS = {
    "arrow": lambda table: pa.concat_tables([table[:3], table[3:]]),
    "stream": lambda table: table.to_reader(4),
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(types_mapper=NULLABLE.get),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "indexed": lambda table: table.to_pandas(types_mapper=NULLABLE.get).set_index(["site", "time"]),
}


@st.composite
def cases(draw):
    """A table, its pivot, and its values in order as ``((tags, time, field), value)``."""
    rows = draw(st.integers(1, 30))

    def column(cells):
        return draw(st.lists(cells, min_size=rows, max_size=rows))

    times = column(st.integers(-3, draw(st.sampled_from([3, 1000]))) | st.just(1_704_067_200_000))
    sites = column(st.sampled_from(["a", "A", "b.c", "7"]))
    pivot = draw(st.booleans())
    fields = {}
    for name in ["value"] if pivot else draw(st.lists(st.sampled_from(NAMES), min_size=1, unique=True)):
        kind = draw(st.sampled_from(list(ARROW_TYPES)))
        fields[name] = kind, column(st.none() | CELLS[kind])
    columns = {name: pa.array(cells, ARROW_TYPES[kind]) for name, (kind, cells) in fields.items()}
    if pivot:
        columns["name"] = names = column(st.sampled_from(NAMES))
    values = [
        (((sites[row],), times[row], names[row] if pivot else name), cells[row])
        for row in range(rows)
        for name, (_, cells) in fields.items()
        if cells[row] is not None
    ]
    return pa.table({"time": times, "site": sites, **columns}), ("name", "value") if pivot else None, values


@settings(max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(case=cases(), form=st.sampled_from(list(FORMS)), piece_bytes=st.sampled_from([64, 2**26]))
def test_what_is_written_reads_back_equal(place, monkeypatch, case, form, piece_bytes):
    table, pivot, values = case
    monkeypatch.setattr(write, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(write, "_SMALL_BYTES", piece_bytes)
    place.target = fresh_name("t") if place.is_table else f"root.test.{fresh_name('d')}"
    expected, options = dict(values), {"time": "time", "tags": ["site"], "pivot": pivot}
    if any(expected[key] != value for key, value in values):
        with pytest.raises(DataError, match="has two values for"):
            place.pool.write_frame(FORMS[form](table), place.target, **options)
        assert not stored_cells(place, ["site"])
        options["duplicates"] = "last"
    report = place.pool.write_frame(FORMS[form](table), place.target, **options)
    assert stored_cells(place, ["site"]) == expected
    assert report.rows == table.num_rows
    assert report.points == len(expected)
