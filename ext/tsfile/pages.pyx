"""Gathers each device's cells from its batches, and encodes them as uncompressed pages."""

from libc.math cimport isnan
from libc.stdint cimport int32_t, uint64_t
from libc.stdlib cimport free, qsort
from libc.string cimport memcpy, memset

from iotpool._core.columns.batch cimport Batch, look_ahead, row_at
from iotpool._core.common.buffer cimport put_int32
from iotpool._core.columns.column cimport Column, address, cell_text, is_present
from iotpool._core.columns.scalar cimport FLOAT, INT64, is_real
from iotpool._core.tsfile.output cimport reserve
from iotpool._core.tsfile.encodings cimport encoded_bound, put_values
from iotpool._core.tsfile.statistics cimport TIME, as_real, describe, extend

import numpy as np

from iotpool.errors import DataError

cdef enum:
    NO_MEMORY = 1
    TOO_LARGE = 2
    MIXED_TYPES = 3
    CHANGED = 4
    ABSENT = -1  # as the size of a merged cell
    TIMES = -1  # as the number of a field
    DEVICES_A_TILE = 64


cdef inline uint64_t fixed_word(const Cells* cells, Py_ssize_t row, Py_ssize_t width) noexcept nogil:
    cdef const uint8_t* cell = cells.values + row * cells.stride
    cdef uint64_t word = 0
    cdef int32_t narrow = 0
    if width == 8:
        memcpy(&word, cell, 8)
        return word
    if width == 1:
        return cell[0] != 0
    memcpy(&narrow, cell, 4)
    return <uint32_t>narrow if cells.type == FLOAT else <uint64_t><int64_t>narrow


cdef inline Py_ssize_t take_fixed(
    uint64_t* words, uint8_t* present, Cells cells, Rows rows, Py_ssize_t start, Py_ssize_t count,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t index, row, taken = 0
    cdef bint is_filled
    if cells.validity == NULL:
        memset(present, 1, count)
        for index in range(count):
            look_ahead(&cells, &rows, start + index, start + count)
            words[index] = fixed_word(&cells, row_at(&rows, start + index), width)
        return count
    for index in range(count):
        row = row_at(&rows, start + index)
        look_ahead(&cells, &rows, start + index, start + count)
        words[taken] = fixed_word(&cells, row, width)
        present[index] = is_filled = is_present(&cells, row)
        taken += is_filled
    return taken


cdef void take_rows(
    Values* values, uint8_t* present, const Source* source, Py_ssize_t skipped, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t index, row, taken = 0, start = source.start + skipped
    cdef Cells cells = source.cells[0]
    cdef Rows rows = source.rows[0]
    if cells.width == 8:
        taken = take_fixed(values.words, present, cells, rows, start, count, 8)
    elif cells.width:
        taken = take_fixed(values.words, present, cells, rows, start, count, cells.width)
    else:
        for index in range(count):
            row = row_at(&rows, start + index)
            present[index] = is_present(&cells, row)
            if present[index]:
                values.words[taken] = <uint64_t>cell_text(&cells, row, &values.sizes[taken])
                taken += 1
    values.count = taken


cdef void merge(Cell* merged, const Source* source, const uint32_t* slots, Py_ssize_t first) noexcept nogil:
    """Puts each value into the slot of its time, over any that came earlier."""
    cdef Py_ssize_t index, row
    cdef Cell* cell
    for index in range(source.stop - source.start):
        row = row_at(source.rows, source.start + index)
        if is_present(source.cells, row):
            cell = &merged[slots[source.first_slot + index] - first]
            if source.cells.width:
                cell[0] = Cell(fixed_word(source.cells, row, source.cells.width), 0)
            else:
                cell.word = <uint64_t>cell_text(source.cells, row, &cell.size)


cdef void take_merged(Values* values, uint8_t* present, Cell* merged, Py_ssize_t count) noexcept nogil:
    """Leaves the slots empty for the next field."""
    cdef Py_ssize_t index, taken = 0
    for index in range(count):
        values.words[taken], values.sizes[taken] = merged[index].word, merged[index].size
        present[index] = merged[index].size != ABSENT
        taken += present[index]
        merged[index].size = ABSENT
    values.count = taken


cdef bint has_nan(const Values* values) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(values.count if is_real(values.type) else 0):
        if isnan(as_real(values.type, values.words[index])):
            return True
    return False


cdef uint8_t* put_bitmap(uint8_t* out, uint8_t* present, Py_ssize_t rows) noexcept nogil:
    """One multiplication packs eight flags, the first into the highest bit."""
    cdef Py_ssize_t index
    cdef uint64_t flags = 0
    memset(present + rows, 0, 7)
    for index in range((rows + 7) // 8):
        memcpy(&flags, present + 8 * index, 8)
        out[index] = flags * 0x8040201008040201ULL >> 56
    return out + (rows + 7) // 8


cdef inline int sign(Py_ssize_t number) noexcept nogil:
    return (number > 0) - (number < 0)


cdef inline bint is_same_series(const Source* a, const Source* b) noexcept nogil:
    return a.field == b.field and a.device == b.device


cdef int by_series(const void* one, const void* other) noexcept nogil:
    cdef const Source* a = <const Source*>one
    cdef const Source* b = <const Source*>other
    return sign((a.field - b.field) or (a.device - b.device) or (a.first_slot - b.first_slot))


cdef int by_device(const void* one, const void* other) noexcept nogil:
    cdef const Chunk* a = <const Chunk*>one
    cdef const Chunk* b = <const Chunk*>other
    return sign((a.device - b.device) or (a.field - b.field))


cdef class Pages:
    """The pages and chunks of one file. It points into the batches, and holds them.

    ``fields`` has for each batch its (number of the field, column) pairs, in ascending order. A chunk
    without a value is left out, and so is a device without any unless ``keeps_empty_rows``.
    """

    def __init__(self, batches, fields, Py_ssize_t page_rows, size_t limit, bint keeps_empty_rows):
        cdef Batch batch
        cdef Column column
        first_columns = np.cumsum([0, *map(len, fields)], dtype=np.int64)
        columns = np.empty((first_columns[len(fields)] + 1) * sizeof(Source), np.uint8)
        scratch = np.empty((3, page_rows + 8), np.int64)
        self.held = [tuple(batches), fields, first_columns, columns, scratch]
        self.page_rows, self.limit, self.keeps_empty_rows = page_rows, limit, keeps_empty_rows
        self.first_columns = <const int64_t*>address(first_columns)
        self.values.words = <uint64_t*>address(scratch[0])
        self.values.sizes = <Py_ssize_t*>address(scratch[1])
        self.present = <uint8_t*>address(scratch[2])
        self.columns = out = <Source*>address(columns)
        for batch, pairs in zip(batches, fields, strict=True):
            for field, column in pairs:
                out[0] = Source(field, 0, 0, &column.cells, &batch.view, 0, 0)
                out += 1

    def __dealloc__(self):
        free(self.raw.data)
        free(self.pages.data)
        free(self.chunks.data)
        free(self.sources.data)

    def fill(self, pieces, times, ends, slots=None):
        """Encodes ``pieces``, or returns False if their raw bytes exceed the limit.

        ``pieces`` lists (device, batch, start, stop), by device from 0 on. ``times`` holds the ascending
        times of one device after another, and ``ends`` where each device's end. ``slots`` has for each row
        of each piece its place in ``times``; without it, a device has one piece and no time twice.
        """
        cdef Py_ssize_t count = len(pieces)
        cdef int outcome
        piece_list = <const Piece*>address(pieces)
        ticks, device_ends = <const int64_t*>address(times), <const int64_t*>address(ends)
        if slots is not None:
            merged = np.full((np.diff(ends, prepend=0).max(), 2), ABSENT, np.int64)
            self.slots, self.merged = <const uint32_t*>address(slots), <Cell*>address(merged)
        with nogil:
            outcome = self.add_devices(piece_list, count, ticks, device_ends)
        if outcome == NO_MEMORY:
            raise MemoryError
        if outcome == MIXED_TYPES:
            raise ValueError("one series has values of two types")
        if outcome == CHANGED:
            raise DataError("a value changed while it was read")
        return outcome == 0

    cdef int add_devices(
        self, const Piece* pieces, Py_ssize_t count, const int64_t* times, const int64_t* ends
    ) noexcept nogil:
        cdef Py_ssize_t index, column, first_slot = 0
        cdef Source source
        cdef Piece piece
        cdef bint ends_device
        cdef int outcome
        for index in range(count):
            piece = pieces[index]
            for column in range(self.first_columns[piece.batch], self.first_columns[piece.batch + 1]):
                source = self.columns[column]
                source.device, source.first_slot = piece.device, first_slot
                source.start, source.stop = piece.start, piece.stop
                if self.keep_source(source):
                    return NO_MEMORY
            first_slot += piece.stop - piece.start
            ends_device = index + 1 == count or pieces[index + 1].device != piece.device
            if ends_device and self.keep_source(Source(TIMES, piece.device, 0, NULL, NULL, 0, 0)):
                return NO_MEMORY
            if ends_device and (index + 1 == count or (piece.device + 1) % DEVICES_A_TILE == 0):
                outcome = self.add_tile(times, ends)
                if outcome:
                    return outcome
        self.arrange_chunks()
        return 0

    cdef int keep_source(self, Source source) noexcept nogil:
        cdef Source* kept = <Source*>reserve(&self.sources, sizeof(Source))
        if kept == NULL:
            return NO_MEMORY
        kept[0] = source
        self.sources.size += sizeof(Source)
        return 0

    cdef int add_tile(self, const int64_t* times, const int64_t* ends) noexcept nogil:
        """A field at a time, since devices that report in turns share its cache lines."""
        cdef Source* source = <Source*>self.sources.data
        cdef Source* end = <Source*>(self.sources.data + self.sources.size)
        cdef Py_ssize_t count, first
        cdef int outcome
        qsort(source, end - source, sizeof(Source), by_series)
        while source != end:
            count = 1
            while source + count != end and is_same_series(source, source + count):
                count += 1
            first = ends[source.device - 1] if source.device else 0
            outcome = self.add_chunk(source, count, times + first, first, ends[source.device] - first)
            if outcome:
                return outcome
            source += count
        self.sources.size = 0
        return 0

    cdef int add_chunk(
        self, const Source* sources, Py_ssize_t source_count, const int64_t* times, Py_ssize_t first,
        Py_ssize_t rows,
    ) noexcept nogil:
        cdef Py_ssize_t index, count, start = 0
        cdef int outcome
        cdef Chunk chunk
        memset(&chunk, 0, sizeof(Chunk))
        chunk.device, chunk.field, chunk.first_page = sources.device, sources.field, self.page_count()
        chunk.type = TIME if chunk.field == TIMES else sources.cells.type
        self.values.type = INT64 if chunk.type == TIME else chunk.type
        for index in range(0 if chunk.type == TIME else source_count):
            if sources[index].cells.type != chunk.type:
                return MIXED_TYPES
            if self.slots != NULL:
                merge(self.merged, sources + index, self.slots, first)
        while start < rows:
            count = min(self.page_rows, rows - start)
            if chunk.type == TIME:
                self.values.count = count
                memcpy(self.values.words, times + start, 8 * count)
            elif self.slots == NULL:
                take_rows(&self.values, self.present, sources, start, count)
            else:
                take_merged(&self.values, self.present, self.merged + start, count)
            outcome = self.add_page(&chunk, times + start, count)
            if outcome:
                return outcome
            start += count
        return self.keep_chunk(&chunk)

    cdef void arrange_chunks(self) noexcept nogil:
        """Puts them in the file's order, and leaves out the times of devices that have nothing else."""
        cdef Py_ssize_t index, kept = 0, count = self.chunk_count()
        cdef bint is_last
        qsort(self.chunks.data, count, sizeof(Chunk), by_device)
        for index in range(count):
            is_last = index + 1 == count or self.chunk(index + 1).type == TIME
            if self.keeps_empty_rows or self.chunk(index).type != TIME or not is_last:
                self.chunk(kept)[0] = self.chunk(index)[0]
                kept += 1
        self.chunks.size = kept * sizeof(Chunk)

    cdef int add_page(self, Chunk* chunk, const int64_t* times, Py_ssize_t rows) noexcept nogil:
        """Encodes `values`, which belong to the rows that `present` marks."""
        cdef Page* page = <Page*>reserve(&self.pages, sizeof(Page))
        cdef Py_ssize_t first = 0, last = rows - 1
        cdef size_t bound = rows // 8 + encoded_bound(&self.values)
        if page == NULL:
            return NO_MEMORY
        memset(page, 0, sizeof(Page))
        self.pages.size += sizeof(Page)
        if self.values.count == 0:
            return 0
        if self.raw.size + self.pages.size + bound > self.limit:
            return TOO_LARGE
        cdef uint8_t* out = <uint8_t*>reserve(&self.raw, bound)
        if out == NULL:
            return NO_MEMORY
        if chunk.type == TIME:
            page.statistics.count = rows
        else:
            describe(&page.statistics, &self.values)
            # A NaN that the caller stored after the nulls were found would read as the end of the page.
            if isnan(page.statistics.total) and has_nan(&self.values):
                return CHANGED
            out = put_bitmap(put_int32(out, rows), self.present, rows)
            while not self.present[first]:
                first += 1
            while not self.present[last]:
                last -= 1
        page.statistics.first_time, page.statistics.last_time = times[first], times[last]
        extend(&chunk.statistics, &page.statistics, chunk.type)
        page.start = self.raw.size
        self.raw.size = put_values(out, &self.values) - self.raw.data
        page.size = self.raw.size - page.start
        return 0

    cdef int keep_chunk(self, const Chunk* chunk) noexcept nogil:
        if chunk.statistics.count == 0:
            self.pages.size = chunk.first_page * sizeof(Page)
            return 0
        cdef Chunk* kept = <Chunk*>reserve(&self.chunks, sizeof(Chunk))
        if kept == NULL:
            return NO_MEMORY
        kept[0] = chunk[0]
        kept.page_count = self.page_count() - chunk.first_page
        self.chunks.size += sizeof(Chunk)
        return 0
