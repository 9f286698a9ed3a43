"""Numbers the devices of a `RowLog`, and their groups.

A field has one type within a group: one tree device, or a table's devices that have the same tag and
attribute names.
"""

cimport cython

from iotpool._core.common.memory cimport allocate
from iotpool._core.rows.rowlog cimport device_of, next_head

from iotpool._core.columns.batch import Devices


@cython.final
cdef class DeviceIndex:
    """Devices and groups by number. ``labels`` has each group's table, tag names and attribute names."""

    def __cinit__(self, RowLog log not None, bint table):
        cdef Py_ssize_t number
        cdef dict numbers = {}
        self.blocks = []
        self.device_of_origin = <int32_t*>allocate(self.blocks, len(log.origins), 4)
        self.keys = []
        for number, origin in enumerate(log.origins):
            device = numbers.setdefault(device_of(origin) if table else origin[0], len(numbers))
            self.device_of_origin[number] = device
            if device == len(self.keys):
                self.keys.append(origin if table else origin[0])
        self.group_of_device = <int32_t*>allocate(self.blocks, len(numbers), 4)
        self.local_numbers = <int32_t*>allocate(self.blocks, len(numbers), 4)
        if table:
            self.find_last_attributes(log)
            self.group_table_devices()
        else:
            self.labels = [None] * len(numbers)
            for number in range(len(numbers)):
                self.group_of_device[number] = number

    cdef find_last_attributes(self, RowLog log):
        """An attribute's last value wins, whatever its time."""
        cdef list origins = log.origins
        cdef Head* head = <Head*>log.data
        cdef Py_ssize_t row, number
        last_rows = <int32_t*>allocate(self.blocks, len(origins), 4)
        for row in range(log.rows):
            last_rows[head.origin] = row
            head = next_head(head)
        self.attributes = [{} for _ in self.keys]
        given = [(last_rows[number], number) for number in range(len(origins)) if origins[number][2]]
        for _, number in sorted(given):
            known = self.attributes[self.device_of_origin[number]]
            known.update([pair for pair in origins[number][2] if pair[1] is not None])

    cdef group_table_devices(self):
        cdef Py_ssize_t device
        cdef dict numbers = {}
        self.labels = []
        for device, (table, tags, _) in enumerate(self.keys):
            present = frozenset([name for name, text in tags if text is not None])
            group = numbers.setdefault((table, present, frozenset(self.attributes[device])), len(numbers))
            self.group_of_device[device] = group
            if group == len(self.labels):
                self.labels.append((table, tuple([name for name, _ in tags]), tuple(self.attributes[device])))

    cdef object describe(self, int32_t* devices, Py_ssize_t rows, object labels):
        """The `Devices` of some rows, whose device numbers it changes to positions in that."""
        cdef Py_ssize_t row, device
        cdef list members = []
        for row in range(rows):
            device = devices[row]
            if not self.local_numbers[device]:
                members.append(device)
                self.local_numbers[device] = len(members)
            devices[row] = self.local_numbers[device] - 1
        for device in members:
            self.local_numbers[device] = 0
        if labels is None:
            return Devices(None, [self.keys[device] for device in members])
        table, tag_names, attribute_names = labels
        keys = [tuple(map(dict(self.keys[device][1]).get, tag_names)) for device in members]
        attributes = {name: [self.attributes[device][name] for device in members] for name in attribute_names}
        return Devices(table, keys, tag_names, attributes)
