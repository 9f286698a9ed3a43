"""Compresses pages, and lays them out as a TsFile of version 4: the data, and the metadata of each device."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t

from iotpool._core.common.buffer cimport buffer_start, put_byte, put_int64, put_raw
from iotpool._core.columns.column cimport Cells, Column, address, cell_text
from iotpool._core.tsfile.output cimport MAX_UVAR, fill_gap, put_str, put_uvar, uvar_size
from iotpool._core.tsfile.encodings cimport TS_2DIFF, encoding_of
from iotpool._core.tsfile.pages cimport Chunk, Page, Pages
from iotpool._core.tsfile.statistics cimport TIME, put_statistics, statistics_bound

from time import monotonic, thread_time

import numpy as np

cdef enum:
    LZ4 = 7
    TIME_FLAG = 0x80
    VALUE_FLAG = 0x40
    ONE_PAGE = 5
    SEVERAL_PAGES = 1
    END_OF_DATA = 2
    LEAF_OF_SERIES = 3
    SERIES_AN_ENTRY = 256
    CHUNK_BOUND = 96  # a chunk's headers, metadata and index entry, without names and statistics
    SMALL_PAGE = 256  # A page up to this size has next to nothing to gain from LZ4.
    LARGE_PAGE = 32768  # A page of this size is worth a wait for the GIL.

cdef double WORTH_WHILE = 0.85  # A page left as it is then takes under 1.2 times its compressed size.


cdef class Compressor:
    """Compresses the pages of one file after another.

    ``codecs`` has a function for each code of a compression. ``by_type`` has the code for each type, and
    ``by_series`` the exceptions, by the number of the device and then of the field.

    Encoded readings hardly shrink under LZ4, and each call gives up the GIL. So each page of a field that
    does not shrink spares more and more of its next pages the attempt. Beside a busy thread, getting the GIL
    back takes milliseconds. Once that shows, the file's other small chunks are stored as they are, under LZ4,
    unless they may make a series: that would keep LZ4 for good.
    """

    cdef object codecs, by_type, by_series
    cdef int64_t[:] to_spare, last_spared  # by field; the times come first
    cdef list results
    cdef bint makes_series

    def __init__(self, codecs, by_type, by_series, Py_ssize_t field_count, bint makes_series):
        self.codecs, self.by_type, self.by_series = codecs, by_type, by_series
        self.makes_series = makes_series
        self.to_spare, self.last_spared = np.zeros((2, field_count + 1), np.int64)

    def compress(self, Pages pages not None):
        """The pages point into this object until its next call."""
        cdef Py_ssize_t index, number
        cdef Chunk* chunk
        cdef bint is_hurried = False
        cdef double idle = monotonic() - thread_time()
        self.results = []
        for index in range(pages.chunk_count()):
            chunk = pages.chunk(index)
            chunk.compression = self.by_type[chunk.type]
            may_change = chunk.compression == LZ4 or not self.makes_series
            if self.by_series and chunk.field in self.by_series.get(chunk.device, ()):
                chunk.compression, may_change = self.by_series[chunk.device][chunk.field], True
            if is_hurried and may_change and pages.page(chunk.first_page).size < LARGE_PAGE:
                chunk.compression = LZ4
                continue
            calls = len(self.results)
            for number in range(chunk.first_page, chunk.first_page + chunk.page_count):
                self.compress_page(pages.page(number), pages.raw.data, chunk.compression, chunk.field + 1)
            if len(self.results) > calls and not is_hurried:
                is_hurried = monotonic() - thread_time() - idle > 0.05 + 0.0005 * len(self.results)

    cdef compress_page(self, Page* page, uint8_t* raw, int compression, Py_ssize_t field):
        if page.size <= (SMALL_PAGE if compression == LZ4 else 0):
            return
        if compression == LZ4 and self.to_spare[field]:
            self.to_spare[field] -= 1
            return
        view = PyMemoryView_FromMemory(<char*>raw + page.start, page.size, PyBUF_READ)
        cdef bytes result = self.codecs[compression](view)
        self.results.append(result)
        page.compressed, page.compressed_size = buffer_start(result), len(result)
        shrank = page.compressed_size < WORTH_WHILE * page.size
        self.to_spare[field] = self.last_spared[field] = 0 if shrank else 4 * self.last_spared[field] + 8


cdef inline uint8_t* put_name(uint8_t* out, const Cells* names, const Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t size = 0
    if chunk.type == TIME:
        return put_byte(out, 0)
    cdef const uint8_t* name = cell_text(names, chunk.field, &size)
    return put_str(out, name, size)


cdef inline uint8_t flag_of(const Chunk* chunk) noexcept nogil:
    return TIME_FLAG if chunk.type == TIME else VALUE_FLAG if chunk.aligned else 0


cdef inline bint starts_device(Pages pages, Py_ssize_t index) noexcept nogil:
    return index == 0 or pages.chunk(index).device != pages.chunk(index - 1).device


cdef inline size_t stored_size(const Page* page) noexcept nogil:
    if page.compressed != NULL:
        return page.compressed_size
    return page.size + (1 if page.size < 15 else 2 + (page.size - 15) // 255)


cdef uint8_t* put_literals(uint8_t* out, const uint8_t* raw, Py_ssize_t size) noexcept nogil:
    """An LZ4 block that holds the bytes as they are, after their number."""
    cdef Py_ssize_t more = size - 15
    out = put_byte(out, min(size, 15) << 4)
    while more >= 0:
        out = put_byte(out, min(more, 255))
        more -= 255
    return put_raw(out, raw, size)


cdef size_t file_bound(Pages pages, const Cells* ids, const Cells* names) noexcept nogil:
    cdef size_t bound = 16
    cdef Py_ssize_t index, size = 0
    cdef const Chunk* chunk
    for index in range(pages.page_count()):
        bound += 2 * MAX_UVAR + statistics_bound(&pages.page(index).statistics)
        bound += stored_size(pages.page(index))
    for index in range(pages.chunk_count()):
        chunk = pages.chunk(index)
        bound += CHUNK_BOUND + statistics_bound(&chunk.statistics)
        if starts_device(pages, index):
            cell_text(ids, chunk.device, &size)
            bound += size
        if chunk.type != TIME:
            cell_text(names, chunk.field, &size)
            bound += 3 * size
    return bound


cdef uint8_t* put_page(uint8_t* out, Pages pages, const Page* page, const Chunk* chunk) noexcept nogil:
    out = put_uvar(out, page.size)
    if page.size == 0:
        return out
    out = put_uvar(out, stored_size(page))
    if chunk.page_count > 1:
        out = put_statistics(out, &page.statistics, chunk.type)
    if page.compressed == NULL:
        return put_literals(out, pages.raw.data + page.start, page.size)
    return put_raw(out, page.compressed, page.compressed_size)


cdef uint8_t* put_chunk(uint8_t* out, Pages pages, const Chunk* chunk, const Cells* names) noexcept nogil:
    cdef Py_ssize_t index
    cdef size_t guess = chunk.page_count * stored_size(pages.page(chunk.first_page))
    out = put_byte(out, flag_of(chunk) | (ONE_PAGE if chunk.page_count == 1 else SEVERAL_PAGES))
    cdef uint8_t* gap = put_name(out, names, chunk)
    out = put_byte(put_byte(gap + uvar_size(guess), chunk.type), chunk.compression)
    cdef uint8_t* start = put_byte(out, TS_2DIFF if chunk.type == TIME else encoding_of(chunk.type))
    out = start
    for index in range(chunk.first_page, chunk.first_page + chunk.page_count):
        out = put_page(out, pages, pages.page(index), chunk)
    return fill_gap(gap, guess, out - start, out)


cdef uint8_t* put_data(uint8_t* file, Pages pages, const Cells* ids, const Cells* names) noexcept nogil:
    cdef uint8_t* out = put_raw(file, b"TsFile\x04", 7)
    cdef Py_ssize_t index, size = 0
    cdef const uint8_t* device
    cdef Chunk* chunk
    for index in range(pages.chunk_count()):
        chunk = pages.chunk(index)
        if starts_device(pages, index):
            device = cell_text(ids, chunk.device, &size)
            out = put_raw(put_byte(out, 0), device, size)
        chunk.offset = out - file
        out = put_chunk(out, pages, chunk, names)
    return out


cdef uint8_t* put_series(uint8_t* file, uint8_t* out, Pages pages, const Cells* names) noexcept nogil:
    """Each series has one chunk, whose `offset` becomes that of its metadata."""
    cdef Py_ssize_t index
    cdef Chunk* chunk
    cdef int64_t offset
    for index in range(pages.chunk_count()):
        chunk = pages.chunk(index)
        offset, chunk.offset = chunk.offset, out - file
        out = put_uvar(put_byte(put_name(put_byte(out, flag_of(chunk)), names, chunk), chunk.type), 8)
        out = put_int64(put_statistics(out, &chunk.statistics, chunk.type), offset)
    return out


cdef uint8_t* put_nodes(
    uint8_t* file, uint8_t* out, Pages pages, const Cells* names, int64_t* spans
) noexcept nogil:
    """An index node over the series of each device. ``spans`` gets each device, and its node's span."""
    cdef Py_ssize_t first = 0, stop, count = pages.chunk_count()
    cdef int64_t end_of_series = out - file
    while first < count:
        stop = first + 1
        while stop < count and not starts_device(pages, stop):
            stop += 1
        spans[0], spans[1] = pages.chunk(first).device, out - file
        out = put_uvar(out, (stop - first + SERIES_AN_ENTRY - 1) // SERIES_AN_ENTRY)
        while first < stop:
            out = put_int64(put_name(out, names, pages.chunk(first)), pages.chunk(first).offset)
            first = min(first + SERIES_AN_ENTRY, stop)
        out = put_int64(out, pages.chunk(stop).offset if stop < count else end_of_series)
        out = put_byte(out, LEAF_OF_SERIES)
        spans[2] = out - file
        spans += 3
    return out


def lay_out(Pages pages not None, Column ids not None, Column names not None, allocate):
    """A file up to its index of devices, given the encoded id of each device and the name of each field.

    ``allocate`` gives an array of so many bytes. Also returns where the data ends, and for each device
    its number and where its node starts and ends.
    """
    cdef uint8_t* out
    cdef Py_ssize_t index, end_of_data, devices = 0
    for index in range(pages.chunk_count()):
        devices += starts_device(pages, index)
    memory = allocate(file_bound(pages, &ids.cells, &names.cells))
    spans = np.empty((devices, 3), np.int64)
    file, spans_out = <uint8_t*>address(memory), <int64_t*>address(spans)
    with nogil:
        out = put_data(file, pages, &ids.cells, &names.cells)
        end_of_data = out - file
        out = put_series(file, put_byte(out, END_OF_DATA), pages, &names.cells)
        out = put_nodes(file, out, pages, &names.cells, spans_out)
    return memory.data[:out - file], end_of_data, spans.tolist()


def encoding(int type):
    """The code of the encoding in which a type is written."""
    return encoding_of(type)
