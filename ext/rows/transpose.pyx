"""Turns a `RowLog` into batches, which store what its rows would if they were sent one by one.

A group is the devices whose fields must agree in type (see `DeviceIndex`). All of a group's values for a
field go into one column, so the last still wins, and groups with the same columns share a batch. There are
two exceptions:

- Where rows have few of their group's fields, the columns are cut into bands, each with only its own rows.
- A value that does not fit its column's type goes into a later batch, and so does whatever overwrites it.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, uint8_t
from libc.string cimport memcpy

from iotpool._core.rows.builders cimport BatchBuilder, ColumnBuilder, ColumnSpec, put_value, row_for
from iotpool._core.common.memory cimport allocate
from iotpool._core.rows.device_index cimport DeviceIndex
from iotpool._core.rows.rowlog cimport Head, RowLog, get_cell, next_head
from iotpool._core.columns.scalar cimport (
    DOUBLE,
    INT64,
    UNTYPED,
    WHOLE_NUMBER,
    Scalar,
    cast_scalar,
    common_type,
    is_integer,
    is_real,
)

from operator import attrgetter

import numpy as np

from iotpool._core.columns.batch import Batch

cdef enum:
    BAND = 8  # so a batch has at most this many cells for each one given


cdef struct Field:
    # One field of the group at hand.
    Py_ssize_t group
    ColumnSpec spec
    bint has_large, has_bare_int
    bint is_mixed  # Some of its values do not fit the type of its column.
    PyObject* column


cdef struct LogRow:
    Head* head
    int32_t row


cdef inline bint is_number(int type) noexcept:
    return is_integer(type) or is_real(type)


cdef inline bint is_large(const Scalar* cell) noexcept:
    """Such an integer stays one: a DOUBLE may not hold it, and its series may be a TIMESTAMP."""
    return cell.type == INT64 and not INT32_MIN <= cell.integer <= INT32_MAX


cdef bint are_doubles(const LogRow* log_rows, Py_ssize_t rows, Py_ssize_t width) noexcept:
    """Whether the rows have one layout, and a double in each cell: readings mostly do."""
    cdef Py_ssize_t index, column
    cdef uint8_t others
    for index in range(rows):
        head, others = log_rows[index].head, 0
        if head.layout != log_rows[0].head.layout or head.size != sizeof(Head) + 9 * width:
            return False
        for column in range(width):
            others |= (<uint8_t*>(head + 1))[9 * column] ^ DOUBLE
        if others:
            return False
    return True


cdef void set_bits(uint8_t* bitmap, Py_ssize_t start, Py_ssize_t stop) noexcept:
    while start < stop:
        if start & 7 or stop - start < 8:
            bitmap[start >> 3] |= 1 << (start & 7)
            start += 1
        else:
            bitmap[start >> 3] = 0xFF
            start += 8


@cython.final
cdef class Transposer:
    """Copies a log's rows into columns. It surveys a group's fields, plans its batches, and then copies."""

    cdef RowLog log
    cdef bint table
    cdef DeviceIndex devices
    cdef list blocks, names
    cdef dict batches
    cdef dict latest  # for each point of a mixed field, the generation and type of its last value
    cdef ColumnSpec** layouts
    cdef Field* fields
    cdef ColumnSpec* specs  # of the group at hand, in the order in which they appeared
    cdef Py_ssize_t width, group
    cdef bint aligned

    def __cinit__(self, RowLog log not None, bint table):
        self.log, self.table, self.blocks, self.batches, self.latest = log, table, [], {}, {}
        self.devices = DeviceIndex(log, table)

    cdef number_names(self):
        cdef Py_ssize_t number, index
        cdef dict numbers = {}
        self.layouts = <ColumnSpec**>allocate(self.blocks, len(self.log.layouts), sizeof(ColumnSpec*))
        cells = sum([len(layout[0]) for layout in self.log.layouts])
        specs = <ColumnSpec*>allocate(self.blocks, cells, sizeof(ColumnSpec))
        for number, (names, declared, _) in enumerate(self.log.layouts):
            self.layouts[number] = specs
            for index in range(len(names)):
                name = numbers.setdefault(names[index], len(numbers))
                specs[0] = ColumnSpec(name, UNTYPED, declared[index])
                specs += 1
        self.names = list(numbers)
        self.fields = <Field*>allocate(self.blocks, len(numbers), sizeof(Field))
        self.specs = <ColumnSpec*>allocate(self.blocks, len(numbers), sizeof(ColumnSpec))
        for index in range(len(numbers)):
            self.fields[index].group = -1

    cdef fill(self):
        """Sorts the rows by group, stably, and works through one group at a time."""
        cdef Py_ssize_t row, group, start = 0, groups = len(self.devices.labels)
        cdef Head* head = <Head*>self.log.data
        ends = <Py_ssize_t*>allocate(self.blocks, groups + 1, sizeof(Py_ssize_t))
        log_rows = <LogRow*>allocate(self.blocks, self.log.rows, sizeof(LogRow))
        for _ in range(self.log.rows):
            ends[self.devices.group_of(head) + 1] += 1
            head = next_head(head)
        for group in range(groups):
            ends[group + 1] += ends[group]
        head = <Head*>self.log.data
        for row in range(self.log.rows):
            log_rows[ends[self.devices.group_of(head)]] = LogRow(head, row)
            ends[self.devices.group_of(head)] += 1
            head = next_head(head)
        for group in range(groups):
            if ends[group] > start:
                self.group, self.width = group, 0
                self.aligned = self.log.layouts[log_rows[start].head.layout][2]
                self.add_group(log_rows + start, ends[group] - start)
            start = ends[group]

    cdef add_group(self, const LogRow* log_rows, Py_ssize_t rows):
        cdef Py_ssize_t width = self.survey(log_rows, 1)
        if width and are_doubles(log_rows, rows, width):
            self.plan(rows, rows * width)
            self.copy_doubles(log_rows, rows)
        else:
            self.plan(rows, width + self.survey(log_rows + 1, rows - 1))
            self.copy(log_rows, rows)

    cdef Py_ssize_t survey(self, const LogRow* log_rows, Py_ssize_t rows) noexcept:
        """Adds to the group's fields and their types. Returns how many cells these rows have."""
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t index, cells = 0
        cdef Field* field
        cdef ColumnSpec* given
        for index in range(rows):
            head = log_rows[index].head
            at, end, given = <uint8_t*>(head + 1), <uint8_t*>next_head(head), self.layouts[head.layout]
            while at < end:
                field = &self.fields[given.name]
                is_known = field.group == self.group and given.declared == UNTYPED
                if is_known and at[0] == field.spec.type == DOUBLE:
                    at, given, cells = at + 9, given + 1, cells + 1
                    continue
                at = get_cell(at, &cell)
                if field.group != self.group:
                    field.group, field.spec = self.group, given[0]
                    field.has_large = field.has_bare_int = field.is_mixed = False
                    self.specs[self.width].name = given.name
                    self.width += 1
                if cell.type == WHOLE_NUMBER:
                    cell.type, field.has_bare_int = INT64, True
                if field.spec.declared == UNTYPED:
                    field.spec.declared = given.declared
                if cell.type != field.spec.type and cell.type != UNTYPED:
                    field.spec.type = common_type(field.spec.type, cell.type)
                    if cell.type != field.spec.type:
                        field.is_mixed |= not (is_number(cell.type) and is_number(field.spec.type))
                field.has_large |= is_large(&cell)
                given, cells = given + 1, cells + 1
        return cells

    cdef plan(self, Py_ssize_t rows, Py_ssize_t cells):
        """Gives each field of the group a column in a batch that has room for its rows."""
        cdef Py_ssize_t index, start = 0, count, width = 0
        cdef Field* field
        cdef BatchBuilder batch
        for index in range(self.width):
            field = &self.fields[self.specs[index].name]
            field.is_mixed |= field.has_large and field.spec.type == DOUBLE
            if field.has_bare_int and field.spec.type == INT64 and field.spec.declared == UNTYPED:
                field.spec.declared = WHOLE_NUMBER
            if field.spec.type != UNTYPED or self.table:  # in a table, a row of nulls is a row
                self.specs[width] = field.spec
                width += 1
        cdef bint is_dense = rows * width <= BAND * cells
        while start < width:
            count = width if is_dense else min(BAND, width - start)
            batch = self.batch_for(self.specs + start, count, 0)
            # Most logs make one batch, so let the first have room for all, unless that is out of proportion.
            if not batch.rows and len(self.batches) == 1 and 8 * width * self.log.rows <= self.log.used:
                batch.reserve(self.log.rows)
            batch.reserve(rows if is_dense else 1)
            for index in range(count):
                self.fields[self.specs[start + index].name].column = <PyObject*>batch.columns[index]
            start += count

    cdef BatchBuilder batch_for(self, const ColumnSpec* specs, Py_ssize_t count, Py_ssize_t generation):
        cdef Py_ssize_t index
        labels = self.devices.labels[self.group]
        key = (<const char*>specs)[:count * sizeof(ColumnSpec)], labels, self.aligned, generation
        cdef BatchBuilder batch = self.batches.get(key)
        if batch is None:
            batch = self.batches[key] = BatchBuilder()
            batch.labels, batch.aligned, batch.generation = labels, self.aligned, generation
            for index in range(count):
                batch.add_column(specs[index])
        return batch

    cdef copy_doubles(self, const LogRow* log_rows, Py_ssize_t rows):
        cdef ColumnBuilder column = <ColumnBuilder>self.fields[self.specs[0].name].column
        cdef BatchBuilder batch = <BatchBuilder>column.batch
        cdef Py_ssize_t index, position, first = batch.rows
        cdef uint8_t* out
        for index in range(rows):
            head = log_rows[index].head
            row_for(batch, log_rows[index].row, head.time, self.devices.device_of_origin[head.origin])
        for position, column in enumerate(batch.columns):
            out = column.values + 8 * first
            for index in range(rows):
                memcpy(out + 8 * index, <uint8_t*>(log_rows[index].head + 1) + 9 * position + 1, 8)
            set_bits(column.validity, first, first + rows)

    cdef copy(self, const LogRow* log_rows, Py_ssize_t rows):
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t index, row = 0
        cdef PyObject* column
        cdef PyObject* batch
        cdef Field* field
        cdef ColumnSpec* given
        for index in range(rows):
            head = log_rows[index].head
            at, end, given = <uint8_t*>(head + 1), <uint8_t*>next_head(head), self.layouts[head.layout]
            device, batch = self.devices.device_of_origin[head.origin], NULL
            while at < end:
                field, given = &self.fields[given.name], given + 1
                if at[0] == field.spec.type == DOUBLE and not field.is_mixed:
                    if (<ColumnBuilder>field.column).batch == batch:  # Most cells end here.
                        memcpy((<ColumnBuilder>field.column).values + 8 * row, at + 1, 8)
                        (<ColumnBuilder>field.column).validity[row >> 3] |= 1 << (row & 7)
                        at += 9
                        continue
                at = get_cell(at, &cell)
                if cell.type == WHOLE_NUMBER:
                    cell.type = INT64
                elif cell.type == UNTYPED and not self.table:
                    continue
                column = field.column
                if field.is_mixed and cell.type != UNTYPED:
                    column = self.column_for_mixed(field, &cell, device, head.time)
                batch = (<ColumnBuilder>column).batch
                row = row_for(<BatchBuilder>batch, log_rows[index].row, head.time, device)
                if cell.type != UNTYPED:
                    if cell.type != (<ColumnBuilder>column).spec.type:
                        cast_scalar(&cell, (<ColumnBuilder>column).spec.type)
                    put_value(<ColumnBuilder>column, row, &cell)
        self.latest.clear()

    cdef PyObject* column_for_mixed(self, const Field* field, const Scalar* cell, device, time) except NULL:
        """Batches are sent by generation, and a value that overwrites another type needs a later one."""
        cdef ColumnSpec spec = field.spec
        cdef int name = spec.name
        if not (is_number(cell.type) and is_number(spec.type)) or is_large(cell):
            spec.type = cell.type
        cdef Py_ssize_t generation = spec.type != field.spec.type
        point = device, name, time
        if (earlier := self.latest.get(point)) is not None:
            generation = earlier[0] + (earlier[1] != spec.type)
        self.latest[point] = generation, spec.type
        return <PyObject*>self.batch_for(&spec, 1, generation).columns[0] if generation else field.column

    cdef object finish(self, BatchBuilder batch):
        cdef ColumnBuilder column
        names, types = [], {}
        for column in batch.columns:
            names.append(self.names[column.spec.name])
            if column.spec.declared != UNTYPED:
                types[self.names[column.spec.name]] = column.spec.declared
        return Batch(
            self.devices.describe(batch.devices, batch.rows, batch.labels),
            np.frombuffer(batch.time_block, np.int64, batch.rows),
            names,
            [column.finish(batch.rows) for column in batch.columns],
            np.frombuffer(batch.device_block, np.int32, batch.rows),
            types=types or None,
            aligned=batch.aligned,
            source=np.frombuffer(batch.source_block, np.int32, batch.rows),
        )


def to_batches(RowLog log not None, bint table):
    """Batches to be sent in order, whose ``source`` has the number in the log of each of their rows."""
    cdef Transposer transposer = Transposer(log, table)
    cdef BatchBuilder batch
    transposer.number_names()
    transposer.fill()
    batches = sorted(transposer.batches.values(), key=attrgetter("generation"))
    return [transposer.finish(batch) for batch in batches if batch.rows]
