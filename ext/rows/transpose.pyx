"""Turns a `RowLog` into batches, which store what its rows would if they were sent one by one.

All of an owner's values for a field go into one column, so the last still wins. Owners with the same columns
share a sheet. Two things make an exception:

- Where rows have few of their owner's fields, the columns are cut into bands, each with only its own rows.
- A value that does not fit its column's type goes into a later sheet, and so does whatever overwrites it.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, uint8_t
from libc.string cimport memcpy

from iotpool._core.rows.builders cimport Draft, Sheet, Spec, put_value, row_for
from iotpool._core.common.memory cimport allocate
from iotpool._core.rows.device_index cimport Owners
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
    BAND = 8  # so a sheet has at most this many cells for each one given


cdef struct Slot:
    # One field of the owner at hand.
    Py_ssize_t owner
    Spec spec
    bint has_large, has_bare_int, is_contested
    PyObject* draft


cdef struct Place:
    Head* head
    int32_t row


cdef inline bint is_number(int type) noexcept:
    return is_integer(type) or is_real(type)


cdef inline bint is_large(const Scalar* cell) noexcept:
    """Such an integer stays one: a DOUBLE may not hold it, and its series may be a TIMESTAMP."""
    return cell.type == INT64 and not INT32_MIN <= cell.integer <= INT32_MAX


cdef bint are_doubles(const Place* places, Py_ssize_t rows, Py_ssize_t width) noexcept:
    """Whether the rows have one layout, and a double in each cell: readings mostly do."""
    cdef Py_ssize_t index, column
    cdef uint8_t others
    for index in range(rows):
        head, others = places[index].head, 0
        if head.layout != places[0].head.layout or head.size != sizeof(Head) + 9 * width:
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
cdef class Sorter:
    cdef RowLog log
    cdef bint table
    cdef Owners owners
    cdef list blocks, names
    cdef dict sheets, latest
    cdef Spec** layouts
    cdef Slot* slots
    cdef Spec* columns  # of the owner at hand, in the order in which they appeared
    cdef Py_ssize_t width, owner
    cdef bint aligned

    def __cinit__(self, RowLog log not None, bint table):
        self.log, self.table, self.blocks, self.sheets, self.latest = log, table, [], {}, {}
        self.owners = Owners(log, table)

    cdef number_names(self):
        cdef Py_ssize_t number, index
        cdef dict numbers = {}
        self.layouts = <Spec**>allocate(self.blocks, len(self.log.layouts), sizeof(Spec*))
        cells = sum([len(layout[0]) for layout in self.log.layouts])
        specs = <Spec*>allocate(self.blocks, cells, sizeof(Spec))
        for number, (names, wishes, _) in enumerate(self.log.layouts):
            self.layouts[number] = specs
            for index in range(len(names)):
                specs[0] = Spec(numbers.setdefault(names[index], len(numbers)), UNTYPED, wishes[index])
                specs += 1
        self.names = list(numbers)
        self.slots = <Slot*>allocate(self.blocks, len(numbers), sizeof(Slot))
        self.columns = <Spec*>allocate(self.blocks, len(numbers), sizeof(Spec))
        for index in range(len(numbers)):
            self.slots[index].owner = -1

    cdef fill(self):
        """Sorts the rows by owner, stably, and works through one owner at a time."""
        cdef Py_ssize_t row, owner, start = 0, owners = len(self.owners.labels)
        cdef Head* head = <Head*>self.log.data
        ends = <Py_ssize_t*>allocate(self.blocks, owners + 1, sizeof(Py_ssize_t))
        places = <Place*>allocate(self.blocks, self.log.rows, sizeof(Place))
        for _ in range(self.log.rows):
            ends[self.owners.owner_of(head) + 1] += 1
            head = next_head(head)
        for owner in range(owners):
            ends[owner + 1] += ends[owner]
        head = <Head*>self.log.data
        for row in range(self.log.rows):
            places[ends[self.owners.owner_of(head)]] = Place(head, row)
            ends[self.owners.owner_of(head)] += 1
            head = next_head(head)
        for owner in range(owners):
            if ends[owner] > start:
                self.owner, self.width = owner, 0
                self.aligned = self.log.layouts[places[start].head.layout][2]
                self.add_owner(places + start, ends[owner] - start)
            start = ends[owner]

    cdef add_owner(self, const Place* places, Py_ssize_t rows):
        cdef Py_ssize_t width = self.survey(places, 1)
        if width and are_doubles(places, rows, width):
            self.plan(rows, rows * width)
            self.copy_doubles(places, rows)
        else:
            self.plan(rows, width + self.survey(places + 1, rows - 1))
            self.copy(places, rows)

    cdef Py_ssize_t survey(self, const Place* places, Py_ssize_t rows) noexcept:
        """Adds to the owner's fields and their types. Returns how many cells these rows have."""
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t index, cells = 0
        cdef Slot* slot
        cdef Spec* given
        for index in range(rows):
            head = places[index].head
            at, end, given = <uint8_t*>(head + 1), <uint8_t*>next_head(head), self.layouts[head.layout]
            while at < end:
                slot = &self.slots[given.name]
                if slot.owner == self.owner and at[0] == slot.spec.type == DOUBLE and given.wish == UNTYPED:
                    at, given, cells = at + 9, given + 1, cells + 1
                    continue
                at = get_cell(at, &cell)
                if slot.owner != self.owner:
                    slot.owner, slot.spec = self.owner, given[0]
                    slot.has_large = slot.has_bare_int = slot.is_contested = False
                    self.columns[self.width].name = given.name
                    self.width += 1
                if cell.type == WHOLE_NUMBER:
                    cell.type, slot.has_bare_int = INT64, True
                if slot.spec.wish == UNTYPED:
                    slot.spec.wish = given.wish
                if cell.type != slot.spec.type and cell.type != UNTYPED:
                    slot.spec.type = common_type(slot.spec.type, cell.type)
                    if cell.type != slot.spec.type:
                        slot.is_contested |= not (is_number(cell.type) and is_number(slot.spec.type))
                slot.has_large |= is_large(&cell)
                given, cells = given + 1, cells + 1
        return cells

    cdef plan(self, Py_ssize_t rows, Py_ssize_t cells):
        cdef Py_ssize_t index, start = 0, count, width = 0
        cdef Slot* slot
        cdef Sheet sheet
        for index in range(self.width):
            slot = &self.slots[self.columns[index].name]
            slot.is_contested |= slot.has_large and slot.spec.type == DOUBLE
            if slot.has_bare_int and slot.spec.type == INT64 and slot.spec.wish == UNTYPED:
                slot.spec.wish = WHOLE_NUMBER
            if slot.spec.type != UNTYPED or self.table:  # in a table, a row of nulls is a row
                self.columns[width] = slot.spec
                width += 1
        cdef bint is_dense = rows * width <= BAND * cells
        while start < width:
            count = width if is_dense else min(BAND, width - start)
            sheet = self.sheet_for(self.columns + start, count, 0)
            # Most logs make one sheet, so let the first have room for all, unless that is out of proportion.
            if not sheet.rows and len(self.sheets) == 1 and 8 * width * self.log.rows <= self.log.used:
                sheet.reserve(self.log.rows)
            sheet.reserve(rows if is_dense else 1)
            for index in range(count):
                self.slots[self.columns[start + index].name].draft = <PyObject*>sheet.drafts[index]
            start += count

    cdef Sheet sheet_for(self, const Spec* specs, Py_ssize_t count, Py_ssize_t generation):
        cdef Py_ssize_t index
        labels = self.owners.labels[self.owner]
        key = (<const char*>specs)[:count * sizeof(Spec)], labels, self.aligned, generation
        cdef Sheet sheet = self.sheets.get(key)
        if sheet is None:
            sheet = self.sheets[key] = Sheet()
            sheet.labels, sheet.aligned, sheet.generation = labels, self.aligned, generation
            for index in range(count):
                sheet.add_draft(specs[index])
        return sheet

    cdef copy_doubles(self, const Place* places, Py_ssize_t rows):
        cdef Draft draft = <Draft>self.slots[self.columns[0].name].draft
        cdef Sheet sheet = <Sheet>draft.sheet
        cdef Py_ssize_t index, column, first = sheet.rows
        cdef uint8_t* out
        for index in range(rows):
            head = places[index].head
            row_for(sheet, places[index].row, head.time, self.owners.device_of_origin[head.origin])
        for column, draft in enumerate(sheet.drafts):
            out = draft.values + 8 * first
            for index in range(rows):
                memcpy(out + 8 * index, <uint8_t*>(places[index].head + 1) + 9 * column + 1, 8)
            set_bits(draft.validity, first, first + rows)

    cdef copy(self, const Place* places, Py_ssize_t rows):
        cdef Scalar cell = Scalar(UNTYPED, 0, 0, NULL, 0)
        cdef Py_ssize_t index, row = 0
        cdef PyObject* draft
        cdef PyObject* sheet
        cdef Slot* slot
        cdef Spec* given
        for index in range(rows):
            head = places[index].head
            at, end, given = <uint8_t*>(head + 1), <uint8_t*>next_head(head), self.layouts[head.layout]
            device, sheet = self.owners.device_of_origin[head.origin], NULL
            while at < end:
                slot, given = &self.slots[given.name], given + 1
                if at[0] == slot.spec.type == DOUBLE and not slot.is_contested:
                    if (<Draft>slot.draft).sheet == sheet:  # so its row is open: most cells end here
                        memcpy((<Draft>slot.draft).values + 8 * row, at + 1, 8)
                        (<Draft>slot.draft).validity[row >> 3] |= 1 << (row & 7)
                        at += 9
                        continue
                at = get_cell(at, &cell)
                if cell.type == WHOLE_NUMBER:
                    cell.type = INT64
                elif cell.type == UNTYPED and not self.table:
                    continue
                draft = slot.draft
                if slot.is_contested and cell.type != UNTYPED:
                    draft = self.contested_draft(slot, &cell, device, head.time)
                sheet = (<Draft>draft).sheet
                row = row_for(<Sheet>sheet, places[index].row, head.time, device)
                if cell.type != UNTYPED:
                    if cell.type != (<Draft>draft).spec.type:
                        cast_scalar(&cell, (<Draft>draft).spec.type)
                    put_value(<Draft>draft, row, &cell)
        self.latest.clear()

    cdef PyObject* contested_draft(self, const Slot* slot, const Scalar* cell, device, time) except NULL:
        cdef Spec spec = slot.spec
        cdef int name = spec.name
        if not (is_number(cell.type) and is_number(spec.type)) or is_large(cell):
            spec.type = cell.type
        cdef Py_ssize_t generation = spec.type != slot.spec.type
        point = device, name, time
        if (earlier := self.latest.get(point)) is not None:
            generation = earlier[0] + (earlier[1] != spec.type)
        self.latest[point] = generation, spec.type
        return <PyObject*>self.sheet_for(&spec, 1, generation).drafts[0] if generation else slot.draft

    cdef object finish(self, Sheet sheet):
        cdef Draft draft
        names, types = [], {}
        for draft in sheet.drafts:
            names.append(self.names[draft.spec.name])
            if draft.spec.wish != UNTYPED:
                types[self.names[draft.spec.name]] = draft.spec.wish
        return Batch(
            self.owners.describe(sheet.devices, sheet.rows, sheet.labels),
            np.frombuffer(sheet.time_block, np.int64, sheet.rows),
            names,
            [draft.finish(sheet.rows) for draft in sheet.drafts],
            np.frombuffer(sheet.device_block, np.int32, sheet.rows),
            types=types or None,
            aligned=sheet.aligned,
            source=np.frombuffer(sheet.source_block, np.int32, sheet.rows),
        )


def to_batches(RowLog log not None, bint table):
    """Batches to be sent in order, whose ``source`` has the number in the log of each of their rows."""
    cdef Sorter sorter = Sorter(log, table)
    cdef Sheet sheet
    sorter.number_names()
    sorter.fill()
    sheets = sorted(sorter.sheets.values(), key=attrgetter("generation"))
    return [sorter.finish(sheet) for sheet in sheets if sheet.rows]
