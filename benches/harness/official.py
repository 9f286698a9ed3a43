"""The official Python client: as a peer, and as the independent reader of what everybody wrote."""

from contextlib import closing

import numpy as np
import pyarrow as pa
from iotdb.Session import Session
from iotdb.utils.BitMap import BitMap
from iotdb.utils.IoTDBConstants import TSDataType
from iotdb.utils.NumpyTablet import NumpyTablet
from iotdb.utils.Tablet import ColumnType

TYPES = {
    pa.bool_(): TSDataType.BOOLEAN,
    pa.int64(): TSDataType.INT64,
    pa.float64(): TSDataType.DOUBLE,
    pa.string(): TSDataType.STRING,
}
REQUEST_BYTES = 5_500_000  # some 50,000 rows of the five shapes


def connect(url, model="tree", database=None):
    host, port = url.rsplit(":", 1)
    session = Session(host, port, zone_id="UTC", enable_redirection=False)
    session.sql_dialect, session.database = model, database
    session.open()
    return closing(session)


def field_types(work):
    return [TYPES[work.table[name].type] for name in work.fields]


def write(run):
    """Writes a work in the fastest way that we found for it."""
    with connect(run.url, run.work.model, run.database) as session:
        if run.work.list_rows:
            records = run.work.records
            with run.timed():
                (_write_records if run.work.model == "tree" else _write_table_rows)(session, run, records)
        else:
            frame = run.work.frame
            with run.timed():
                write_frame(session, run.target, run.work, frame)


def _write_records(session, run, records):
    paths, names, types = run.paths, run.work.fields, field_types(run.work)
    for start in range(0, len(records), run.work.list_rows):
        devices, times, values = zip(*records[start : start + run.work.list_rows], strict=True)
        count = len(times)
        session.insert_aligned_records(
            [paths[device] for device in devices], list(times), [names] * count, [types] * count, list(values)
        )


def _write_table_rows(session, run, records):
    """The table model has no records, so each list becomes a tablet."""
    work, keys = run.work, np.array(run.work.devices[0], object)
    names, types, roles = _columns(work, work.tags)
    for start in range(0, len(records), run.work.list_rows):
        devices, times, values = zip(*records[start : start + run.work.list_rows], strict=True)
        columns = [*keys[list(devices)].T, *np.array(values).T]
        tablet = NumpyTablet(run.target, names, types, columns, np.array(times), column_types=roles)
        session.insert_relational_tablet(tablet)


def _columns(work, tags):
    types = [TSDataType.STRING] * len(tags) + field_types(work)
    return [*tags, *work.fields], types, [ColumnType.TAG] * len(tags) + [ColumnType.FIELD] * len(work.fields)


def request_rows(work):
    return max(1, min(work.rows, REQUEST_BYTES * work.rows // work.table.nbytes))


def tablet_maker(work, frame):
    """A function that makes a `NumpyTablet` of some rows, with null bitmaps packed by NumPy."""
    names, types, roles = _columns(work, work.tags if work.model == "table" else ())
    columns = [_values_and_nulls(frame[name]) for name in names]

    def make(target, rows, times):
        values = [column[rows] for column, _ in columns]
        bitmaps = [None if nulls is None else _bitmap(nulls[rows]) for _, nulls in columns]
        return NumpyTablet(target, names, types, values, times, bitmaps, roles)

    return make


def write_frame(session, target, work, frame):
    """Sends tablets of one device each, which the server takes fastest."""
    times = frame["time"].to_numpy("datetime64[ms]").view(np.int64)
    everything = {(): np.arange(len(frame))}
    groups = frame.groupby(list(work.tags), sort=False).indices if work.tags else everything
    # The table model takes one tablet a request, so small devices, or distant servers, go better mixed.
    if work.model == "table" and (len(frame) < 200 * len(groups) or work.link):
        groups = everything
    make_tablet, limit = tablet_maker(work, frame), request_rows(work)
    insert_tablets = session.insert_aligned_tablets if work.aligned else session.insert_tablets
    waiting, waiting_rows = [], 0
    for key, device_rows in groups.items():
        for rows in _in_time_order(device_rows, times, limit):
            if work.model == "table":
                session.insert_relational_tablet(make_tablet(target, rows, times[rows]))
                continue
            waiting.append(make_tablet(".".join((target, *key)), rows, times[rows]))
            waiting_rows += waiting[-1].get_row_number()
            if waiting_rows >= limit:
                insert_tablets(waiting)
                waiting, waiting_rows = [], 0
    if waiting:
        insert_tablets(waiting)


def _in_time_order(rows, times, count):
    """Yields ``count`` rows at a time; as a slice, which copies nothing, where they are neighbours."""
    if (np.diff(times[rows]) < 0).any():
        rows = rows[times[rows].argsort()]
    elif rows[-1] - rows[0] + 1 == len(rows):
        yield from (slice(start, min(start + count, rows[-1] + 1)) for start in rows[::count])
        return
    yield from (rows[start : start + count] for start in range(0, len(rows), count))


def _values_and_nulls(series):
    return series.to_numpy(), series.isna().to_numpy() if series.hasnans else None


def _bitmap(nulls):
    bitmap = BitMap(len(nulls))
    bitmap.bits = [*np.packbits(nulls, bitorder="little").tolist(), 0]
    return bitmap
