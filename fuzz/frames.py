"""Replies to each call, from the socket up to the rows of a result.

The first byte picks the encoding and the call, and whether the rest is a raw stream, or messages between
`BREAK`s that get their true lengths. Any `iotpool.Error` is a clean refusal.
"""

from contextlib import suppress
from types import SimpleNamespace

from thrift.Thrift import TMessageType

from fuzz.replay import ENCODINGS, framed, replaying, reply
from iotpool import Error
from iotpool.data.time import TimeConverter
from iotpool.protocol import structs
from iotpool.protocol.connection import Login, _server_info
from iotpool.query.cursor import Cursor
from iotpool.query.result import Result
from tests.support.blocks import DOUBLE, TEXT, array, block
from tests.support.mock_server import status

LARGEST_ALLOCATION = 160  # A reply holds blocks, which may expand.
BREAK = b"\xfe\xfd"


def greet(connection):
    properties = connection.call("getProperties")
    with suppress(OSError):  # which `Connection.open` makes a ConnectError
        assert _server_info(properties).frame_limit > 0


def log_in(connection):
    connection.log_in(Login("user", "word", "UTC"), table_model=True, database="plant")
    connection.execute("use other")
    connection.close_query(1)


def query(connection):
    session = SimpleNamespace(
        settings=SimpleNamespace(fetch_size=10),
        call=lambda step, **_: step(connection),
        close=lambda: None,
        abandon=lambda: None,
    )
    cursor = Cursor(session, connection, connection.execute("select"), None)
    for batch in Result(cursor, TimeConverter("ms"), {}).batches():
        batch.validate(full=True)


CALLS = greet, log_in, query


def run(data):
    if data:
        choice, stream = data[0], data[1:]
        if not choice & 2:
            stream = b"".join(map(framed, stream.split(BREAK)))
        with replaying(stream, ENCODINGS[choice & 1]) as connection, suppress(Error):
            CALLS[(choice >> 2) % len(CALLS)](connection)


def dialogues():
    ok, statement_id = status(200), ("requestStatementId", 1)
    yield greet, [("getProperties", structs.ServerProperties("2.0.12", "ms", 1 << 24))]
    yield greet, [("getProperties", None, TMessageType.EXCEPTION)]
    yield log_in, [("openSession", structs.TSOpenSessionResp(status(801, "wrong password")))]
    used = structs.TSExecuteStatementResp(ok, operationType="dropDB", database="Other", tableModel=True)
    opened = "openSession", structs.TSOpenSessionResp(ok, 7)
    yield log_in, [opened, statement_id, ("executeStatementV2", used), opened, ("closeOperation", ok)]
    for name, kind, values in ("DOUBLE", DOUBLE, [1.5, None]), ("TEXT", TEXT, ["on", None]):
        blocks = [block(kind, 2, array(kind, values))]
        first = structs.TSExecuteStatementResp(
            ok, 1, ["a", "b"], dataTypeList=[name, name], queryResult=blocks, moreData=True
        )
        if kind == TEXT:
            first.columnNameIndexMap = {"a": 0, "b": 0}
        else:
            first.columnIndex2TsBlockColumnIndexList = [0, 0]
        last = "fetchResultsV2", structs.TSFetchResultsResp(ok, True, blocks, False)
        yield query, [statement_id, ("executeStatementV2", first), *[last] * 5]


def seeds():
    for call, replies in dialogues():
        for number, encoding in enumerate(ENCODINGS):
            choice = CALLS.index(call) << 2 | number
            frames = [reply(encoding, *each) for each in replies]
            yield bytes([choice]) + BREAK.join(frame[4:] for frame in frames)
            yield bytes([choice | 2]) + b"".join(frames)
