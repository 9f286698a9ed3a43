"""Random sequences of every way of writing must leave the server equal to a dict, after each step.

IOTPOOL_TEST_SEQUENCES=1000 plays that many, half in each model. The seed of a failing one is in its message.
"""

import os
import random
from contextlib import closing

import pyarrow as pa
import pyarrow.csv
import pytest
from iotdb.Session import Session
from iotdb.table_session import TableSession, TableSessionConfig

from iotpool import RowRecord, SessionPool, Tablet
from iotpool.importer import import_files
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name

SEQUENCES = int(os.environ.get("IOTPOOL_TEST_SEQUENCES", "8"))
STEPS = 14
SEQUENCES_A_DATABASE = 25
TIMES = [1_600_000_000_000 + 1000 * second for second in range(4)]
FIELDS = {"a": pa.float64(), "b": pa.float64(), "c": pa.string()}
# More than eight devices are asked about in another way than a few.
FLEETS = [["d0"], ["d0", "d1"], [f"d{number}" for number in range(10)]]


class Game:
    """One sequence. A row is a device, a time and some fields. ``expected`` has each point's value."""

    def __init__(self, seed, pool, proxy, database, folder):
        self.random, self.pool, self.proxy, self.folder = random.Random(seed), pool, proxy, folder
        self.database, self.is_table = database, not database.startswith("root.")
        self.target = f"t{seed}" if self.is_table else f"{database}.t{seed}"
        self.devices = self.random.choice(FLEETS)
        self.expected, self.history = {}, []

    def step(self):
        others = [self.flush] * 5 + [self.delete, self.delete, self.cut_the_link]
        if self.expected and self.random.random() < 0.35:
            action = self.random.choice(others)
            self.history.append(action.__name__)
            action()
            return
        way = self.random.choice(WAYS)
        names = self.random.sample(list(FIELDS), self.random.choice([1, 1, 2, 3]))
        rows = [self.row(names) for _ in range(self.random.choice([1, 4, 6]) * len(self.devices))]
        rows.append(self.row(names, nulls=0))
        self.history.append(f"{way.__name__} {rows}")
        way(self, rows)
        for device, time, fields in rows:
            self.expected |= {(device, time, name): v for name, v in fields.items() if v is not None}

    def row(self, names, nulls=0.25):
        def value(name):
            number = self.random.randrange(10**6)
            return None if self.random.random() < nulls else f"v{number}" if name == "c" else number + 0.5

        fields = {name: value(name) for name in names}
        return self.random.choice(self.devices), self.random.choice(TIMES), fields

    def flush(self):
        self.pool.execute(f"FLUSH {self.database}")

    def cut_the_link(self):
        self.proxy.cut()

    def delete(self):
        """Deletes a row or, in the tree, perhaps only one of its values."""
        device, time, name = self.random.choice(sorted(self.expected))
        names = FIELDS if self.is_table or self.random.random() < 0.5 else [name]
        if self.is_table:
            sql = f"DELETE FROM {self.target} WHERE k = '{device}' AND time = {time}"
        else:
            series = ", ".join(f"{self.target}.{device}.{name}" for name in names)
            sql = f"DELETE FROM {series} WHERE time = {time}"
        self.history.append(sql)
        self.pool.query("SHOW DATABASES").close()  # A statement is not sent again over a link that was cut.
        self.pool.execute(sql)
        for name in names:
            self.expected.pop((device, time, name), None)

    def records(self, rows):
        return [(self.target, RowRecord(time, fields, tags={"k": device})) for device, time, fields in rows]

    def tablet(self, rows):
        frame = self.frame(rows)
        columns = {name: frame[name] for name in frame.column_names[2:]}
        return Tablet(self.target, frame["time"], columns, tags={"k": frame["k"]})

    def frame(self, rows):
        schema = {"time": pa.int64(), "k": pa.string()} | {name: FIELDS[name] for name in rows[0][2]}
        dicts = [{"time": time, "k": device, **fields} for device, time, fields in rows]
        return pa.Table.from_pylist(dicts, pa.schema(schema))

    def read(self, official):
        """All columns in one query."""
        sql = f"SELECT * FROM {self.target}" + ("" if self.is_table else ".* ALIGN BY DEVICE")
        frame = official.execute_query_statement(sql).todf()
        stored = {}
        for row in frame.astype(object).where(frame.notna(), None).to_dict("records"):
            if self.is_table:
                device, time = row["k"], int(row["time"].timestamp() * 1000)
            else:
                device, time = row["Device"].rpartition(".")[2], row["Time"]
            stored |= {(device, time, name): row[name] for name in FIELDS if row.get(name) is not None}
        return stored


def one_by_one(game, rows):
    for target, record in game.records(rows):
        game.pool.insert_record(target, record)


def as_records(game, rows):
    game.pool.insert_records(game.records(rows))


def as_tablet(game, rows):
    game.pool.insert_tablet(game.tablet(rows))


def as_a_tablet_for_each_field(game, rows):
    narrow = [[(device, time, {name: fields[name]}) for device, time, fields in rows] for name in rows[0][2]]
    game.pool.insert_tablets(map(game.tablet, narrow))


def in_a_session(game, rows):
    with game.pool.session() as session:
        session.insert_records(game.records(rows))


def by_a_writer(game, rows):
    with game.pool.writer() as writer:
        for device, time, fields in rows:
            writer.write(game.target, time, fields, tags={"k": device})


def by_appenders(game, rows):
    with game.pool.writer() as writer:
        for device, time, fields in rows:
            writer.appender(game.target, list(fields), tags={"k": device})(time, list(fields.values()))


def as_frame(game, rows, method="auto"):
    game.pool.write_frame(game.frame(rows), game.target, tags="k", duplicates="last", method=method)


def as_tsfile(game, rows):
    as_frame(game, rows, "tsfile")


def by_another_pools_import(game, rows):
    path = game.folder / "rows.csv"
    pyarrow.csv.write_csv(game.frame(rows), path)
    method = game.random.choice(["auto", "tsfile"])
    with SessionPool(game.proxy.url, database=game.database if game.is_table else None) as pool:
        import_files(pool, path, game.target, time="time", tags=["k"], duplicates="last", method=method)


WAYS = [one_by_one, as_records, as_tablet, as_a_tablet_for_each_field, in_a_session, by_a_writer]
WAYS += [by_appenders, as_frame, as_tsfile, as_tsfile, by_another_pools_import]


def open_official_session(url, database):
    if database:
        return TableSession(TableSessionConfig([url], "root", "root", database=database))
    session = Session(*url.split(":"))
    session.open()
    return session


@pytest.mark.parametrize("model", ["tree", "table"])
@pytest.mark.parametrize("first", range(0, SEQUENCES // 2, SEQUENCES_A_DATABASE))
def test_the_server_always_shows_what_a_dict_does(iotdb_server, tmp_path, model, first):
    name = fresh_name("games")
    tables, database = (name, name) if model == "table" else (None, f"root.{name}")
    with SessionPool(iotdb_server.url, database=tables) as direct, Proxy(iotdb_server.url) as proxy:
        direct.execute(f"CREATE DATABASE {database}")
        try:
            with (
                SessionPool(proxy.url, database=tables, pool_size=2) as pool,
                closing(open_official_session(iotdb_server.url, tables)) as official,
            ):
                for seed in range(first, min(first + SEQUENCES_A_DATABASE, SEQUENCES // 2)):
                    game = Game(2 * seed + (model == "table"), pool, proxy, database, tmp_path)
                    for _ in range(STEPS):
                        game.step()
                        assert game.read(official) == game.expected, "\n".join([game.target, *game.history])
        finally:
            direct.execute(f"DROP DATABASE {database}")
