"""A stand-in for IoTDB, for the faults that a real server cannot be made to show.

It logs anybody in, answers SQL with an empty success, overlooks the rows of nulls that make new series,
and answers other inserts from a script::

    with MockServer() as mock:
        mock.script(606, HANG_UP, status(507, "wrong type"))  # the next three inserts; 200 after that
        ...
        assert len(mock.inserts) == 3

An answer is a status code, a `status(...)`, raw bytes, HANG_UP, SILENCE, or a function that takes the `Call`
and returns one of those. The function may block, to make a delay.
"""

import socket
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from thrift.Thrift import TMessageType

from iotpool import RowRecord
from iotpool.protocol import structs
from iotpool.protocol.address import Address
from iotpool.protocol.messages import BINARY

HANG_UP = object()
SILENCE = object()


class Call(NamedTuple):
    method: str
    argument: Any
    socket: socket.socket


def status(code, message=None, *, parts=None, advice=None, need_retry=None):
    """`parts` holds codes or statuses, and `advice` is (host, port)."""
    parts = parts and [status(part) if isinstance(part, int) else part for part in parts]
    return structs.TSStatus(code, message, parts, advice and structs.TEndPoint(*advice), need_retry)


def reply_frame(method, result):
    return BINARY.encode(method, TMessageType.REPLY, 0, result)


def wait_for(condition, timeout=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def _only_makes_series(call):
    """Whether it is the row of nulls that goes ahead of a new series' values."""
    tablet = call.argument
    if call.method == "insertTablets":
        tablets = zip(tablet.sizeList, tablet.valuesList, map(len, tablet.typesList), strict=True)
    elif call.method == "insertTablet":
        fields = tablet.columnCategories.count(1) if tablet.writeToTable else len(tablet.types)
        tablets = [(tablet.size, tablet.values, fields)]
    else:
        return False
    return all(rows == 1 and values.endswith(b"\1\1" * fields) for rows, values, fields in tablets)


class MockServer:
    """`default` answers the inserts that the script does not, each after `delay` seconds.

    `handlers` maps any other method to a function from the `Call` to its result, or to an answer as above.
    Like a real server, it hangs up on a frame over `frame_limit`.
    """

    def __init__(self, host="127.0.0.1", port=0, *, frame_limit=16 << 20, version="2.0.12", precision="ms"):
        self.host, self.port = host, port
        self.frame_limit, self.version, self.precision = frame_limit, version, precision
        self.default = 200
        self.delay = 0.0
        self.calls = []
        self.accepted = 0
        self.oversized = 0
        self.handlers = {
            "getProperties": lambda _: structs.ServerProperties(
                self.version, self.precision, self.frame_limit
            ),
            "openSession": lambda _: structs.TSOpenSessionResp(status(200), next(self._session_ids)),
            "requestStatementId": lambda _: 1,
            "fetchAllConnectionsInfo": self._list_clients,
            "testInsertTablet": lambda _: status(200),
            "executeStatementV2": lambda _: structs.TSExecuteStatementResp(status(200)),
            "closeOperation": lambda _: status(200),
        }
        self._script = deque()
        self._sockets = {}
        self._listener = None

    @property
    def url(self):
        return str(Address(self.host, self.port))

    @property
    def inserts(self):
        """The argument of every insert received, refused ones too."""
        return [call.argument for call in self.calls if call.method.startswith("insert")]

    @property
    def statements(self):
        return [call.argument.statement for call in self.calls if call.method == "executeStatementV2"]

    @property
    def open_connections(self):
        return len(self._sockets)

    def script(self, *answers):
        self._script.extend(answers)

    def start(self):
        """Also starts it again after `stop`, on the same port."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        self._listener = socket.create_server((self.host, self.port), family=family)
        self.port = self._listener.getsockname()[1]
        self._session_ids = iter(range(1, 1 << 62))
        self._acceptor = threading.Thread(target=self._accept, args=[self._listener], daemon=True)
        self._acceptor.start()
        return self

    def stop(self):
        if listener := self._listener:
            self._listener = None
            socket.create_connection((self.host, self.port)).close()  # wakes the acceptor
            self._acceptor.join()
            listener.close()
        self.cut()

    def cut(self):
        """Hangs up on every client."""
        for client in self._sockets.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def _accept(self, listener):
        while True:
            client, _ = listener.accept()
            if self._listener is None:
                client.close()
                return
            self.accepted += 1
            self._sockets[client] = uuid.uuid4().hex
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, client.makefile("rb") as stream:
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while len(prefix := stream.read(4)) == 4:
                    size = int.from_bytes(prefix)
                    self.oversized += size > self.frame_limit
                    if size > self.frame_limit or len(payload := stream.read(size)) < size:
                        return
                    call = Call(*BINARY.decode(prefix + payload), client)
                    if _only_makes_series(call):
                        client.sendall(reply_frame(call.method, status(200)))
                        continue
                    self.calls.append(call)
                    answer = self._answer(call)
                    if answer is HANG_UP:
                        return
                    if answer is not SILENCE:
                        client.sendall(
                            answer if isinstance(answer, bytes) else reply_frame(call.method, answer)
                        )
            finally:
                self._sockets.pop(client, None)

    def _list_clients(self, _):
        names = self._sockets.copy().values()
        return structs.TSConnectionInfoResp([structs.TSConnectionInfo(connectionId=name) for name in names])

    def _answer(self, call):
        if not call.method.startswith("insert"):
            return self.handlers[call.method](call)
        try:
            answer = self._script.popleft()
        except IndexError:
            answer = self.default
        time.sleep(self.delay)
        answer = answer(call) if callable(answer) else answer
        return status(answer) if isinstance(answer, int) else answer


def write_one(pool, time=1, device="root.mock.d"):
    """Inserts one point. On a mock, the schema lookup finds nothing and the insert is one request."""
    pool.insert_record(device, RowRecord(time, {"value": 1.5}))


def cut(link, pool):
    """Has a proxy or a mock hang up on every client, and waits until that has reached the pool's sockets."""
    executor = pool.client.executor

    def connections():
        executor.look_for_losses()
        return {
            each for node in executor.cluster.nodes.values() for run in node.runs for each in run.connections
        }

    before = connections()
    link.cut()
    wait_for(lambda: before.isdisjoint(connections()))
