"""Our requests are, byte for byte, what the thrift package makes of the same rows."""

import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import DataType, Tablet
from iotpool._core.rpc.record import RecordEncoder
from iotpool.data.batch import to_batch
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.protocol import structs
from iotpool.protocol.messages import BINARY
from iotpool.protocol.tablets import encode, is_small, pack
from tests.support.tablets import VALUES, tablet_bytes, value_bytes

CLOCK = TimeConverter("ms", None, "ms")
TIMES = st.integers(-5, 5) | st.integers(-(10**12), 10**12)
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@st.composite
def tables(draw, tags):
    kinds = draw(st.lists(st.sampled_from(DataType), min_size=1, max_size=4))
    row = st.tuples(TIMES, tags, st.booleans(), *(st.none() | VALUES[kind] for kind in kinds))
    return [DataType.BOOLEAN, *kinds], draw(st.lists(row, min_size=1, max_size=20))


def ours(target, kinds, rows, table):
    times, tags, *columns = zip(*rows, strict=True)
    tablet = Tablet(target, times, {f"c{at}": cells for at, cells in enumerate(columns)}, tags={"k": tags})
    batch = to_batch(tablet, CLOCK, TagOrder(), table=table)
    cast = [column.cast(kind) for column, kind in zip(batch.columns, kinds, strict=True)]
    return encode([batch.replace(columns=cast)], 2**20)


def by_device(rows):
    tags = dict.fromkeys(row[1] for row in rows)
    return {tag: sorted((row for row in rows if row[1] == tag), key=lambda row: row[0]) for tag in tags}


def members(target, kinds, rows, table):
    times, tags, *columns = zip(*rows, strict=True)
    sent = {"k": (DataType.STRING, tags)} if table else {}
    sent |= {f"c{at}": (kinds[at], cells) for at, cells in enumerate(columns) if set(cells) != {None}}
    types = [kind for kind, _ in sent.values()]
    stamps = struct.pack(f">{len(rows)}q", *times)
    return target, list(sent), tablet_bytes(list(sent.values())), stamps, types, len(rows)


def table_request(fields):
    categories = [int(name != "k") for name in fields[1]]
    return BINARY.encode_call("insertTablet", structs.TSInsertTabletReq(0, *fields, True, True, categories))


@seeded
@given(tables(st.sampled_from(["a", "b", "泵"])))
def test_tree_tablets(drawn):
    kinds, rows = drawn
    tablets = [members(f"root.p.{tag}", kinds, own, False) for tag, own in by_device(rows).items()]
    if len(tablets) == 1:
        expected = BINARY.encode_call("insertTablet", structs.TSInsertTabletReq(0, *tablets[0], True))
    else:
        lists = map(list, zip(*tablets, strict=True))
        expected = BINARY.encode_call("insertTablets", structs.TSInsertTabletsReq(0, *lists, True))
    assert ours("root.p", kinds, rows, False) == expected


@seeded
@given(tables(st.sampled_from([None, "", "a", "泵"])))
def test_table_tablets(drawn):
    kinds, rows = drawn
    grouped = [row for own in by_device(rows).values() for row in own]
    assert ours("T", kinds, rows, True) == table_request(members("t", kinds, grouped, True))


@seeded
@given(tables(st.just("a")))
def test_records(drawn):
    kinds, [row, *_] = drawn
    time, tag, *values = row
    names = [f"c{at}" for at in range(len(kinds))]
    tree = RecordEncoder([name.encode() for name in names], kinds).encode(
        "root.p", CLOCK, time, row[2:], True
    )
    table = RecordEncoder(
        [name.encode() for name in ["k", *names]], [DataType.STRING, *kinds], b"\0" + b"\1" * len(kinds)
    ).encode("t", CLOCK, time, (tag, *values), True)
    sent = [cell for cell in zip(names, kinds, values, strict=True) if cell[2] is not None]
    if any(kind == DataType.INT64 and float(value) != value for _, kind, value in sent):
        assert tree is table is None
        return
    body = b"".join(bytes([kind]) + value_bytes(kind, value) for _, kind, value in sent)
    expected = structs.TSInsertRecordReq(0, "root.p", [name for name, _, _ in sent], body, time, True)
    assert tree == BINARY.encode_call("insertRecord", expected)
    assert table == table_request(members("t", kinds, [row], True))


def test_packing_keeps_every_row_in_order_within_the_size():
    tablet = Tablet(
        "root.p", range(50_000), {"v": range(50_000)}, tags={"k": [0] * 30_000 + [*range(20_000)]}
    )
    batch = to_batch(tablet, CLOCK, TagOrder(), table=False)
    groups = list(pack([batch], 2**20, 2**16))
    assert [row for group in groups for part in group for row in part.row_numbers()] == list(range(50_000))
    assert all(encode(group, 2**16) for group in groups)


def test_a_tablet_is_not_small_if_each_row_repeats_a_long_tag():
    def batch(tag):
        tablet = Tablet("t", range(100), {"v": [1.5] * 100}, tags={"k": tag})
        return to_batch(tablet, CLOCK, TagOrder(), table=True)

    assert is_small(batch("x")) and not is_small(batch("x" * 8000))


def test_advice_for_each_row_of_a_table_request_fits_in_a_frame():
    limit, rows = 2**20, 100_000
    batch = to_batch(Tablet("t", range(rows), {"on": [True] * rows}), CLOCK, TagOrder(), table=True)
    most = max(part.rows for [part] in pack([batch], limit))
    advice = structs.TSStatus(
        200, redirectNode=structs.TEndPoint("node-0.iotdb.plant.svc.cluster.local", 6667)
    )
    assert len(BINARY.encode("insertTablet", 2, 0, structs.TSStatus(400, None, [advice] * most))) < limit
