"""Decodes the TsBlocks of a query reply into one Vector for each column."""

cimport cython
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from iotpool._core.common.buffer cimport copy_big_endian32, copy_big_endian64
from iotpool._core.rpc.cursor cimport Cursor, load_int32, open_cursor, take, take_byte, take_count
from iotpool._core.columns.scalar cimport BLOB, BOOLEAN, DATE, INT32, INT64, STRING, TEXT, TIMESTAMP
from iotpool._core.rpc.vector cimport Vector

cdef enum:
    BIT_ARRAY = 0
    ARRAY_32 = 1
    ARRAY_64 = 2
    BINARY_ARRAY = 3
    RUN_LENGTH = 4
    DICTIONARY = 5

cdef enum:
    # A run stands for any number of rows in a few bytes, so a block can expand without bound.
    # Servers send 1,000 rows and 128 KiB a block unless they are configured otherwise.
    MAX_ROWS = 1 << 20
    MAX_BLOCK_BYTES = 1 << 28
    MAX_PAGE_BYTES = 0x7FFFFFFF  # offsets are 32 bits wide
    # A page may take this much, plus an allowance a byte sent: 1,000 nulls come as 5 bytes and take 9,000.
    FREE_PAGE_BYTES = 1 << 26
    MAX_EXPANSION = 2048
    MAX_NESTING = 4


cdef int physical(int kind) noexcept:
    if kind in (STRING, BLOB):
        return TEXT
    return INT64 if kind == TIMESTAMP else INT32 if kind == DATE else kind


cdef inline bint bit_at(const uint8_t* bits, Py_ssize_t index) noexcept:
    return bits[index >> 3] >> (7 - (index & 7)) & 1


cdef Py_ssize_t take_row_count(Cursor* cursor) except -1:
    cdef Py_ssize_t rows = take_count(cursor)
    if rows > MAX_ROWS:
        raise ValueError(f"it claims {rows} rows, and the limit is {<int>MAX_ROWS}")
    return rows


cdef void spread(uint8_t* out, const uint8_t* data, const uint8_t* present, Py_ssize_t rows,
                 Py_ssize_t stored, Py_ssize_t width) noexcept:
    """Swaps `stored` values into the slots of the rows that are present, and zeroes the others."""
    cdef Py_ssize_t row
    if width == 8:
        copy_big_endian64(out, data, stored)
    else:
        copy_big_endian32(out, data, stored)
    row = rows
    while row > stored:
        row -= 1
        stored -= present[row]
        if not present[row]:
            memset(out + row * width, 0, width)
        elif width == 8:
            memcpy(out + row * 8, out + stored * 8, 8)
        else:
            memcpy(out + row * 4, out + stored * 4, 4)


@cython.final
cdef class Decoder:
    """Reads blocks into vectors, within a bound on the memory that they may expand to."""

    cdef Cursor cursor
    cdef Py_ssize_t block_room, page_room
    cdef int sent_kind  # the type that the block gives for the column being read

    cdef int spend(self, Py_ssize_t size) except -1:
        self.block_room -= size
        self.page_room -= size
        if self.block_room < 0 or self.page_room < 0:
            raise ValueError("it would expand past the limit for a reply of its size")
        return 0

    cdef int make_room(self, Vector out, Py_ssize_t rows, Py_ssize_t text_size) except -1:
        self.spend(rows * (out.width + 1) + text_size)
        out.reserve(rows)
        return out.reserve_text(text_size)

    cdef int read_block(self, bytes block, list vectors) except -1:
        cdef Cursor* cursor = &self.cursor
        cdef Py_ssize_t index, count, rows
        cursor[0] = open_cursor(block)
        self.block_room = MAX_BLOCK_BYTES
        count = take_count(cursor)
        cdef const uint8_t* kinds = take(cursor, count)
        rows = take_row_count(cursor)
        if rows == 0:
            return 0
        if count < len(vectors) - 1:
            raise ValueError(f"it has {count} columns where {len(vectors) - 1} were announced")
        cdef const uint8_t* encodings = take(cursor, count + 1)
        for index in range(len(vectors)):
            self.sent_kind = physical(kinds[index - 1]) if index else INT64
            self.read_column(vectors[index], encodings[index], rows, 0)
        return 0

    cdef int read_column(self, Vector out, int encoding, Py_ssize_t rows, int depth) except -1:
        """Appends a column to `out`, or passes over it if `out` is None."""
        if encoding <= BINARY_ARRAY:
            return self.read_array(out, encoding, rows)
        if encoding > DICTIONARY or depth == MAX_NESTING:
            raise ValueError(f"it uses the unknown encoding {encoding}, or nests too deeply")
        cdef Vector entries = None if out is None else Vector(out.kind)
        cdef const uint8_t* indexes = NULL
        cdef int inner = take_byte(&self.cursor)
        cdef Py_ssize_t count = 1 if encoding == RUN_LENGTH else take_row_count(&self.cursor)
        self.read_column(entries, inner, count, depth + 1)
        if encoding == DICTIONARY:
            count = take_count(&self.cursor)
            if count < rows:
                raise ValueError(f"its dictionary has {count} indexes for {rows} rows")
            indexes = take(&self.cursor, 4 * count)
        return 0 if out is None else self.gather(out, entries, indexes, rows)

    cdef int read_array(self, Vector out, int encoding, Py_ssize_t rows) except -1:
        cdef Cursor* cursor = &self.cursor
        cdef const uint8_t* nulls = take(cursor, (rows + 7) // 8) if take_byte(cursor) else NULL
        cdef Py_ssize_t row, stored = rows, text_size = 0
        if nulls:
            for row in range(rows):
                stored -= bit_at(nulls, row)

        cdef Cursor data = cursor[0]
        if encoding == BINARY_ARRAY:
            for _ in range(stored):
                take(cursor, take_count(cursor))
            text_size = data.remaining - cursor.remaining - 4 * stored
        else:
            take(cursor, (rows + 7) // 8 if encoding == BIT_ARRAY else 4 * encoding * stored)
        if out is None:
            return 0

        # A column of nothing but nulls is sent under any type.
        cdef int kind = physical(out.kind)
        cdef int fitting = BINARY_ARRAY if kind == TEXT else out.width // 4
        if stored and (self.sent_kind != kind or encoding != fitting):
            raise ValueError(f"a column announced as type {out.kind} came as type {self.sent_kind}")
        self.make_room(out, rows, text_size)
        cdef uint8_t* present = out.present + out.rows
        cdef uint8_t* values = out.values + out.rows * out.width
        if nulls:
            for row in range(rows):
                present[row] = not bit_at(nulls, row)
        else:
            memset(present, 1, rows)

        cdef Py_ssize_t size
        if kind == TEXT:
            for row in range(rows):
                if present[row]:
                    size = take_count(&data)
                    memcpy(out.text + out.text_size, take(&data, size), size)
                    out.text_size += size
                (<int32_t*>values)[row + 1] = out.text_size
        elif kind == BOOLEAN:
            for row in range(rows):
                values[row] = present[row] and bit_at(data.position, row)
        else:
            spread(values, data.position, present, rows, stored, out.width)
        out.rows += rows
        out.null_count += rows - stored
        return 0

    cdef int gather(self, Vector out, Vector entries, const uint8_t* indexes, Py_ssize_t rows) except -1:
        """Appends the entries that `indexes` name; without indexes, the first one `rows` times."""
        cdef bint is_text = physical(out.kind) == TEXT
        cdef const int32_t* offsets = entries.offsets()
        cdef Py_ssize_t row, index, size, text_size = 0, width = out.width
        for row in range(rows):
            index = load_int32(indexes + 4 * row) if indexes else 0
            if index >= entries.rows:
                raise ValueError(f"it names entry {index} of a dictionary of {entries.rows}")
            if is_text:
                text_size += offsets[index + 1] - offsets[index]
        self.make_room(out, rows, text_size)
        for row in range(rows):
            index = load_int32(indexes + 4 * row) if indexes else 0
            out.present[out.rows] = entries.present[index]
            out.null_count += not entries.present[index]
            if is_text:
                size = offsets[index + 1] - offsets[index]
                memcpy(out.text + out.text_size, entries.text + offsets[index], size)
                out.text_size += size
                out.offsets()[out.rows + 1] = out.text_size
            else:
                memcpy(out.values + out.rows * width, entries.values + index * width, width)
            out.rows += 1
        return 0


def decode(list blocks not None, kinds):
    """Joins `blocks` into a Vector for each of `kinds`.

    `kinds` has the type code of the blocks' time column, then those of their value columns. A column
    whose code is None is passed over, and gives None. A malformed block raises ValueError.
    """
    cdef Decoder decoder = Decoder()
    cdef list vectors = [None if kind is None else Vector(kind) for kind in kinds]
    decoder.page_room = min(FREE_PAGE_BYTES + MAX_EXPANSION * sum(map(len, blocks)), MAX_PAGE_BYTES)
    for block in blocks:
        decoder.read_block(block, vectors)
    return vectors
