# The pages and chunks of one TsFile, before they are compressed and laid out.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from iotpool._core.columns.batch cimport Rows
from iotpool._core.columns.column cimport Cells
from iotpool._core.tsfile.output cimport Growing
from iotpool._core.tsfile.encodings cimport Values
from iotpool._core.tsfile.statistics cimport Cell, Statistics


cdef struct Page:
    size_t start, size  # in the raw bytes; no size if every cell is null
    const uint8_t* compressed  # NULL if LZ4 is to hold the raw bytes as they are
    size_t compressed_size
    Statistics statistics


cdef struct Chunk:
    # A device's chunks follow each other: its time chunk if it is aligned, then its fields by number.
    Py_ssize_t device, field, first_page, page_count
    int type, compression
    bint aligned
    int64_t offset  # in the file
    Statistics statistics


cdef struct Piece:
    int64_t device, batch, start, stop, own_device  # start and stop are positions in the batch


cdef struct Source:
    # One column of a batch, or of a piece of it; or without cells, the times of a device.
    Py_ssize_t field, device, first_slot
    Py_ssize_t first_time, time_count  # where the times of its device are
    const Cells* cells
    const Rows* rows
    Py_ssize_t start, stop


cdef class Pages:
    cdef Growing raw, pages, chunks, sources
    cdef object held
    cdef const Source* columns  # those of batch b run from first_columns[b] to first_columns[b + 1]
    cdef const int64_t* first_columns
    cdef const uint8_t* aligned  # by device
    cdef const uint32_t* slots
    cdef Py_ssize_t page_rows
    cdef int64_t origin, interval  # of the time partitions
    cdef size_t limit
    cdef bint keeps_empty_rows
    cdef Values values
    cdef uint8_t* present
    cdef uint64_t* own_times  # of the values of a series that is not aligned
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
    cdef int add_tile(self, const int64_t* times) noexcept nogil
    cdef int add_chunk(self, const Source* sources, Py_ssize_t count, const int64_t* times) noexcept nogil
    cdef Py_ssize_t rows_of_page(self, const int64_t* times, Py_ssize_t count) noexcept nogil
    cdef void arrange_chunks(self) noexcept nogil
    cdef int add_page(self, Chunk* chunk, const int64_t* times, Py_ssize_t rows) noexcept nogil
    cdef uint8_t* put_own_times(self, uint8_t* out, const int64_t* times, Py_ssize_t rows) noexcept nogil
    cdef int keep_chunk(self, const Chunk* chunk) noexcept nogil
