from libc.stdint cimport int64_t, uint32_t

from iotpool._core.columns.column cimport Cells, count_present, is_present


cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) nogil


cdef enum:
    AHEAD = 32


cdef struct Run:
    int64_t device, start, stop  # start and stop are positions, not rows


cdef struct Rows:
    const int64_t* times  # by row
    const uint32_t* order  # the row at each position; NULL if they are the same
    const Run* runs
    Py_ssize_t run_count


cdef class Devices:
    cdef readonly object table, keys
    cdef readonly tuple tag_names, attribute_names, labels


cdef class Batch:
    cdef Rows view
    cdef readonly Devices devices
    cdef readonly tuple names, columns
    cdef readonly object times, order, runs, types, kept, source
    cdef readonly bint aligned, repeats
    cdef readonly Py_ssize_t rows

    cdef Batch copy(self)
    cdef set_runs(self, object runs)
    cdef set_columns(self, object names, object columns)


cdef inline Py_ssize_t row_at(const Rows* rows, Py_ssize_t position) noexcept nogil:
    return position if rows.order == NULL else rows.order[position]


cdef inline void look_ahead(
    const Cells* cells, const Rows* rows, Py_ssize_t position, Py_ssize_t stop
) noexcept nogil:
    """Asks early for a later cell of fixed width: a device's rows may lie far apart."""
    if rows.order != NULL and position + AHEAD < stop:
        prefetch(cells.values + rows.order[position + AHEAD] * cells.stride)


cdef inline Py_ssize_t count_values(const Cells* cells, const Rows* rows, const Run* run) noexcept nogil:
    cdef Py_ssize_t position, count = 0
    if cells.validity == NULL:
        return run.stop - run.start
    if rows.order == NULL:
        return count_present(cells, run.start, run.stop)
    for position in range(run.start, run.stop):
        count += is_present(cells, rows.order[position])
    return count
