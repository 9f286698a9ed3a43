"""Walks a whole Thrift message, allocating nothing, before `thrift` decodes it.

That package makes a list as long as its header claims, at every level of nesting, and its older versions
recurse until the stack is gone. Once a message has passed here, all that it claims is there.
"""

from libc.stdint cimport INT32_MAX, UINT16_MAX, UINT32_MAX, UINT64_MAX, uint64_t

from iotpool._core.rpc.cursor cimport Cursor, open_cursor, take, take_byte, take_count

cdef enum:
    PREFIX_SIZE = 4
    MAX_DEPTH = 32

cdef enum Shape:
    # One that is not negative is a fixed number of bytes.
    INVALID = -1
    VAR16 = -2
    VAR32 = -3
    VAR64 = -4
    SIZED = -5
    LIST = -6
    MAP = -7
    STRUCT = -8

# By type code.
cdef int[16] BINARY_SHAPES = [
    INVALID, INVALID, 1, 1, 8, INVALID, 2, INVALID, 4, INVALID, 8, SIZED, STRUCT, MAP, LIST, LIST
]
cdef int[16] COMPACT_SHAPES = [
    INVALID, 1, 1, 1, VAR16, VAR32, VAR64, 8, SIZED, LIST, LIST, MAP, STRUCT, INVALID, INVALID, INVALID
]


cdef inline int shape_of(int code, bint compact) noexcept:
    return INVALID if code > 15 else COMPACT_SHAPES[code] if compact else BINARY_SHAPES[code]


cdef uint64_t take_varint(Cursor* cursor, uint64_t most) except? 0:
    """`thrift` would drop the high bits of one that is too large, and so make a valid number of it."""
    cdef uint64_t number = 0, byte
    cdef int shift
    for shift in range(0, 70, 7):
        byte = take_byte(cursor)
        number |= (byte & 0x7F) << shift
        if number > most:
            break
        if byte < 0x80:
            return number
    raise ValueError("a number in it is too large")


cdef Py_ssize_t take_size(Cursor* cursor, bint compact) except -1:
    return <Py_ssize_t>take_varint(cursor, INT32_MAX) if compact else take_count(cursor)


cdef int skip(Cursor* cursor, int shape, bint compact, int depth) except -1:
    """Every value takes a byte or more, so the frame's end stops a loop over a false count."""
    if shape > 0:
        take(cursor, shape)
    elif shape in (VAR16, VAR32, VAR64):
        take_varint(cursor, UINT16_MAX if shape == VAR16 else UINT32_MAX if shape == VAR32 else UINT64_MAX)
    elif shape == SIZED:
        take(cursor, take_size(cursor, compact))
    elif shape == INVALID:
        raise ValueError("it holds a value of an unknown type")
    elif depth == MAX_DEPTH:
        raise ValueError("it nests too deeply")
    elif shape == STRUCT:
        skip_fields(cursor, compact, depth + 1)
    elif shape == LIST:
        skip_items(cursor, compact, depth + 1)
    else:
        skip_pairs(cursor, compact, depth + 1)
    return 0


cdef int skip_fields(Cursor* cursor, bint compact, int depth) except -1:
    cdef int header
    while (header := take_byte(cursor)):
        if not compact:
            take(cursor, 2)
            skip(cursor, shape_of(header, compact), compact, depth)
            continue
        if header < 16:  # The field's number is not among its high bits.
            take_varint(cursor, UINT16_MAX)
        if header & 15 not in (1, 2):  # A boolean field has its value in the header.
            skip(cursor, shape_of(header & 15, compact), compact, depth)
    return 0


cdef int skip_items(Cursor* cursor, bint compact, int depth) except -1:
    cdef int header = take_byte(cursor), shape = shape_of(header & 15 if compact else header, compact)
    cdef Py_ssize_t count = header >> 4 if compact and header < 0xF0 else take_size(cursor, compact)
    for _ in range(count):
        skip(cursor, shape, compact, depth)
    return 0


cdef int skip_pairs(Cursor* cursor, bint compact, int depth) except -1:
    cdef int key, value
    cdef Py_ssize_t count
    if compact:
        count = take_size(cursor, compact)
        key = take_byte(cursor) if count else 0
        key, value = key >> 4, key & 15
    else:
        key = take_byte(cursor)
        value = take_byte(cursor)
        count = take_size(cursor, compact)
    for _ in range(count):
        skip(cursor, shape_of(key, compact), compact, depth)
        skip(cursor, shape_of(value, compact), compact, depth)
    return 0


def check_frame(bytes frame not None, bint compact):
    """Raises ValueError unless the frame holds a whole message in the binary or the compact encoding."""
    cdef Cursor cursor = open_cursor(frame)
    take(&cursor, PREFIX_SIZE)
    if take_byte(&cursor) != (0x82 if compact else 0x80):
        raise ValueError("it is no Thrift message in this encoding")
    take(&cursor, 1 if compact else 3)  # the version, and the kind of message
    if compact:
        take_varint(&cursor, UINT32_MAX)  # The sequence id precedes the name here, and else follows it.
    skip(&cursor, SIZED, compact, 0)
    take(&cursor, 0 if compact else 4)
    skip(&cursor, STRUCT, compact, 0)
