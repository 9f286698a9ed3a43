"""The RowRecord serializer: one row straight into a request, for series whose types are known."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from iotpool._core.common.buffer cimport buffer_start, new_buffer, put_byte, put_int32, put_int64, put_sized
from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.rpc.request cimport (
    FIELD,
    FIELD_SIZE,
    LIST_SIZE,
    THRIFT_BYTE,
    THRIFT_BYTES,
    THRIFT_I32,
    THRIFT_I64,
    close_request,
    envelope_size,
    open_request,
    put_field,
    put_flag,
    put_list,
)
from iotpool._core.columns.scalar cimport (
    BOOLEAN,
    DOUBLE,
    FLOAT,
    INT64,
    UNTYPED,
    Scalar,
    cast_scalar,
    fits_double,
    type_width,
)
from iotpool._core.columns.values cimport read_scalar


cdef struct Cell:
    Scalar value
    const char* name
    Py_ssize_t name_size
    uint8_t category


cdef uint8_t* put_scalar(uint8_t* out, const Scalar* value) noexcept:
    cdef uint64_t wide = value.integer
    cdef uint32_t narrow = <uint32_t>value.integer
    cdef float single
    if value.type == BOOLEAN:
        return put_byte(out, narrow)
    if not type_width(value.type):
        return put_sized(out, value.data, value.size)
    if value.type == DOUBLE:
        memcpy(&wide, &value.real, 8)
    elif value.type == FLOAT:
        single = <float>value.real
        memcpy(&narrow, &single, 4)
    return put_int64(out, wide) if type_width(value.type) == 8 else put_int32(out, narrow)


cdef class RecordEncoder:
    """Encodes rows that have these names, as insertRecord or, for a table, as a one-row insertTablet.

    ``types`` has each series' type, or -1 if it is new. ``categories`` is None in the tree model.
    """

    cdef tuple names
    cdef list types
    cdef bytes categories

    def __init__(self, names, types, categories=None):
        self.names, self.types, self.categories = tuple(names), list(types), categories
        if len(self.types) != len(self.names) or categories is not None and len(categories) != len(names):
            raise ValueError("need a type and a category for each name")

    def encode(
        self, str target not None, TimeConverter converter not None, time, tuple values not None, bint aligned
    ):
        """The frame, or None if the row needs a closer look: a new series, a doubtful value or no value."""
        cdef Py_ssize_t index, count = 0, fields = 0
        cdef int64_t ticks = converter.tick(time)
        cdef Cell* cell
        cdef bytes name
        cdef list owners = []
        if len(values) != len(self.names):
            return None
        cdef Cell* cells = <Cell*>PyMem_Malloc(len(values) * sizeof(Cell))
        if cells == NULL:
            raise MemoryError
        try:
            for index in range(len(values)):
                cell = &cells[count]
                owner = read_scalar(values[index], &cell.value, converter)
                if owner is not None:
                    owners.append(owner)
                if cell.value.type == UNTYPED:
                    continue
                if not cast_scalar(&cell.value, self.types[index]):
                    return None
                if cell.value.type == INT64 and not fits_double(cell.value.integer):
                    return None
                name = self.names[index]
                cell.name, cell.name_size = name, len(name)
                cell.category = FIELD if self.categories is None else <uint8_t>self.categories[index]
                count += 1
                fields += cell.category == FIELD
            if fields:
                return frame(target, ticks, cells, count, self.categories is not None, aligned)
        finally:
            PyMem_Free(cells)


cdef bytes frame(str target, int64_t ticks, const Cell* cells, Py_ssize_t count, bint table, bint aligned):
    cdef Py_ssize_t index, target_size = 0, values_size = 0 if table else count, size
    cdef const char* target_text = PyUnicode_AsUTF8AndSize(target, &target_size)
    cdef const char* method = <const char*>"insertTablet" if table else <const char*>"insertRecord"
    size = envelope_size(method) + FIELD_SIZE + 4 + target_size + LIST_SIZE + FIELD_SIZE + 4 + FIELD_SIZE + 8
    for index in range(count):
        size += 4 + cells[index].name_size
        values_size += type_width(cells[index].value.type) or 4 + cells[index].value.size
    size += values_size + FIELD_SIZE + 1
    if table:
        size += 4 + LIST_SIZE + 4 * count + FIELD_SIZE + 4 + FIELD_SIZE + 1 + LIST_SIZE + count
    request = new_buffer(size)
    out = open_request(buffer_start(request), method, size)
    out = put_sized(put_field(out, THRIFT_BYTES, 2), target_text, target_size)
    out = put_list(out, 3, THRIFT_BYTES, count)
    for index in range(count):
        out = put_sized(out, cells[index].name, cells[index].name_size)
    out = put_int32(put_field(out, THRIFT_BYTES, 4), values_size)
    for index in range(count):
        out = put_scalar(out if table else put_byte(out, cells[index].value.type), &cells[index].value)
    if not table:
        close_request(put_flag(put_int64(put_field(out, THRIFT_I64, 5), ticks), 6, aligned))
        return request
    out = put_list(put_int64(put_int32(put_field(out, THRIFT_BYTES, 5), 8), ticks), 6, THRIFT_I32, count)
    for index in range(count):
        out = put_int32(out, cells[index].value.type)
    out = put_flag(put_flag(put_int32(put_field(out, THRIFT_I32, 7), 1), 8, aligned), 9, True)
    out = put_list(out, 10, THRIFT_BYTE, count)
    for index in range(count):
        out = put_byte(out, cells[index].category)
    close_request(out)
    return request
