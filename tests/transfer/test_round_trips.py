"""Arbitrary frames come back equal by read_frame, by export and import, and by copy."""

import datetime as dt
import os

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from iotpool import SessionPool
from tests.support.servers import fresh_name
from tests.support.snapshots import table_snapshot, tree_snapshot

TIME = pa.timestamp("ms", "UTC")
TYPES = {
    "BOOLEAN": (pa.bool_(), st.booleans()),
    "INT32": (pa.int32(), st.integers(-(2**31), 2**31 - 1)),
    "INT64": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "FLOAT": (pa.float32(), st.floats(width=32, allow_nan=False)),
    "DOUBLE": (pa.float64(), st.floats(allow_nan=False)),
    "TEXT": (pa.string(), st.text(max_size=8)),
    "STRING": (pa.string(), st.text(max_size=8)),
    "BLOB": (pa.binary(), st.binary(max_size=8)),
    "DATE": (pa.date32(), st.dates(dt.date(1000, 1, 1))),
    "TIMESTAMP": (TIME, st.integers(-(10**12), 10**13 - 1)),
}
AWKWARD = [
    "a.b",
    "`",
    'x"y',
    "it's",
    "?",
    "*",
    "a*",
    "1",
    "1e3",
    "oil temp",
    "泵",
    "select",
    "null",
    "c0",
    "\\",
]
NAMES = st.sampled_from([*AWKWARD, "Device", "device_", "Temp"])
TIMES = st.sampled_from([-1, 0, 1, 2, 3, 1_700_000_000_000, 1_700_000_000_001, 1_701_000_000_000])
EXAMPLES = int(os.environ.get("IOTPOOL_TEST_EXAMPLES", "6"))

property_test = settings(
    max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


@st.composite
def frames(draw, is_table):
    """An Arrow table with a field of every type, and the options to write it with."""
    names = draw(st.permutations([*AWKWARD, "Device", "Temp"]))
    tags = names[: draw(st.integers(0, 2))]
    labels = NAMES | st.sampled_from([None, ""]) if is_table else NAMES
    devices = draw(st.lists(st.tuples(*[labels] * len(tags)), min_size=1, max_size=4, unique=True))
    rows = [(time, *device) for device in devices for time in draw(st.sets(TIMES, min_size=1))]
    columns = {"time": pa.array([row[0] for row in rows], TIME)}
    columns |= {
        tag: pa.array([row[1 + index] for row in rows], pa.string()) for index, tag in enumerate(tags)
    }
    options = {"tags": tags, "types": dict(zip(names[3:], TYPES, strict=False))}
    if is_table:
        columns[names[2]] = [repr(row[1:]) for row in rows]
        options["attributes"] = [names[2]]
    else:
        options["aligned"] = draw(st.booleans())
    for name, kind in options["types"].items():
        arrow_type, values = TYPES[kind]
        others = draw(st.lists(st.none() | values, min_size=len(rows) - 1, max_size=len(rows) - 1))
        columns[name] = pa.array([draw(values), *others], arrow_type)
    return pa.table(columns), options


def comparable(table, options, is_table):
    """Tables fold the case of names, and the tree has no row without a value."""
    if is_table:
        table = table.rename_columns([name.lower() for name in table.column_names])
    rows = [
        row
        for row in table.to_pylist()
        if is_table or any(row[name] is not None for name in options["types"])
    ]
    return {field.name: field.type for field in table.schema}, sorted(
        repr(sorted(row.items())) for row in rows
    )


@pytest.fixture(params=["tree", "table"])
def database(request):
    return "test" if request.param == "table" else None


def round_trips(run, folder, source_url, url, database, frame, options):
    def place():
        return fresh_name("t") if database else f"root.test.{fresh_name('d')}"

    snapshot = table_snapshot if database else tree_snapshot
    with SessionPool(source_url, database=database) as origin, SessionPool(url, database=database) as pool:
        for each in (origin, pool) if database else ():
            each.execute("create database if not exists test")
        source, restored, copied = place(), place(), place()
        origin.write_frame(frame, source, time="time", **options)
        name = f"test.{source}" if database else source
        run("export", name, "--url", source_url, "--output", folder / source)
        run("import", folder / source, "--to", restored)
        run("copy", name, "--from", source_url, "--to", copied)

        for reader, target in (origin, source), (pool, restored), (pool, copied):
            read = reader.read_frame(target, tags=options["tags"], into="arrow")
            assert comparable(read, options, database) == comparable(frame, options, database)
        assert snapshot(origin, source) == snapshot(pool, restored) == snapshot(pool, copied)


@property_test
@given(data=st.data())
def test_a_frame_comes_back_equal_every_way(run, tmp_path, iotdb_server, small_slices, database, data):
    round_trips(run, tmp_path, iotdb_server.url, iotdb_server.url, database, *data.draw(frames(database)))


@settings(property_test, max_examples=max(3, EXAMPLES // 2))
@given(data=st.data())
def test_the_source_may_be_an_old_server(
    run, tmp_path, old_server, iotdb_server, small_slices, database, data
):
    round_trips(run, tmp_path, old_server.url, iotdb_server.url, database, *data.draw(frames(database)))
