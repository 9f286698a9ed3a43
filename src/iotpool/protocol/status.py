"""What the server's status codes mean."""

import re
from collections.abc import Iterator
from typing import Any

from iotpool.errors import AuthError, ServerError, TransientError
from iotpool.protocol.address import Address

UNCLASSIFIED = 301
SEVERAL_ERRORS = 302
INTERNAL_ERROR = 305
NO_DATABASE = 500
WRONG_TYPE = 507
EXPIRED = 607
NOT_LOGGED_IN = 802
NO_PERMISSION = 803
NO_REGION = 906
UNEXPLAINED = frozenset({None, UNCLASSIFIED, SEVERAL_ERRORS, INTERNAL_ERROR})
"""Codes that do not say whether the request or the server is at fault."""

_ADVICE = 400
_SUCCESS = frozenset({200, _ADVICE})
_AUTH = frozenset({801, NO_PERMISSION, 804, 820, 822})
_QUOTAS = frozenset({1700, 1701, 1702, 1703, 1704, 1705})
# Trouble of a node, a region or the network. The server does not flag all of these.
_TRANSIENT = _QUOTAS | frozenset(
    {
        306,
        600,
        602,
        605,
        606,
        610,
        611,
        708,
        713,
        717,
        721,
        722,
        NOT_LOGGED_IN,
        901,
        904,
        906,
        907,
        1003,
        1103,
    }
)
# Faults of the request itself, which a node that is read-only or starting flags along with all else.
_LASTING = _AUTH | {500, 507, 508, 509, 550, 607, 609, 615, 616, 620, 700, 701, 712, 715, 719, 720}
# A failure to create a series has code 507, and only its text gives the cause.
_QUOTED_STATUS = re.compile(r"\[?TSStatus\(code:(\d{1,9}),")
# What a node says, under a general code, when it is stopping or cannot reach the ConfigNode.
_SERVER_TROUBLE = re.compile(
    "no detailed failure reason in QueryStateMachine|Fail to connect to any config node"
    "|executing get(OrCreate)?(Data|Schema)Partition"
)
_NO_REGION_ADVICE = (
    ". If this lasts, the server has no room for another region: drop a database, or enlarge its heap"
)


class Status:
    """The server's verdict on a request. Equal replies share one, so it is never changed."""

    def __init__(self, struct: Any, source: str | None = None) -> None:
        self._struct = struct
        self.source = source  # the server id of the node that answered
        self.part_count = len(struct.subStatus or ())
        self.has_advice = struct.redirectNode is not None or struct.code == _ADVICE
        self.code: int = struct.code
        self.message: str = struct.message or ""
        self._failures = list(_failures(struct))
        self.ok = not self._failures
        self.failure_codes = set(map(_code, self._failures))
        # One transient part is enough: its rows are missing, whatever became of the others.
        self.retriable = any(_may_pass(failure, struct.needRetry) for failure in self._failures)

    @property
    def advice(self) -> Address | None:
        """The node that would rather have had the whole request."""
        return _advice(self._struct)

    def advice_for(self, position: int) -> Address | None:
        """The node that would rather have had the request's tablet, or table row, at this position."""
        parts = self._struct.subStatus or ()
        return _advice(parts[position]) if position < len(parts) else self.advice

    def error(self) -> ServerError:
        reasons = dict.fromkeys(
            f"{failure.message or 'the server refused the request'} (status {failure.code})"
            for failure in self._failures
        )
        codes = self.failure_codes
        code = next(iter(codes)) if len(codes) == 1 else self.code
        kind = TransientError if self.retriable else AuthError if codes <= _AUTH else ServerError
        advice = _NO_REGION_ADVICE if code == NO_REGION else ""
        return kind("; ".join(reasons) + advice, code=code)

    def require_ok(self) -> None:
        if not self.ok:
            raise self.error()

    def __repr__(self) -> str:
        return f"Status({self.code}, {self.message!r})" if self.message else f"Status({self.code})"


def _failures(struct: Any) -> Iterator[Any]:
    """The innermost statuses that report a failure."""
    failed_parts = [
        failure
        for part in struct.subStatus or ()
        if part.code not in _SUCCESS or part.subStatus
        for failure in _failures(part)
    ]
    yield from failed_parts
    told_by_parts = struct.code == SEVERAL_ERRORS and struct.subStatus
    if struct.code not in _SUCCESS and not told_by_parts:
        yield struct


def _code(failure: Any) -> int:
    """Older servers give a missing privilege no code of its own."""
    code: int = failure.code
    says_denied = "No permissions for this operation" in (failure.message or "")
    return NO_PERMISSION if code == UNCLASSIFIED and says_denied else code


def _may_pass(failure: Any, is_request_flagged: bool | None) -> bool:
    quoted = _QUOTED_STATUS.match(failure.message or "")
    if failure.code in _TRANSIENT or (quoted and int(quoted[1]) in _TRANSIENT):
        return True
    if failure.code in (*UNEXPLAINED, WRONG_TYPE) and _SERVER_TROUBLE.search(failure.message or ""):
        return True
    return bool(failure.needRetry or is_request_flagged) and failure.code not in _LASTING


def _advice(struct: Any) -> Address | None:
    node = struct.redirectNode
    return Address(node.ip, node.port) if node is not None and node.ip and node.port else None
