"""Checks rows and copies them into a `RowLog`, from any number of threads.

A row is first read into a buffer of its own, since reading can fail or run Python code. Only then is it
copied into the log, in one step that does neither, and so needs no lock where there is a GIL.
"""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy
from posix.unistd cimport usleep

from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.rows.rowlog cimport Head, RowLog, weigh
from iotpool._core.rows.row_reader cimport (
    RowBuffer, free_row, init_row, read_plain_dict, read_time, read_values,
)
from iotpool._core.columns.values cimport snapshot

import sys
from collections.abc import Mapping, Set

import numpy as np

from iotpool.errors import DataError

cdef enum:
    CACHE_BYTES = 16 * 1024 * 1024


@cython.final
cdef class Names:
    """An origin or a layout (see `RowLog`), with its number in the log that last had it."""

    cdef tuple stored
    cdef Py_ssize_t weight
    cdef uint64_t log_serial
    cdef uint32_t number
    cdef Names layout  # of an origin: that of its last row, which its next row is likely to have
    cdef tuple names  # of a layout: as the user spells them
    cdef object options


cdef class Accumulator:
    """Collects rows in a log. A subclass has the rules for names, and says what to do when the log is full.

    The log takes rows while its size stays within ``limit``. With ``provisional`` the server's precision is
    not known, and ``clock`` counts nanoseconds. After each ``stride`` of bytes, the writing thread lets go of
    the GIL: the threads that send would otherwise wait 5 ms for it at every step.
    """

    cdef public Py_ssize_t limit, ripe_size, stride
    cdef readonly Py_ssize_t accepted
    cdef readonly RowLog log
    cdef TimeConverter converter, provisional
    cdef uint64_t log_serial
    cdef dict origins, layouts
    cdef Py_ssize_t cached
    cdef Names last_layout

    def __cinit__(self):
        self.log, self.log_serial, self.origins, self.layouts = RowLog(), 1, {}, {}
        self.limit = self.ripe_size = self.stride = sys.maxsize
        self.last_layout = Names.__new__(Names)
        self.last_layout.names, self.last_layout.options = (), NotImplemented

    def set_time_converter(self, TimeConverter converter not None, bint provisional=False):
        with cython.critical_section(self):
            self.provisional = converter if provisional else self.provisional
            self.converter = converter

    def write(self, target, time, fields, tags=None, attributes=None):
        """Take a copy of one row. A row that cannot be stored as given raises DataError, and is not taken."""
        self.add(target, time, fields, tags, attributes, None, True, None)

    def try_write(self, target, time, fields, tags=None, attributes=None):
        """Like `write`, but returns False where that would wait for room."""
        return self.add(target, time, fields, tags, attributes, None, False, None)

    def appender(self, target, names, tags=None):
        """A callable that takes ``(time, values)`` and writes them under these names."""
        cdef Appender appender = Appender.__new__(Appender)
        if isinstance(names, (str, bytes, Set)):
            raise TypeError(f"names must be a sequence of names, not {type(names).__name__}")
        appender.accumulator, appender.origin = self, self.origin_for(target, tags, None)
        appender.layout = self.layout_for(appender.origin, tuple(names), None)
        return appender

    def add_record(self, target, record, RowLog log=None):
        """Take a `RowRecord`, with its own types and alignment: into the open log, or into an empty one."""
        options = None
        if record.types or record.aligned is not True:
            options = tuple(record.types.items()) if record.types else (), bool(record.aligned)
        self.add(target, record.time, record.fields, record.tags, record.attributes, options, True, log)

    def take(self):
        """Hands over the rows so far. Their size is taken from ``limit``, as they are still in memory."""
        cdef RowLog taken, empty = RowLog()
        with cython.critical_section(self):
            taken, self.log = self.log, empty
            self.log_serial += 1
            self.limit -= taken.size
        return taken

    cdef bint add(self, target, time, fields, tags, attributes, options, bint wait, RowLog log) except -1:
        cdef Names origin = self.origin_for(target, tags, attributes), layout
        cdef TimeConverter converter
        cdef RowBuffer row
        with cython.critical_section(self):
            converter, layout = self.converter, self.last_layout if origin.layout is None else origin.layout
        cdef tuple names = layout.names
        init_row(&row)
        try:
            read_time(&row, time, converter, converter is self.provisional)
            if not (type(fields) is dict and read_plain_dict(&row, names, <dict>fields, converter)):
                given = snapshot(fields, "fields")
                names = tuple(given)
                read_values(&row, names, tuple(given.values()), converter)
            is_alike = options is layout.options or options == layout.options
            if not (is_alike and (names is layout.names or names == layout.names)):
                layout = self.layout_for(origin, names, options)
            elif layout is not origin.layout:
                self.pair(origin, layout)
            return self.commit(&row, origin, layout, wait, log)
        finally:
            free_row(&row)

    cdef bint commit(self, RowBuffer* row, Names origin, Names layout, bint wait, RowLog log) except -1:
        cdef Py_ssize_t before = 0, size = 0
        cdef bint taken = False
        if log is not None:
            log.origins.append(origin.stored)
            log.layouts.append(layout.stored)
            log.size += origin.weight + layout.weight
            return copy_row(row, log, len(log.origins) - 1, len(log.layouts) - 1)
        while True:
            with cython.critical_section(self):
                before, size = self.log.size, row.used
                size += origin.weight * (origin.log_serial != self.log_serial)
                size += layout.weight * (layout.log_serial != self.log_serial)
                if size <= self.limit - before:
                    self.register(origin, self.log.origins)
                    self.register(layout, self.log.layouts)
                    taken = copy_row(row, self.log, origin.number, layout.number)
                    self.accepted += 1
            if taken:
                if before == 0 or before < self.ripe_size <= before + size:
                    self._on_growth()
                if before // self.stride != (before + size) // self.stride:
                    with nogil:
                        usleep(1)
                return True
            outcome = self._on_full(size, wait)
            if outcome is not None:
                return outcome

    cdef inline int register(self, Names entry, list entries) except -1:
        if entry.log_serial != self.log_serial:
            entries.append(entry.stored)
            entry.log_serial, entry.number = self.log_serial, len(entries) - 1
            self.log.size += entry.weight
        return 0

    cdef Names origin_for(self, target, tags, attributes):
        cdef tuple tagged = (), rest = ()
        if tags is None and attributes is None and type(target) is str:
            key = target
        else:
            if not isinstance(target, str):
                raise DataError(f"a target must be a str, not {target!r:.60}")
            key = tagged = (target,) if tags is None else self.key_of(target, tags, "tags")
            if attributes is not None:
                rest = self.key_of(Ellipsis, attributes, "attributes")
                key = tagged + rest
        origin = self.origins.get(key)
        if origin is None:
            # Built from the key, which no other thread can change.
            stored = self._describe_origin(target, pairs(tagged), pairs(rest))
            origin = self.remember(self.origins, key, stored)
        return origin

    cdef tuple key_of(self, first, labels, str what):
        cdef tuple flat = flatten(first, <dict>labels if type(labels) is dict else snapshot(labels, what))
        cdef Py_ssize_t index
        parts = None
        for index in range(1, len(flat) - 1, 2):
            value = flat[index + 1]
            # As keys, 1, 1.0 and True are equal, but their texts are not.
            if type(value) is not str and type(value) is not int:
                parts = parts or list(flat)
                parts[index + 1] = self._label(value, flat[index])
        return flat if parts is None else tuple(parts)

    cdef Names layout_for(self, Names origin, tuple names, options):
        key = names, options
        cdef Names layout = self.layouts.get(key)
        if layout is None:
            layout = Names.__new__(Names)
            layout.names, layout.options = names, options
            self.remember(self.layouts, key, self._describe_layout(names, options), layout)
        self.pair(origin, layout)
        return layout

    cdef pair(self, Names origin, Names layout):
        """Checks that no field has the name of a tag or attribute, and remembers the two as a pair."""
        if origin.stored[1] or origin.stored[2]:
            self._check_together(origin.stored, layout.names)
        with cython.critical_section(self):
            origin.layout = self.last_layout = layout

    cdef Names remember(self, dict cache, key, tuple stored, Names entry=None):
        if entry is None:
            entry = Names.__new__(Names)
        entry.stored, entry.weight = stored, weigh(stored)
        self.cached += entry.weight
        if self.cached > CACHE_BYTES:
            self.origins.clear()
            self.layouts.clear()
            self.cached = entry.weight
        cache[key] = entry
        return entry

    def _on_growth(self):
        """The log has got its first row, or has reached ``ripe_size``."""

    def _on_full(self, size, wait):
        """A row of this size does not fit. None tries again; anything else is `try_write`'s result."""
        raise MemoryError


@cython.final
cdef class Appender:
    """Writes rows of one device that have the same fields: ``append(time, values)``."""

    cdef Accumulator accumulator
    cdef Names origin, layout

    def __init__(self):
        raise TypeError("use Writer.appender")

    def __call__(self, time, values):
        self.add(time, values, True)

    def try_write(self, time, values):
        """Like a call, but returns False where that would wait for room."""
        return self.add(time, values, False)

    cdef bint add(self, time, values, bint wait) except -1:
        cdef RowBuffer row
        cdef TimeConverter converter
        cdef tuple names = self.layout.names, cells
        if type(values) is list or type(values) is tuple:
            cells = tuple(values)
        elif type(values) is np.ndarray and values.dtype == np.float64:
            cells = tuple(values.tolist())
        elif isinstance(values, (str, bytes, Mapping, Set)):
            raise TypeError(f"values must be a sequence with one for each name, not {type(values).__name__}")
        else:
            cells = tuple(values)
        if len(cells) != len(names):
            raise DataError(f"the row has {len(cells)} values for {len(names)} names")
        with cython.critical_section(self.accumulator):
            converter = self.accumulator.converter
        init_row(&row)
        try:
            read_time(&row, time, converter, converter is self.accumulator.provisional)
            read_values(&row, names, cells, converter)
            return self.accumulator.commit(&row, self.origin, self.layout, wait, None)
        finally:
            free_row(&row)


cdef inline bint copy_row(RowBuffer* row, RowLog log, uint32_t origin, uint32_t layout) except -1:
    cdef Head* head = <Head*>row.start
    head.size, head.origin, head.layout = row.used, origin, layout
    memcpy(log.extend_by(row.used), head, row.used)
    return True


cdef inline void fill(tuple items, Py_ssize_t index, item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)


cdef tuple flatten(first, dict labels):
    """``first``, and then each name and its value as they were at one moment."""
    cdef Py_ssize_t position = 0, index, size
    cdef PyObject* name = NULL
    cdef PyObject* value = NULL
    with cython.critical_section(labels):
        size = len(labels)
        flat = PyTuple_New(1 + 2 * size)
        if len(labels) != size:  # Allocating can run the collector, and with it any code.
            raise RuntimeError("dictionary changed size during iteration")
        fill(flat, 0, first)
        for index in range(size):
            PyDict_Next(labels, &position, &name, &value)
            fill(flat, 2 * index + 1, <object>name)
            fill(flat, 2 * index + 2, <object>value)
    return flat


cdef tuple pairs(tuple flat):
    return tuple(zip(flat[1::2], flat[2::2])) if len(flat) > 1 else ()
