"""The server's side of a benchmark: databases, fresh targets, and reading back."""

import math
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.compute as pc

from benches.harness import meters, official, works
from benches.harness.works import MODELS, START
from tests.support.servers import fresh_name

CHECKED_FIELDS = 16
CHECKED_DEVICES = 1000  # The server runs out of memory when it plans a query over a vast tree.


class Store:
    """Talks to the server through the official client, so that no fault of ours can hide itself."""

    def __init__(self, url):
        self.url = url
        self.pid = meters.listening_process(int(url.rsplit(":", 1)[1]))
        self._stack = ExitStack()
        self._sessions = {model: self._stack.enter_context(official.connect(url, model)) for model in MODELS}
        self._databases = {}

    def close(self):
        with self._stack:
            for model, database in self._databases.items():
                self._execute(model, f"drop database {database}")

    def clear(self):
        """Deletes what was written, so that later benchmarks do not pay for compacting it.

        The databases stay. A dropped one's regions are removed later, and each holds up inserts for a second.
        """
        if "table" in self._databases:
            with self._sessions["table"].execute_query_statement("show tables") as result:
                tables = result.todf()["TableName"].tolist()
            for table in tables:
                self._execute("table", f"drop table {table}")
        if (tree := self._databases.get("tree")) and self._ask("tree", f"count timeseries {tree}.**") != [0]:
            self._execute("tree", f"delete timeseries {tree}.**")

    def database(self, model):
        if model not in self._databases:
            name = fresh_name("root.bench" if model == "tree" else "bench")
            self._execute(model, f"create database {name}")
            if model == "table":
                self._execute(model, f"use {name}")
            self._databases[model] = name
            self.prime(works.get("fleet", model, 200), self.fresh_target(model))  # makes its regions
        return self._databases[model]

    def fresh_target(self, model):
        database = self.database(model)
        return f"{database}.{fresh_name('t')}" if model == "tree" else fresh_name("t")

    def prime(self, work, target):
        """Creates the series and their regions, as a server in use would have them."""
        primer = work.primer()
        official.write_frame(self._sessions[work.model], target, primer, primer.frame)
        self.flush(work.model)

    def flush(self, model):
        self._execute(model, f"flush {self.database(model)}")

    def check(self, work, target):
        """Compares the stored count and sum of each field, or of a spread of them, with the work's."""
        table, source = work.table, target if work.model == "table" else target + ".*" * len(work.tags)
        if work.model == "tree" and len(work.devices[0]) > CHECKED_DEVICES:
            assert self._ask(work.model, f"count timeseries {source}.*") == [work.primer().points]
            sites = pc.unique(table["site"])[:: math.ceil(len(work.devices[0]) / CHECKED_DEVICES)]
            table = table.filter(pc.is_in(table["site"], sites))
            source = ", ".join(f"{target}.{site}.*" for site in sites.to_pylist())
        names = work.fields[:: math.ceil(len(work.fields) / CHECKED_FIELDS)]
        expected = {("count", name): pc.count(table[name]).as_py() for name in names} | {
            ("sum", name): pc.sum(table[name]).as_py() or 0
            for name in names
            if table[name].type in (pa.int64(), pa.float64())
        }
        by_device = " align by device" if work.model == "tree" else ""
        selected = ", ".join(f"{function}({name})" for function, name in expected)
        stored = self._ask(work.model, f"select {selected} from {source} where time >= {START}{by_device}")
        for ((function, name), wanted), found in zip(expected.items(), stored, strict=True):
            assert math.isclose(found, wanted, rel_tol=1e-9), f"{function}({name}) is {found}, not {wanted}"

    def _ask(self, model, sql):
        """Each column's total over all devices."""
        with self._sessions[model].execute_query_statement(sql, 600_000) as result:
            return result.todf().drop(columns="Device", errors="ignore").fillna(0).sum().tolist()

    def _execute(self, model, sql):
        self._sessions[model].execute_non_query_statement(sql)
