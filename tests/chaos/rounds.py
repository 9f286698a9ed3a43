"""A round: all streams write through faults and the server's troubles, and then every row is checked."""

import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random

from iotpool import RowRecord, SessionPool
from iotpool.query.statements import execute
from tests.chaos.faults import Saboteur, watching_exchanges
from tests.chaos.ledger import START, Fate
from tests.chaos.streams import FLUSHED, SLACK, STREAMS, UNFLUSHED, WriterWithoutLog
from tests.support.mock_server import wait_for
from tests.support.users import new_user

CONTROL = WriterWithoutLog.__name__
_PATIENCE = 120
_RIGHTS = {  # on the tree, and on tables
    "may not flush": ("WRITE_DATA, WRITE_SCHEMA", "CREATE, ALTER, INSERT, SELECT"),
    "may not read": (None, "CREATE, ALTER, INSERT"),
}


@dataclass
class Totals:
    faults: Counter = field(default_factory=Counter)
    events: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)
    findings: dict = field(default_factory=lambda: defaultdict(Counter))
    broken: list = field(default_factory=list)
    worst_overrun: float = 0.0

    def __str__(self):
        lines = [f"{self.faults.total():,} faults: {dict(self.faults)}", f"server: {dict(self.events)}"]
        lines += [f"{name}: {dict(+findings)}" for name, findings in self.findings.items()]
        lines += [
            f"errors raised: {dict(self.errors)}",
            f"latest past a deadline: {self.worst_overrun:.2f} s",
        ]
        return "\n".join([*lines, f"{len(self.broken):,} broken promises", *self.broken[:30]])


class Round:
    """``events`` name methods of this class, which strike the server in turn, ``calm`` seconds apart."""

    def __init__(self, server, folder, seed, events, calm=3.0):
        self.url, self.folder, self.stop = server.url, folder, threading.Event()
        self._server, self._seed, self._events, self._calm = server, seed, events, calm
        self._random = Random(seed)

    def run(self, totals):
        with ExitStack() as stack:
            self.exchanges = stack.enter_context(watching_exchanges())
            options = {"pool_size": 1, "wait_timeout": _PATIENCE, "reconnect_interval": 0.2, "durable": False}
            self._tree = stack.enter_context(SessionPool(self.url, **options))
            self._tables = stack.enter_context(SessionPool(self.url, database=FLUSHED, **options))
            self._others = stack.enter_context(SessionPool(self.url, database=UNFLUSHED, **options))
            self.logins = {name: self._user(stack, *rights) for name, rights in _RIGHTS.items()}
            kinds = (*STREAMS, WriterWithoutLog)
            self._streams = [kind(self, self._random.random()) for kind in kinds]
            for stream in self._streams:
                stack.enter_context(stream.proxy)
            self._play(totals)
            for stream in self._streams:
                self._check(stream, totals)

    def _user(self, stack, on_tree, on_tables):
        login = stack.enter_context(new_user(self._tree))
        if on_tree:
            self._tree.execute(f"GRANT {on_tree} ON root.{UNFLUSHED}.** TO USER {login['username']}")
        self._tables.execute(f"GRANT {on_tables} ON DATABASE {UNFLUSHED} TO USER {login['username']}")
        return login

    def _play(self, totals):
        saboteurs = [
            Saboteur(stream.proxy, stream.exchanges, Random(self._random.random()), self.stop)
            for stream in self._streams
            if stream.is_struck
        ]
        with ThreadPoolExecutor(len(self._streams) + len(saboteurs)) as threads:
            try:
                writing = [threads.submit(stream.run) for stream in self._streams]
                striking = [threads.submit(saboteur.run) for saboteur in saboteurs]
                self._await_progress(writing)
                for event in self._events:
                    time.sleep(self._random.uniform(0.5, 1.5) * self._calm)
                    self._edit(totals.events)
                    getattr(self, event)(totals.events)
                self._await_progress(writing)
                time.sleep(self._calm)
            finally:
                self.stop.set()
        for error in filter(None, [job.exception() for job in writing + striking]):
            totals.broken.append(f"seed {self._seed}: {''.join(traceback.format_exception(error))}")
        for saboteur in saboteurs:
            totals.faults += saboteur.struck

    def _await_progress(self, jobs):
        """Until every stream has had a row acknowledged, so that none passes by writing nothing."""
        before = [stream.progress() for stream in self._streams]
        for stream, count in zip(self._streams, before, strict=True):
            wait_for(lambda: stream.progress() > count or any(job.done() for job in jobs), _PATIENCE)  # noqa: B023

    def read_only(self, counts):
        self._execute(self._tree, "SET SYSTEM TO READONLY")
        try:
            time.sleep(self._random.uniform(0.3, 1) * self._calm)
        finally:
            self._execute(self._tree, "SET SYSTEM TO RUNNING")
        counts["read-only spells"] += 1

    def restart(self, counts):
        self._server.nodes[0].stop()
        self._server.start()
        counts["clean restarts"] += 1

    def kill(self, counts, victim=None):
        time.sleep(self._random.random())
        control = self._streams[-1]
        stored = control.progress()
        wait_for(lambda: control.progress() > stored, _PATIENCE)
        self._crash(counts, victim or self._server.nodes[0])

    def kill_both_nodes(self, counts):
        self.kill(counts, self._server)

    def kill_twice(self, counts):
        """The second falls among the recoveries."""
        self.kill(counts)
        time.sleep(self._random.uniform(0, 2))
        self._crash(counts, self._server.nodes[0])

    def _crash(self, counts, victim):
        victim.kill()
        self._server.start()
        counts["kills"] += 1

    def _edit(self, counts):
        """Another client corrects one row of each stream and deletes another, for good."""
        for stream in self._streams:
            if stream.may_be_edited and len(rows := stream.rows_to_edit()) > 1:
                pool = {None: self._tree, FLUSHED: self._tables, UNFLUSHED: self._others}[stream.database]
                correction, deletion = (
                    stream.ledger.enter(row.device, row.time) for row in self._random.sample(rows, 2)
                )
                pool.insert_record(stream.target, stream.record(correction))
                source = f"{stream.target} WHERE id = '{deletion.device}' AND"
                if not stream.database:
                    source = f"{stream.target}.{deletion.device}.* WHERE"
                self._execute(pool, f"DELETE FROM {source} time = {deletion.time}")
                correction.fate, deletion.fate = Fate.KEPT, Fate.DELETED
                counts.update(["corrections", "deletions"])
        self._execute(self._tree, "FLUSH")

    def _execute(self, pool, sql):
        execute(pool.client.executor, sql, resend=True)

    def _check(self, stream, totals):
        for number in stream.doubtful:
            stream.ledger.by_number[number].fate = Fate.REPORTED
        stored = stream.read(self._tables if stream.database else self._tree)
        findings, broken = stream.ledger.check(stored, stream.exchanges.may_land_late)
        broken += [f"an error for no fault of its rows: {error!r}" for error in stream.unexpected]
        overrun = max(stream.worst_overrun, stream.exchanges.worst_overrun)
        if overrun > SLACK:
            broken.append(f"a call outlived its deadline by {overrun:.0f} s")
        if stream.name != CONTROL:
            place = f"seed {self._seed}, {stream.name}, {stream.target}"
            totals.broken += [f"{place}: {each}" for each in broken]
        totals.findings[stream.name].update(findings, replayed=stream.replayed, doubtful=len(stream.doubtful))
        totals.errors += stream.errors
        totals.worst_overrun = max(totals.worst_overrun, overrun)


def prepare(server):
    """Makes the databases and their regions, which takes a new server longer than a stream would wait."""
    for name in (FLUSHED, UNFLUSHED):
        for database, target in ((None, f"root.{name}.first"), (name, "first")):
            with SessionPool(server.url, database=database, pool_size=1) as pool:
                pool.insert_record(target, RowRecord(START, {"v": 1.0}))
