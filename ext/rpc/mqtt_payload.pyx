"""Encodes a row's values as JSON for IoTDB's MQTT service, which parses each item from its text."""

from cpython.conversion cimport PyOS_double_to_string
from cpython.mem cimport PyMem_Free
from libc.math cimport fabs, isinf, llrint
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport strlen

from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.common.memory cimport append
from iotpool._core.columns.scalar cimport BLOB, BOOLEAN, STRING, UNTYPED, Scalar, is_integer, is_real
from iotpool._core.columns.values cimport read_scalar, snapshot

from json import dumps

from iotpool.errors import DataError


cdef extern from "Python.h":
    const int Py_DTSF_ADD_DOT_0


cdef int append_decimal(bytearray out, int64_t count, int places) except -1:
    """`count` divided by 10 to the power of `places`."""
    cdef char[24] text
    cdef int start = sizeof(text)
    cdef uint64_t rest = -<uint64_t>count if count < 0 else <uint64_t>count
    while places > 1 and rest % 10 == 0:
        rest //= 10
        places -= 1
    while rest or places >= 0:
        start -= 1
        text[start] = <char>(c"0" + rest % 10)
        rest //= 10
        places -= 1
        if places == 0:
            start -= 1
            text[start] = c"."
    if count < 0:
        start -= 1
        text[start] = c"-"
    return append(out, text + start, sizeof(text) - start)


cdef int append_real(bytearray out, double value) except -1:
    if isinf(value):
        raise DataError("IoTDB's MQTT service drops an infinite value")
    # Most readings have few decimals. Dividing two exact doubles rounds just as parsing their quotient does.
    if 0 < fabs(value) < 1e9 and llrint(value * 1e6) / 1e6 == value:
        return append_decimal(out, llrint(value * 1e6), 6)
    cdef char* text = PyOS_double_to_string(value, b"r", 0, Py_DTSF_ADD_DOT_0, NULL)
    try:
        return append(out, text, strlen(text))
    finally:
        PyMem_Free(text)


cdef int append_value(bytearray out, Scalar* cell, object owner) except -1:
    cdef bytes text
    if is_real(cell.type):
        return append_real(out, cell.real)
    if is_integer(cell.type):
        if not -(1LL << 53) <= cell.integer <= (1LL << 53):
            raise DataError("IoTDB's MQTT service may round an integer beyond 2**53; send it as text")
        return append_decimal(out, cell.integer, 0)
    if cell.type == BOOLEAN:
        text = b"true" if cell.integer else b"false"
    elif cell.type == STRING:
        # The server strips one pair of quotes. Without them "12", "true" and "null" would not stay text.
        text = dumps("'" + str.__str__(owner) + "'", ensure_ascii=False).encode()
    elif cell.type == BLOB:
        text = f"\"X'{owner.hex()}'\"".encode()
    else:
        raise DataError("IoTDB's MQTT service cannot create a DATE or TIMESTAMP; send a number or text")
    return append(out, <const char*>text, len(text))


def encode_row(fields, TimeConverter converter not None):
    """The names of the fields that are not null, and their values as a JSON array."""
    cdef bytearray out = bytearray()
    cdef list names = []
    cdef Scalar cell
    for name, value in snapshot(fields, "fields").items():
        try:
            owner = read_scalar(value, &cell, converter)
            if cell.type != UNTYPED:
                append(out, <const char*>b"," if names else <const char*>b"[", 1)
                append_value(out, &cell, owner)
                names.append(name)
        except DataError as error:
            error.column = str(name)
            raise
    append(out, <const char*>b"]", 1)
    return tuple(names), out
