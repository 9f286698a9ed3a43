"""Compresses a tablet request, without changing a bit of any value."""

import zlib

from iotpool._core.rpc.deltas import encode_deltas
from iotpool.protocol.messages import BINARY

_METHOD = "insertTablet"
_METHOD_ON_WIRE = len(_METHOD).to_bytes(4) + _METHOD.encode()
_PLAIN, _TS_2DIFF, _GZIP = 0, 4, 2


class Compressed(bytes):
    """A compressed request. It keeps its plain form too, in case it goes to a node that is too old."""

    plain: bytes


def can_compress(request: bytes) -> bool:
    """The server has no compression for a request of several tablets."""
    return request.startswith(_METHOD_ON_WIRE, 8)


def compress(request: bytes) -> bytes:
    _, tablet = BINARY.decode(request)
    tablet.timestamps, tablet.values = _gzip(encode_deltas(tablet.timestamps)), _gzip(tablet.values)
    tablet.isCompressed, tablet.compressType = True, _GZIP
    tablet.encodingTypes = [_TS_2DIFF, *[_PLAIN] * len(tablet.types)]
    smaller = Compressed(BINARY.encode_call(_METHOD, tablet))
    smaller.plain = request
    return smaller if len(smaller) < len(request) else request


def _gzip(data: bytes) -> bytes:
    # On readings, the quickest level comes within a tenth of the best.
    return zlib.compress(data, 1, wbits=31) + len(data).to_bytes(4)
