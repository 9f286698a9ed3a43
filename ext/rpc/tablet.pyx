"""The Tablet serializer: batches into one whole insertTablet or insertTablets request."""

from cpython.bytes cimport PyBytes_AS_STRING
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint8_t
from libc.string cimport memset

from iotpool._core.columns.batch cimport Batch, Rows
from iotpool._core.common.buffer cimport buffer_start, new_buffer, put_byte, put_int32, put_sized
from iotpool._core.rpc.cells cimport (
    Extent,
    measure_field,
    measure_label,
    put_field_cells,
    put_label_cells,
)
from iotpool._core.columns.column cimport SHORT, Cells, Column, cell_text
from iotpool._core.rpc.request cimport (
    ATTRIBUTE,
    FIELD,
    FIELD_SIZE,
    LIST_SIZE,
    TAG,
    THRIFT_BYTE,
    THRIFT_BYTES,
    THRIFT_I32,
    THRIFT_LIST,
    close_request,
    envelope_size,
    open_request,
    put_field,
    put_flag,
    put_items,
    put_list,
)
from iotpool._core.columns.scalar cimport INT64, STRING, UNTYPED


cdef struct Source:
    const Cells* cells
    const char* name
    Py_ssize_t name_size
    int category
    bint kept


cdef struct Part:
    const Source* source
    Extent extent


cdef struct Tablet:
    const uint8_t* target
    Py_ssize_t target_size
    Rows rows
    const Source* sources
    Py_ssize_t source_count
    Part* parts  # the sources that are sent; this and what follows come from `measure`
    Py_ssize_t part_count, row_count, names_size, cells_size, bitmaps_size


cdef void measure(Tablet* tablet) noexcept nogil:
    cdef Py_ssize_t index, rows = 0, fields = 0, with_nulls = 0
    cdef const Source* source
    cdef Extent extent
    for index in range(tablet.rows.run_count):
        rows += tablet.rows.runs[index].stop - tablet.rows.runs[index].start
    for index in range(tablet.source_count):
        source = &tablet.sources[index]
        if source.category != FIELD:
            extent = measure_label(source.cells, &tablet.rows, rows)
        elif source.cells.type == UNTYPED:
            continue
        else:
            extent = measure_field(source.cells, &tablet.rows, rows)
        if extent.nulls < rows or source.kept:
            tablet.parts[tablet.part_count].source = source
            tablet.parts[tablet.part_count].extent = extent
            tablet.part_count += 1
            tablet.names_size += 4 + source.name_size
            tablet.cells_size += extent.size
            fields += source.category == FIELD
            with_nulls += extent.nulls > 0
    tablet.row_count = rows if fields else 0
    if with_nulls:
        tablet.bitmaps_size = tablet.part_count + with_nulls * (rows // 8 + 1)


cdef Py_ssize_t tablet_size(const Tablet* tablet) noexcept nogil:
    """The bytes of its six members, without their field headers."""
    return (
        4 + tablet.target_size + 5 + tablet.names_size + 4 + tablet.cells_size + tablet.bitmaps_size
        + 4 + 8 * tablet.row_count + 5 + 4 * tablet.part_count + 4
    )


cdef uint8_t* put_values(uint8_t* out, const Tablet* tablet) noexcept nogil:
    cdef Py_ssize_t index
    cdef const Part* part
    cdef uint8_t* bitmap
    out = put_int32(out, tablet.cells_size + tablet.bitmaps_size)
    cdef uint8_t* nulls = out + tablet.cells_size
    memset(nulls, 0, tablet.bitmaps_size)
    for index in range(tablet.part_count):
        part, bitmap = &tablet.parts[index], NULL
        if tablet.bitmaps_size:
            nulls = put_byte(nulls, part.extent.nulls > 0)
        if part.extent.nulls:
            bitmap, nulls = nulls, nulls + tablet.row_count // 8 + 1
        if part.source.category == FIELD:
            out = put_field_cells(out, part.source.cells[0], tablet.rows, bitmap)
        else:
            out = put_label_cells(out, part.source.cells[0], tablet.rows, bitmap)
    return nulls


cdef uint8_t* put_member(uint8_t* out, const Tablet* tablet, int number) noexcept nogil:
    """Both requests number a tablet's members alike; insertTablets has a list of each."""
    cdef Py_ssize_t index
    cdef const Source* source
    if number == 2:
        return put_sized(out, tablet.target, tablet.target_size)
    if number == 4:
        return put_values(out, tablet)
    if number == 5:
        times = Cells(INT64, 8, <const uint8_t*>tablet.rows.times, 8, NULL, 0, NULL, False, NULL)
        return put_field_cells(put_int32(out, 8 * tablet.row_count), times, tablet.rows, NULL)
    if number == 7:
        return put_int32(out, tablet.row_count)
    out = put_items(out, THRIFT_BYTES if number == 3 else THRIFT_I32, tablet.part_count)
    for index in range(tablet.part_count):
        source = tablet.parts[index].source
        if number == 3:
            out = put_sized(out, source.name, source.name_size)
        else:
            out = put_int32(out, source.cells.type if source.category == FIELD else STRING)
    return out


cdef inline uint8_t member_kind(int number) noexcept nogil:
    return THRIFT_LIST if number == 3 or number == 6 else THRIFT_I32 if number == 7 else THRIFT_BYTES


cdef class Request:
    """Sizes a request, then writes it. It points into batches and names that its maker must hold."""

    cdef Tablet* tablets
    cdef Source* sources
    cdef Part* parts
    cdef Py_ssize_t count, source_count, part_count, size
    cdef bint table, aligned

    def __cinit__(self, Py_ssize_t tablets, Py_ssize_t sources, Py_ssize_t parts):
        self.tablets = <Tablet*>PyMem_Calloc(tablets, sizeof(Tablet))
        self.sources = <Source*>PyMem_Calloc(sources, sizeof(Source))
        self.parts = <Part*>PyMem_Calloc(parts, sizeof(Part))
        if self.tablets == NULL or self.sources == NULL or self.parts == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.tablets)
        PyMem_Free(self.sources)
        PyMem_Free(self.parts)

    cdef add_source(self, Column column, bytes name, int category, bint kept):
        self.sources[self.source_count] = Source(&column.cells, name, len(name), category, kept)
        self.source_count += 1

    cdef Tablet* add_tablet(self, Rows rows, Py_ssize_t first_source) noexcept:
        cdef Tablet* tablet = &self.tablets[self.count]
        tablet.rows, tablet.parts = rows, self.parts + self.part_count
        tablet.sources, tablet.source_count = self.sources + first_source, self.source_count - first_source
        self.count += 1
        self.part_count += tablet.source_count
        return tablet

    cdef add(self, Batch batch, tuple names):
        cdef Py_ssize_t first = self.source_count, index, labels = 0, tags = len(batch.devices.tag_names)
        cdef Tablet* tablet
        cdef Rows run = batch.view
        if self.table:
            labels = len(batch.devices.labels)
        if len(names) != self.table + labels + len(batch.columns):
            raise ValueError("need a name for the table and for each column")
        for index in range(labels):
            category = TAG if index < tags else ATTRIBUTE
            self.add_source(batch.devices.labels[index], names[1 + index], category, category == TAG)
        for index in range(len(batch.columns)):
            kept = batch.names[index] in batch.kept
            self.add_source(batch.columns[index], names[self.table + labels + index], FIELD, kept)
        if self.table:
            tablet = self.add_tablet(batch.view, first)
            tablet.target, tablet.target_size = <const uint8_t*>PyBytes_AS_STRING(names[0]), len(names[0])
            return
        cdef Column paths = batch.devices.labels[0]
        for index in range(batch.view.run_count):
            run.runs, run.run_count = batch.view.runs + index, 1
            tablet = self.add_tablet(run, first)
            tablet.target = cell_text(&paths.cells, run.runs.device, &tablet.target_size)

    cdef const char* method(self) noexcept nogil:
        return <const char*>"insertTablet" if self.count == 1 else <const char*>"insertTablets"

    cdef void measure(self) noexcept nogil:
        """Drops the tablets that have no field to send."""
        cdef Py_ssize_t index, total = self.count
        self.count = 0
        for index in range(total):
            measure(&self.tablets[index])
            if self.tablets[index].row_count:
                self.size += tablet_size(&self.tablets[index])
                self.tablets[self.count] = self.tablets[index]
                self.count += 1
        self.size += envelope_size(self.method()) + 6 * (FIELD_SIZE if self.count == 1 else LIST_SIZE)
        self.size += FIELD_SIZE + 1
        if self.table:
            self.size += FIELD_SIZE + 1 + LIST_SIZE + self.tablets.part_count

    cdef void write(self, uint8_t* out) noexcept nogil:
        cdef Py_ssize_t index
        cdef int number
        out = open_request(out, self.method(), self.size)
        for number in range(2, 8):
            if self.count == 1:
                out = put_field(out, member_kind(number), number)
            else:
                out = put_list(out, number, member_kind(number), self.count)
            for index in range(self.count):
                out = put_member(out, &self.tablets[index], number)
        out = put_flag(out, 8, self.aligned)
        if self.table:
            out = put_list(put_flag(out, 9, True), 10, THRIFT_BYTE, self.tablets.part_count)
            for index in range(self.tablets.part_count):
                out = put_byte(out, self.tablets.parts[index].source.category)
        close_request(out)


def encode_tablets(tuple batches not None, tuple names not None, Py_ssize_t limit):
    """One frame for one table batch, or for tree batches of equal alignment; empty if they hold no value.

    ``names`` has the encoded names of each batch: for a table its own, its tags' and its attributes',
    and then those of the fields. Returns None if the frame would exceed ``limit`` bytes.
    """
    cdef Py_ssize_t tablets = 0, sources = 0, parts = 0, cells = 0, count, width
    cdef Batch batch, first = batches[0]
    cdef bint table = first.devices.table is not None
    for batch in batches:
        if batch.aligned != first.aligned or (batch.devices.table is not None and len(batches) > 1):
            raise ValueError("these batches cannot share a request")
        count, width = 1 if table else batch.view.run_count, len(batch.columns) + len(batch.devices.labels)
        tablets, sources, parts = tablets + count, sources + width, parts + count * width
        cells += batch.rows * width
    cdef Request request = Request(tablets, sources, parts)
    request.table, request.aligned = table, first.aligned
    for batch, batch_names in zip(batches, names, strict=True):
        request.add(batch, batch_names)
    # Sizing is quick, and each return to a busy GIL can cost 5 ms.
    if cells < 64 * SHORT:
        request.measure()
    else:
        with nogil:
            request.measure()
    if not request.count:
        return b""
    if request.size > limit:
        return None
    frame = new_buffer(request.size)
    out = buffer_start(frame)
    if cells < 4 * SHORT:
        request.write(out)
    else:
        with nogil:
            request.write(out)
    return frame
