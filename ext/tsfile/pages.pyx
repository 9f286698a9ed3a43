"""Gathers each device's cells from its batches, and encodes them as uncompressed pages."""

from libc.math cimport isnan
from libc.stdint cimport int32_t
from libc.stdlib cimport free, qsort
from libc.string cimport memcpy, memset

from iotpool._core.columns.batch cimport Batch, look_ahead, row_at
from iotpool._core.common.buffer cimport put_int32
from iotpool._core.columns.column cimport Column, address, cell_text, is_present
from iotpool._core.columns.scalar cimport FLOAT, INT64, is_real
from iotpool._core.tsfile.output cimport fill_gap, reserve
from iotpool._core.tsfile.encodings cimport encoded_bound, put_deltas, put_values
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
    """The pages and chunks of one file at a time. It points into the batches, and holds them.

    ``fields`` has for each batch its (number of the field, column) pairs, in ascending order, and ``aligned``
    a flag for each device. A chunk without a value is left out, and so is a device without any unless
    ``keeps_empty_rows``.
    """

    def __init__(self, batches, fields, aligned, partitions, Py_ssize_t page_rows, bint keeps_empty_rows):
        cdef Batch batch
        cdef Column column
        first_columns = np.cumsum([0, *map(len, fields)], dtype=np.int64)
        columns = np.empty((first_columns[len(fields)] + 1) * sizeof(Source), np.uint8)
        scratch = np.empty((4, page_rows + 8), np.int64)
        flags = np.array(aligned, np.uint8)
        self.held = [tuple(batches), fields, first_columns, columns, scratch, flags]
        self.page_rows, self.keeps_empty_rows = page_rows, keeps_empty_rows
        self.origin, self.interval = partitions
        self.first_columns = <const int64_t*>address(first_columns)
        self.aligned = <const uint8_t*>address(flags)
        self.values.words = <uint64_t*>address(scratch[0])
        self.values.sizes = <Py_ssize_t*>address(scratch[1])
        self.present = <uint8_t*>address(scratch[2])
        self.own_times = <uint64_t*>address(scratch[3])
        self.columns = out = <Source*>address(columns)
        for batch, pairs in zip(batches, fields, strict=True):
            for field, column in pairs:
                out[0] = Source(field, 0, 0, 0, 0, &column.cells, &batch.view, 0, 0)
                out += 1

    def __dealloc__(self):
        free(self.raw.data)
        free(self.pages.data)
        free(self.chunks.data)
        free(self.sources.data)

    def times(self, pieces):
        """The time of each row of ``pieces``, where each piece's end, and whether one may repeat."""
        cdef const Piece* piece = <const Piece*>address(pieces)
        cdef Py_ssize_t index, position, total = 0, count = len(pieces)
        cdef bint repeats = False
        cdef Batch batch
        ends = np.empty(count, np.int64)
        end = <int64_t*>address(ends)
        for index in range(count):
            total += piece[index].stop - piece[index].start
            end[index] = total
        times = np.empty(total, np.int64)
        out = <int64_t*>address(times)
        for index in range(count):
            batch = self.held[0][piece[index].batch]
            repeats |= batch.repeats or (index > 0 and piece[index].device == piece[index - 1].device)
            for position in range(piece[index].start, piece[index].stop):
                out[0] = batch.view.times[row_at(&batch.view, position)]
                out += 1
        return times, ends, repeats

    def fill(self, pieces, size_t limit, times, ends, slots=None):
        """Encodes ``pieces`` in place of the last ones, or returns False if they exceed ``limit`` bytes.

        ``pieces`` are in the order of their devices. ``times`` holds the ascending times of one device
        after another, and ``ends`` where each device's end. ``slots`` has for each row of each piece its
        place in ``times``; without it, a device has one piece and no time twice.
        """
        cdef Py_ssize_t count = len(pieces)
        cdef int outcome
        piece_list = <const Piece*>address(pieces)
        ticks, device_ends = <const int64_t*>address(times), <const int64_t*>address(ends)
        self.raw.size = self.pages.size = self.chunks.size = self.sources.size = 0
        self.limit, self.slots = limit, NULL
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
        cdef Py_ssize_t index, column, first_slot = 0, first_time = 0, devices = 0
        cdef Source source
        cdef Piece piece
        cdef int outcome
        for index in range(count):
            piece = pieces[index]
            source = Source(
                TIMES, piece.device, first_slot, first_time, ends[devices] - first_time,
                NULL, NULL, piece.start, piece.stop,
            )
            if self.aligned[piece.device] and (index == 0 or pieces[index - 1].device != piece.device):
                if self.keep_source(source):
                    return NO_MEMORY
            for column in range(self.first_columns[piece.batch], self.first_columns[piece.batch + 1]):
                source.field = self.columns[column].field
                source.cells, source.rows = self.columns[column].cells, self.columns[column].rows
                if self.keep_source(source):
                    return NO_MEMORY
            first_slot += piece.stop - piece.start
            if index + 1 < count and pieces[index + 1].device == piece.device:
                continue
            first_time, devices = ends[devices], devices + 1
            if index + 1 == count or devices % DEVICES_A_TILE == 0:
                outcome = self.add_tile(times)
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

    cdef int add_tile(self, const int64_t* times) noexcept nogil:
        """A field at a time, since devices that report in turns share its cache lines."""
        cdef Source* source = <Source*>self.sources.data
        cdef Source* end = <Source*>(self.sources.data + self.sources.size)
        cdef Py_ssize_t count
        cdef int outcome
        if source != end:
            qsort(source, end - source, sizeof(Source), by_series)
        while source != end:
            count = 1
            while source + count != end and is_same_series(source, source + count):
                count += 1
            outcome = self.add_chunk(source, count, times + source.first_time)
            if outcome:
                return outcome
            source += count
        self.sources.size = 0
        return 0

    cdef int add_chunk(self, const Source* sources, Py_ssize_t count, const int64_t* times) noexcept nogil:
        """One series, from the ``count`` sources that have its cells."""
        cdef Py_ssize_t index, rows, start = 0
        cdef int outcome
        cdef Chunk chunk
        memset(&chunk, 0, sizeof(Chunk))
        chunk.device, chunk.field, chunk.first_page = sources.device, sources.field, self.page_count()
        chunk.type = TIME if chunk.field == TIMES else sources.cells.type
        chunk.aligned = self.aligned[chunk.device]
        self.values.type = INT64 if chunk.type == TIME else chunk.type
        for index in range(0 if chunk.type == TIME else count):
            if sources[index].cells.type != chunk.type:
                return MIXED_TYPES
            if self.slots != NULL:
                merge(self.merged, sources + index, self.slots, sources.first_time)
        while start < sources.time_count:
            rows = self.rows_of_page(times + start, sources.time_count - start)
            if chunk.type == TIME:
                self.values.count = rows
                memcpy(self.values.words, times + start, 8 * rows)
            elif self.slots == NULL:
                take_rows(&self.values, self.present, sources, start, rows)
            else:
                take_merged(&self.values, self.present, self.merged + start, rows)
            if chunk.aligned or self.values.count:
                outcome = self.add_page(&chunk, times + start, rows)
                if outcome:
                    return outcome
            start += rows
        return self.keep_chunk(&chunk)

    cdef Py_ssize_t rows_of_page(self, const int64_t* times, Py_ssize_t count) noexcept nogil:
        """A page ends with its time partition, so that the server can split a file without decoding it."""
        cdef int64_t passed = (times[0] - self.origin) % self.interval
        cdef int64_t end = times[0] - passed + (0 if passed < 0 else self.interval)
        cdef Py_ssize_t middle, inside = 1, rows = min(self.page_rows, count)
        while times[rows - 1] >= end and inside < rows:
            middle = (inside + rows) // 2
            if times[middle] < end:
                inside = middle + 1
            else:
                rows = middle
        return rows

    cdef void arrange_chunks(self) noexcept nogil:
        """Puts them in the file's order, and leaves out the times of devices that have nothing else."""
        cdef Py_ssize_t index, kept = 0, count = self.chunk_count()
        cdef bint is_last
        if count:
            qsort(self.chunks.data, count, sizeof(Chunk), by_device)
        for index in range(count):
            is_last = index + 1 == count or self.chunk(index + 1).device != self.chunk(index).device
            if self.keeps_empty_rows or self.chunk(index).type != TIME or not is_last:
                self.chunk(kept)[0] = self.chunk(index)[0]
                kept += 1
        self.chunks.size = kept * sizeof(Chunk)

    cdef int add_page(self, Chunk* chunk, const int64_t* times, Py_ssize_t rows) noexcept nogil:
        """Encodes `values`, which belong to the rows that `present` marks."""
        cdef Page* page = <Page*>reserve(&self.pages, sizeof(Page))
        cdef Py_ssize_t first = 0, last = rows - 1
        cdef size_t bound = encoded_bound(&self.values) + (rows // 8 if chunk.aligned else 64 + 9 * rows)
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
            if chunk.aligned:
                out = put_bitmap(put_int32(out, rows), self.present, rows)
            else:
                out = self.put_own_times(out, times, rows)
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

    cdef uint8_t* put_own_times(self, uint8_t* out, const int64_t* times, Py_ssize_t rows) noexcept nogil:
        """A page of a series that is not aligned starts with the times of its values, after their size."""
        cdef Py_ssize_t index, count = 0
        for index in range(rows):
            self.own_times[count] = times[index]
            count += self.present[index]
        cdef uint8_t* end = put_deltas(out + 1, self.own_times, count, True)
        return fill_gap(out, 0, end - (out + 1), end)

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
