"""Compresses the pages of a file in two calls into pyarrow.

A call for each page would give up the GIL thousands of times, and beside a busy thread each return
costs 5 ms. Arrow's IPC writer compresses every buffer of a batch on its own, and an array of binary
views may have any number of buffers. It makes LZ4 frames, of which a TsFile wants the bare block.
"""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from iotpool._core.common.buffer cimport put_byte, put_raw
from iotpool._core.columns.column cimport address
from iotpool._core.tsfile.pages cimport Chunk

import numpy as np
import pyarrow as pa

cdef enum:
    TINY = 64  # a page up to this size has next to nothing to gain
    MAGIC = 0x184D2204
    # Checksums, a content size or a dictionary would move the blocks of a frame.
    FRAME_OPTIONS = 0x1D
    FRAME_HEADER = 7
    FRAME_EXTRAS = 18  # with a block's size, the end mark and the usual padding
    MIN_MATCH = 4
    SAMPLE_STEP = 13

cdef uint32_t STORED = 1U << 31
cdef double WORTH_WHILE = 0.85  # A page left as it is then takes under 1.2 times its compressed size.


cdef inline uint32_t read_u32(const uint8_t* at) noexcept nogil:
    cdef uint32_t value = 0
    memcpy(&value, at, 4)
    return value


cdef object compress(Pages pages, Py_ssize_t field_count):
    """Gives frames to the pages that gain enough from one, and returns the memory that holds those.

    Encoded readings often hardly shrink, and trying takes longer than all else. So a sample of each
    field's pages decides for the others.
    """
    cdef Py_ssize_t index, number
    cdef const Chunk* chunk
    fields, sizes = np.zeros(pages.page_count(), np.int64), np.zeros(pages.page_count(), np.int64)
    field_of, size_of = <int64_t*>address(fields), <int64_t*>address(sizes)
    for index in range(pages.chunk_count()):
        chunk = pages.chunk(index)
        for number in range(chunk.first_page, chunk.first_page + chunk.page_count):
            field_of[number], size_of[number] = chunk.field + 1, pages.page(number).size
    numbers = np.flatnonzero(sizes > TINY)
    numbers = numbers[np.argsort(fields[numbers], kind="stable")]
    ranks = np.arange(len(numbers)) - np.searchsorted(fields[numbers], fields[numbers])
    sample, others = numbers[ranks % SAMPLE_STEP == 0], numbers[ranks % SAMPLE_STEP != 0]
    first_frames, stored = add_frames(pages, sample.tolist())
    excess = np.bincount(fields[sample], stored - WORTH_WHILE * sizes[sample], field_count + 1)
    return first_frames, add_frames(pages, others[excess[fields[others]] < 0].tolist())


cdef tuple add_frames(Pages pages, list numbers):
    """Returns the memory of these pages' frames, and the size of each."""
    cdef Py_ssize_t index, number, total = 0
    cdef Page* page
    views, stored = np.zeros((len(numbers), 4), np.uint32), np.zeros(len(numbers), np.int64)
    if not numbers:
        return None, stored
    raw = pa.py_buffer(PyMemoryView_FromMemory(<char*>pages.raw.data, pages.raw.size, PyBUF_READ))
    view, stored_size = <uint32_t*>address(views), <int64_t*>address(stored)
    buffers = [None, pa.py_buffer(views)]
    for index, number in enumerate(numbers):
        page = pages.page(number)
        view[0], view[1], view[2] = page.size, read_u32(pages.raw.data + page.start), index
        view, total = view + 4, total + page.size
        buffers.append(raw.slice(page.start, page.size))
    body = ipc_body(pa.Array.from_buffers(pa.binary_view(), len(numbers), buffers, 0), total + views.nbytes)
    at = <const uint8_t*><size_t>body.address
    end = at + <size_t>body.size
    at = skip_buffer(at, end, views.nbytes)
    for index, number in enumerate(numbers):
        if at != NULL:
            page = pages.page(number)
            page.frame, at = at + 8, skip_buffer(at, end, page.size)
            stored_size[index] = 0 if at == NULL else at - page.frame - FRAME_EXTRAS
    if at == NULL:
        raise RuntimeError(f"pyarrow {pa.__version__} compresses in an unknown layout; use method='tablets'")
    return body, stored


cdef object ipc_body(object array, size_t size):
    """The buffers of an array, which hold ``size`` bytes, each compressed."""
    batch = pa.RecordBatch.from_arrays([array], ["page"])
    memory = np.empty(block_bound(size) + 96 * len(array) + 4096, np.uint8)
    sink = pa.FixedSizeBufferWriter(pa.py_buffer(memory))
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    _, message = pa.ipc.MessageReader.open_stream(pa.py_buffer(memory[:sink.tell()]))
    return message.body


cdef const uint8_t* skip_buffer(const uint8_t* start, const uint8_t* end, size_t size) noexcept nogil:
    """A buffer is its raw size, a frame, and padding to 8 bytes. NULL if that is not what is there."""
    cdef const uint8_t* at = start + 8 + FRAME_HEADER
    cdef int64_t stated = 0
    if at > end:
        return NULL
    memcpy(&stated, start, 8)
    if stated != <int64_t>size or read_u32(start + 8) != MAGIC or start[12] & FRAME_OPTIONS:
        return NULL
    while at + 4 <= end and read_u32(at):
        at += 4 + (read_u32(at) & ~STORED)
    if at + 4 > end:
        return NULL
    return start + (at + 4 - start + 7) // 8 * 8


cdef inline size_t read_length(const uint8_t** at, size_t nibble) noexcept nogil:
    cdef size_t length = nibble, more = 255 * (nibble == 15)
    while more == 255:
        more = at[0][0]
        length += more
        at[0] += 1
    return length


cdef uint8_t* put_literals(uint8_t* out, const uint8_t* raw, size_t count, uint8_t match) noexcept nogil:
    cdef Py_ssize_t more = <Py_ssize_t>count - 15
    out = put_byte(out, min(count, <size_t>15) << 4 | match)
    while more >= 0:
        out = put_byte(out, min(more, 255))
        more -= 255
    return put_raw(out, raw, count)


cdef uint8_t* put_block(uint8_t* out, const Page* page, const uint8_t* raw) noexcept nogil:
    """A page as one LZ4 block. Only its last sequence may lack a match, so a frame's blocks are joined."""
    if page.frame == NULL:
        return put_literals(out, raw, page.size, 0)
    cdef const uint8_t* at = page.frame + FRAME_HEADER
    cdef const uint8_t* end
    cdef const uint8_t* match
    cdef size_t literals = 0, length
    cdef uint32_t size = read_u32(at)
    cdef uint8_t token
    if not size & STORED and read_u32(at + 4 + size) == 0:
        return put_raw(out, at + 4, size)
    while size:
        at, end = at + 4, at + 4 + (size & ~STORED)
        if size & STORED:
            literals, at = literals + (end - at), end
        while at < end:
            token, at = at[0], at + 1
            length = read_length(&at, token >> 4)
            literals, at = literals + length, at + length
            if at < end:
                match, at = at, at + 2
                length = MIN_MATCH + read_length(&at, token & 15)
                out = put_raw(put_literals(out, raw, literals, token & 15), match, at - match)
                raw, literals = raw + literals + length, 0
        size = read_u32(at)
    return put_literals(out, raw, literals, 0)
