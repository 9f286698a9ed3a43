"""Lays pages out as a TsFile of version 4: the data, and the metadata of each device."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memmove

from iotpool._core.common.bits cimport leading_zeros
from iotpool._core.common.buffer cimport put_byte, put_int64, put_raw
from iotpool._core.columns.column cimport Cells, Column, address, cell_text
from iotpool._core.tsfile.output cimport MAX_UVAR, put_str, put_uvar
from iotpool._core.tsfile.encodings cimport TS_2DIFF, encoding_of
from iotpool._core.tsfile.lz4 cimport block_bound, compress, put_block
from iotpool._core.tsfile.pages cimport Chunk, Page, Pages
from iotpool._core.tsfile.statistics cimport TIME, put_statistics, statistics_bound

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


cdef inline uint8_t* put_name(uint8_t* out, const Cells* names, const Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t size = 0
    if chunk.type == TIME:
        return put_byte(out, 0)
    cdef const uint8_t* name = cell_text(names, chunk.field, &size)
    return put_str(out, name, size)


cdef inline uint8_t flag_of(const Chunk* chunk) noexcept nogil:
    return TIME_FLAG if chunk.type == TIME else VALUE_FLAG


cdef inline Py_ssize_t uvar_size(size_t value) noexcept nogil:
    return (70 - leading_zeros(value | 1)) // 7


cdef uint8_t* fill_gap(uint8_t* gap, size_t guess, size_t size, uint8_t* end) noexcept nogil:
    """Writes ``size`` where room was left for ``guess``, and moves what follows if it must."""
    cdef uint8_t* rest = gap + uvar_size(guess)
    cdef Py_ssize_t shift = uvar_size(size) - uvar_size(guess)
    if shift:
        memmove(rest + shift, rest, end - rest)
    put_uvar(gap, size)
    return end + shift


cdef size_t file_bound(Pages pages, const Cells* ids, const Cells* names) noexcept nogil:
    cdef size_t bound = 16
    cdef Py_ssize_t index, size = 0
    cdef const Chunk* chunk
    for index in range(pages.page_count()):
        bound += 2 * MAX_UVAR + statistics_bound(&pages.page(index).statistics)
        bound += block_bound(pages.page(index).size)
    for index in range(pages.chunk_count()):
        chunk = pages.chunk(index)
        if chunk.type == TIME:
            cell_text(ids, chunk.device, &size)
        else:
            cell_text(names, chunk.field, &size)
        bound += CHUNK_BOUND + 3 * size + statistics_bound(&chunk.statistics)
    return bound


cdef uint8_t* put_page(uint8_t* out, Pages pages, const Page* page, const Chunk* chunk) noexcept nogil:
    out = put_uvar(out, page.size)
    if page.size == 0:
        return out
    cdef uint8_t* block = out + uvar_size(page.size)
    if chunk.page_count > 1:
        block = put_statistics(block, &page.statistics, chunk.type)
    cdef uint8_t* end = put_block(block, page, pages.raw.data + page.start)
    return fill_gap(out, page.size, end - block, end)


cdef uint8_t* put_chunk(uint8_t* out, Pages pages, const Chunk* chunk, const Cells* names) noexcept nogil:
    cdef Py_ssize_t index
    cdef size_t guess = chunk.page_count * pages.page(chunk.first_page).size
    out = put_byte(out, flag_of(chunk) | (ONE_PAGE if chunk.page_count == 1 else SEVERAL_PAGES))
    cdef uint8_t* gap = put_name(out, names, chunk)
    out = put_byte(put_byte(gap + uvar_size(guess), chunk.type), LZ4)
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
        if chunk.type == TIME:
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
    """An index node over the series of each device. ``spans`` gets where each node starts and ends."""
    cdef Py_ssize_t first = 0, stop, count = pages.chunk_count()
    cdef int64_t end_of_series = out - file
    cdef int64_t* span
    while first < count:
        stop = first + 1
        while stop < count and pages.chunk(stop).type != TIME:
            stop += 1
        span = spans + 2 * pages.chunk(first).device
        span[0] = out - file
        out = put_uvar(out, (stop - first + SERIES_AN_ENTRY - 1) // SERIES_AN_ENTRY)
        while first < stop:
            out = put_int64(put_name(out, names, pages.chunk(first)), pages.chunk(first).offset)
            first = min(first + SERIES_AN_ENTRY, stop)
        out = put_int64(out, pages.chunk(stop).offset if stop < count else end_of_series)
        out = put_byte(out, LEAF_OF_SERIES)
        span[1] = out - file
    return out


def lay_out(Pages pages not None, Column ids not None, Column names not None):
    """A file up to its index of devices, given the encoded id of each device and the name of each field.

    Also returns where the data ends, and the start and end of each device's node: zeros if it has none.
    """
    cdef uint8_t* out
    cdef Py_ssize_t end_of_data
    frames = compress(pages, names.length)
    memory = np.empty(file_bound(pages, &ids.cells, &names.cells), np.uint8)
    spans = np.zeros((ids.length, 2), np.int64)
    file, spans_out = <uint8_t*>address(memory), <int64_t*>address(spans)
    with nogil:
        out = put_data(file, pages, &ids.cells, &names.cells)
        end_of_data = out - file
        out = put_series(file, put_byte(out, END_OF_DATA), pages, &names.cells)
        out = put_nodes(file, out, pages, &names.cells, spans_out)
    del frames  # the pages pointed into them until here
    return memory[:out - file].data, end_of_data, spans


def encoding(int type):
    """The code of the encoding in which a type is written."""
    return encoding_of(type)
