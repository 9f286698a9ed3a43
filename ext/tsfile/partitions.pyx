"""Works out where the server keeps a row: in which time partition, and in which series slot."""

from libc.stdint cimport int64_t, uint32_t

from iotpool._core.common.memory cimport append
from iotpool._core.columns.batch cimport Batch, row_at

import numpy as np

cdef enum:
    SEED = 131
    NULL_SEGMENT = 65536


cdef inline int64_t partition_at(Batch batch, Py_ssize_t position, int64_t origin, int64_t interval) noexcept:
    cdef int64_t time = batch.view.times[row_at(&batch.view, position)] - origin
    return time // interval - (time % interval < 0)


def cut_at_partitions(Batch batch not None, const int64_t[:, :] ranges, int64_t origin, int64_t interval):
    """Cuts ranges of positions, whose times ascend, wherever a time partition ends.

    Returns a row for each part: the index of its range, its start and stop, and its partition.
    """
    cdef bytearray parts = bytearray()
    cdef int64_t[4] part
    cdef int64_t index, start, stop, middle, outside, partition
    for index in range(ranges.shape[0]):
        start = ranges[index, 0]
        while start < ranges[index, 1]:
            partition = partition_at(batch, start, origin, interval)
            stop, outside = start + 1, ranges[index, 1]
            if partition_at(batch, outside - 1, origin, interval) == partition:
                stop = outside
            while stop < outside:
                middle = (stop + outside) // 2
                if partition_at(batch, middle, origin, interval) == partition:
                    stop = middle + 1
                else:
                    outside = middle
            part[0], part[1], part[2], part[3] = index, start, stop, partition
            append(parts, part, sizeof(part))
            start = stop
    return np.frombuffer(parts, np.int64).reshape(-1, 4)


def series_slot(tuple device, uint32_t slot_count):
    """The server's BKDR hash of a device id, whose segments count as joined by dots."""
    cdef uint32_t total = 0, code
    cdef Py_UCS4 character
    for index, segment in enumerate(device):
        if index:
            total = total * SEED + <uint32_t>c"."
        if segment is None:
            total = total * SEED + NULL_SEGMENT
            continue
        for character in <str?>segment:
            code = character
            if code > 0xFFFF:  # Java sees two surrogates.
                total, code = total * SEED + 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF)
            total = total * SEED + code
    return (total & 0x7FFFFFFF) % slot_count
