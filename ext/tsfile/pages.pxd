from libc.stdint cimport int64_t, uint8_t, uint32_t

from iotpool._core.columns.batch cimport Rows
from iotpool._core.columns.column cimport Cells
from iotpool._core.tsfile.output cimport Growing
from iotpool._core.tsfile.encodings cimport Values
from iotpool._core.tsfile.statistics cimport Cell, Statistics


cdef struct Page:
    size_t start, size  # in the raw bytes; no size if every cell is null
    const uint8_t* frame  # compressed, or NULL if that is not worth while
    Statistics statistics


cdef struct Chunk:
    # A device's chunks follow each other: its time chunk, then its fields in the order of their numbers.
    Py_ssize_t device, field, first_page, page_count
    int type
    int64_t offset  # in the file
    Statistics statistics


cdef struct Piece:
    int64_t device, batch, start, stop  # start and stop are positions in the batch


cdef struct Source:
    # One column of a batch, or of a piece of it; or without cells, the times of a device.
    Py_ssize_t field, device, first_slot
    const Cells* cells
    const Rows* rows
    Py_ssize_t start, stop


cdef class Pages:
    cdef Growing raw, pages, chunks, sources
    cdef object held
    cdef const Source* columns  # those of batch b run from first_columns[b] to first_columns[b + 1]
    cdef const int64_t* first_columns
    cdef const uint32_t* slots
    cdef Py_ssize_t page_rows
    cdef size_t limit
    cdef bint keeps_empty_rows
    cdef Values values
    cdef uint8_t* present
    cdef Cell* merged

    cdef inline Page* page(self, Py_ssize_t index) noexcept nogil:
        return <Page*>self.pages.data + index

    cdef inline Chunk* chunk(self, Py_ssize_t index) noexcept nogil:
        return <Chunk*>self.chunks.data + index

    cdef inline Py_ssize_t page_count(self) noexcept nogil:
        return self.pages.size // sizeof(Page)

    cdef inline Py_ssize_t chunk_count(self) noexcept nogil:
        return self.chunks.size // sizeof(Chunk)

    cdef int add_devices(
        self, const Piece* pieces, Py_ssize_t count, const int64_t* times, const int64_t* ends
    ) noexcept nogil
    cdef int keep_source(self, Source source) noexcept nogil
    cdef int add_tile(self, const int64_t* times, const int64_t* ends) noexcept nogil
    cdef int add_chunk(
        self, const Source* sources, Py_ssize_t source_count, const int64_t* times, Py_ssize_t first,
        Py_ssize_t rows,
    ) noexcept nogil
    cdef void arrange_chunks(self) noexcept nogil
    cdef int add_page(self, Chunk* chunk, const int64_t* times, Py_ssize_t rows) noexcept nogil
    cdef int keep_chunk(self, const Chunk* chunk) noexcept nogil
