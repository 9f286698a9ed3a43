"""`Batch`, the form in which all rows reach the server: columns, and the order in which to read them."""

from libc.stdint cimport int32_t

from iotpool._core.columns.column cimport Column, address
from iotpool._core.columns.scalar cimport STRING, UNTYPED

import numpy as np

from iotpool._core.columns.time_converter import TimeConverter
from iotpool._core.columns.sort import group
from iotpool._core.columns.values import column_of

cdef object TEXT_ONLY = TimeConverter("ms")


cdef class Devices:
    """The distinct devices of a batch, with names that are already checked.

    ``keys`` has a canonical path for each (``table`` is None) or a tuple of tag values. ``attributes``
    maps a name to a str or None for each. ``labels`` is the same as columns with a row a device: the
    paths, or the tags and then the attributes.
    """

    def __init__(self, table, keys, tag_names=(), attributes=None):
        self.table, self.keys, self.tag_names = table, keys, tuple(tag_names)
        self.attribute_names = tuple(attributes or ())
        if table is None:
            labels = [keys]
        else:
            labels = [[key[index] for key in keys] for index in range(len(self.tag_names))]
            labels += [attributes[name] for name in self.attribute_names]
        self.labels = tuple([column_of(values, TEXT_ONLY) for values in labels])
        for label in self.labels:
            if len(label) != len(keys) or label.type not in (UNTYPED, STRING):
                raise ValueError("need a str or None for each device")


cdef class Batch:
    """Immutable rows of one table, or of tree devices that share field names.

    ``times`` (int64 ticks), ``device_numbers`` (int32, or None for one device) and ``columns`` have an
    entry a row. ``runs`` lists (device, start, stop): positions of ``order`` whose rows ascend in time,
    equal times in the order given. A part of a batch shares all else and has fewer or shorter runs, so
    row numbers always mean what they meant to the caller.

    ``types`` has the types that the user declared for new series. A column is left out of any tablet in which
    it is all null, unless its name is in ``kept``. ``repeats`` says that some device has a time twice.

    ``source`` belongs to whoever made the batch, and leads from its rows back to those that the user gave.
    Every part and cast of a batch has the same one.
    """

    def __init__(
        self, Devices devices not None, times, names, columns, device_numbers=None, *,
        types=None, aligned=True, source=None,
    ):
        self.devices, self.times, self.types, self.aligned, self.kept = devices, times, types, aligned, ()
        self.source = source
        self.order, runs, self.repeats = group(times, device_numbers, len(devices.keys))
        self.view.times = <const int64_t*>address(times)
        if self.order is not None:
            self.view.order = <const uint32_t*>address(self.order)
        self.set_runs(runs)
        self.set_columns(names, columns)

    cdef Batch copy(self):
        cdef Batch batch = Batch.__new__(Batch)
        batch.view, batch.devices, batch.repeats = self.view, self.devices, self.repeats
        batch.names, batch.columns = self.names, self.columns
        batch.times, batch.order, batch.runs, batch.rows = self.times, self.order, self.runs, self.rows
        batch.types, batch.kept, batch.aligned = self.types, self.kept, self.aligned
        batch.source = self.source
        return batch

    cdef set_runs(self, object runs):
        cdef Py_ssize_t index, length = len(self.times), devices = len(self.devices.keys)
        cdef Run run
        self.runs = np.ascontiguousarray(runs, np.int64).reshape(-1, 3)
        self.view.runs, self.view.run_count, self.rows = <const Run*>address(self.runs), len(self.runs), 0
        for index in range(self.view.run_count):
            run = self.view.runs[index]
            if not (0 <= run.device < devices and 0 <= run.start < run.stop <= length):
                raise ValueError("a run is empty or out of range")
            self.rows += run.stop - run.start

    cdef set_columns(self, object names, object columns):
        cdef Column column
        self.names, self.columns = tuple(names), tuple(columns)
        if len(self.names) != len(self.columns):
            raise ValueError("need a name for each column")
        for column in self.columns:
            if column is None or column.length != len(self.times):
                raise ValueError("need a cell for each row in each column")

    def replace(self, *, runs=None, names=None, columns=None, aligned=None, kept=None, source=None):
        """A batch that shares everything else. Runs must lie within runs of the original."""
        cdef Batch batch = self.copy()
        if runs is not None:
            batch.set_runs(runs)
        if columns is not None:
            batch.set_columns(self.names if names is None else names, columns)
        if aligned is not None:
            batch.aligned = aligned
        if kept is not None:
            batch.kept = kept
        if source is not None:
            batch.source = source
        return batch

    def cast(self, dict types not None, Py_ssize_t most_bytes):
        """This batch with each column in the type that ``types`` gives its name, if that is beyond doubt.

        None if a name has no type, a value would change, an integer is wide or a column has more text.
        """
        cdef Column column, cast
        cdef Py_ssize_t index
        cdef list columns = None
        for index, name in enumerate(self.names):
            column = self.columns[index]
            if name not in types or column.has_wide_integer() or column.text_bytes() > most_bytes:
                return None
            if types[name] != column.cells.type:
                cast = column.cast(types[name])
                if cast.null_count > column.null_count:
                    return None
                columns = columns or list(self.columns)
                columns[index] = cast
        return self if columns is None else self.replace(columns=columns)

    def select(self, indexes):
        """Only the columns at these indexes."""
        names = [self.names[i] for i in indexes]
        return self.replace(names=names, columns=[self.columns[i] for i in indexes])

    def cut(self, Py_ssize_t rows):
        """The first ``rows`` rows, in this batch's order, and the others."""
        cdef Py_ssize_t index = 0
        cdef const Run* runs = self.view.runs
        while index < self.view.run_count and rows >= runs[index].stop - runs[index].start:
            rows -= runs[index].stop - runs[index].start
            index += 1
        if rows <= 0 or index == self.view.run_count:
            return self.replace(runs=self.runs[:index]), self.replace(runs=self.runs[index:])
        head, tail = self.runs[:index + 1].copy(), self.runs[index:].copy()
        head[index, 2] = tail[0, 1] = runs[index].start + rows
        return self.replace(runs=head), self.replace(runs=tail)

    def device_keys(self):
        """The path or the tag values of each run."""
        keys = self.devices.keys
        return [keys[self.view.runs[index].device] for index in range(self.view.run_count)]

    def spans(self):
        """The first and the last time of each run."""
        cdef Py_ssize_t index
        spans = np.empty((self.view.run_count, 2), np.int64)
        out = <int64_t*>address(spans)
        for index in range(self.view.run_count):
            out[2 * index] = self.view.times[row_at(&self.view, self.view.runs[index].start)]
            out[2 * index + 1] = self.view.times[row_at(&self.view, self.view.runs[index].stop - 1)]
        return spans

    def row_numbers(self):
        """The rows of all runs, in this batch's order."""
        cdef Py_ssize_t index, position
        numbers = np.empty(self.rows, np.int32)
        out = <int32_t*>address(numbers)
        for index in range(self.view.run_count):
            for position in range(self.view.runs[index].start, self.view.runs[index].stop):
                out[0] = row_at(&self.view, position)
                out += 1
        return numbers

    def value_counts(self):
        """How many cells are not null, as an array with a row for each run and an entry for each column."""
        cdef Py_ssize_t index, width = len(self.columns), at
        cdef Column column
        counts = np.empty((self.view.run_count, width), np.int32)
        out = <int32_t*>address(counts)
        for at, column in enumerate(self.columns):
            for index in range(self.view.run_count):
                out[index * width + at] = count_values(&column.cells, &self.view, &self.view.runs[index])
        return counts

    def points(self):
        """How many cells are not null."""
        cdef Column column
        cdef Py_ssize_t index, total = 0
        for column in self.columns:
            if self.rows == column.length:
                total += column.length - column.null_count
            else:
                for index in range(self.view.run_count):
                    total += count_values(&column.cells, &self.view, &self.view.runs[index])
        return total
