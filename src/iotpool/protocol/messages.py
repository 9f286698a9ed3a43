"""Encodes calls and decodes replies, as frames in either of Thrift's encodings."""

import re
from dataclasses import dataclass
from typing import Any

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.protocol.TCompactProtocol import TCompactProtocolAccelerated
from thrift.Thrift import TApplicationException, TMessageType, TType
from thrift.transport.TTransport import TMemoryBuffer

from iotpool._core.rpc.thrift_validate import check_frame
from iotpool.errors import ServerError
from iotpool.protocol import structs

PREFIX_SIZE = 4

_LONG_STATUS = 4096
_MOST_KNOWN_PARTS = 32
_LONGEST_KNOWN_PART = 512


@dataclass(frozen=True)
class Method:
    """The types of a call's argument and result: a struct, `int` for an i64, or None."""

    argument: Any
    result: Any
    argument_id: int = 1


METHODS = {
    "getProperties": Method(None, structs.ServerProperties),
    "openSession": Method(structs.TSOpenSessionReq, structs.TSOpenSessionResp),
    "requestStatementId": Method(int, int),
    "fetchAllConnectionsInfo": Method(None, structs.TSConnectionInfoResp),
    "insertRecord": Method(structs.TSInsertRecordReq, structs.TSStatus),
    "insertTablet": Method(structs.TSInsertTabletReq, structs.TSStatus),
    "insertTablets": Method(structs.TSInsertTabletsReq, structs.TSStatus),
    "testInsertTablet": Method(structs.TSInsertTabletReq, structs.TSStatus),
    "executeStatementV2": Method(structs.TSExecuteStatementReq, structs.TSExecuteStatementResp),
    "fetchResultsV2": Method(structs.TSFetchResultsReq, structs.TSFetchResultsResp),
    "closeOperation": Method(structs.TSCloseOperationReq, structs.TSStatus),
    "pipeTransfer": Method(structs.TPipeTransferReq, structs.TPipeTransferResp, argument_id=-1),
}


@dataclass(frozen=True)
class Encoding:
    """Thrift's binary or compact encoding. A server speaks only one of them."""

    protocol: Any

    def encode_call(self, method: str, argument: Any = None) -> bytes:
        return self.encode(method, TMessageType.CALL, METHODS[method].argument_id, argument)

    def encode(self, method: str, kind: int, field_id: int, value: Any) -> bytes:
        """A message whose struct has one field, or none if `value` is None."""
        buffer = TMemoryBuffer()
        writer = self.protocol(buffer)
        writer.writeMessageBegin(method, kind, 0)
        writer.writeStructBegin("")
        if value is not None:
            is_number = isinstance(value, int)
            writer.writeFieldBegin("", TType.I64 if is_number else TType.STRUCT, field_id)
            if is_number:
                writer.writeI64(value)
            else:
                value.write(writer)
            writer.writeFieldEnd()
        writer.writeFieldStop()
        payload: bytes = buffer.getvalue()
        return len(payload).to_bytes(PREFIX_SIZE) + payload

    def decode(self, frame: bytes) -> tuple[str, Any]:
        """A message's method, and its argument or result. Garbage raises any kind of exception."""
        check_frame(frame, self.protocol is TCompactProtocolAccelerated)
        reader = self.protocol(TMemoryBuffer(frame, PREFIX_SIZE))
        method, kind, _ = reader.readMessageBegin()
        if kind == TMessageType.EXCEPTION:
            exception = TApplicationException()
            exception.read(reader)
            raise ServerError(f"the server could not handle {method}: {exception}")
        expected = METHODS[method].argument if kind == TMessageType.CALL else METHODS[method].result
        if expected is None:
            return method, None
        reader.readStructBegin()
        _, field_type, _ = reader.readFieldBegin()
        if field_type != (TType.I64 if expected is int else TType.STRUCT):
            raise ValueError(f"the {method} message holds no value")
        if expected is int:
            return method, reader.readI64()
        if expected is structs.TSStatus and len(frame) > _LONG_STATUS:
            return method, _read_long_status(reader, frame)
        value = expected()
        value.read(reader)
        return method, value


def _read_long_status(reader: Any, frame: bytes) -> Any:
    """Reads a TSStatus field by field, so that its many parts can take the quick way below."""
    status = structs.TSStatus()
    fields = {spec[0]: spec for spec in status.thrift_spec if spec}
    reader.readStructBegin()
    while (header := reader.readFieldBegin())[1] != TType.STOP:
        _, field_type, field_id = header
        _, expected_type, name, details, _ = fields.get(field_id, [None] * 5)
        if field_type != expected_type:
            reader.skip(field_type)
        elif name == "subStatus":
            status.subStatus = _read_repeating_parts(reader, frame)
        else:
            setattr(status, name, reader.readFieldByTType(field_type, details))
        reader.readFieldEnd()
    return status


def _read_repeating_parts(reader: Any, frame: bytes) -> list[Any]:
    """Advice on a table has a part for each row, but only a few different ones. Each is decoded once."""
    part_type, count = reader.readListBegin()
    if part_type != TType.STRUCT:
        raise ValueError("its subStatus is not a list of statuses")
    stream = reader.trans.cstringio_buf
    known: list[tuple[re.Pattern[bytes], int, Any]] = []
    parts: list[Any] = []
    while len(parts) < count:
        start = stream.tell()
        for repeats, size, part in known:
            if match := repeats.match(frame, start, start + size * (count - len(parts))):
                parts += [part] * ((match.end() - start) // size)
                stream.seek(match.end())
                break
        else:
            part = structs.TSStatus()
            part.read(reader)
            parts.append(part)
            encoded = frame[start : stream.tell()]
            if len(known) < _MOST_KNOWN_PARTS and len(encoded) <= _LONGEST_KNOWN_PART and not part.message:
                known.append((re.compile(b"(?:%b)++" % re.escape(encoded)), len(encoded), part))
    reader.readListEnd()
    return parts


BINARY = Encoding(TBinaryProtocolAccelerated)
COMPACT = Encoding(TCompactProtocolAccelerated)
