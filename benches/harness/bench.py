"""Times several ways of doing one job, in turns."""

import os
import time
from contextlib import nullcontext

from benches.harness import TINY, java, limit, official, sized
from benches.harness.results import FILES, IMPORT_DATA, JAVA, LIMIT, PYTHON, Goal, Timing
from benches.harness.run import Run
from tests.support.proxy import ProxyProcess

PEERS = {
    PYTHON: official.write,
    JAVA: java.write,
    LIMIT: limit.replay,
    FILES: limit.replay_files,
    IMPORT_DATA: java.import_data,
}
ROUNDS = int(os.environ.get("IOTPOOL_BENCH_ROUNDS") or sized(3, 1))
# A way gets no further turn once its turns, with their preparation, have taken this many seconds.
PATIENCE, PATIENCE_IF_HUGE = 0.8 * ROUNDS, 1.6 * ROUNDS
LARGE, HUGE = 200_000, 5_000_000  # points

_warm = set()


class Stopwatch:
    """pytest-benchmark's timer. It runs only while the first way of a benchmark is being timed."""

    seconds = 0.0

    @classmethod
    def read(cls):
        return cls.seconds


class Bench:
    """A way is a function of a `Run`. `write` and `compare` return ``{name of the way: Timing}``."""

    def __init__(self, benchmark, results, folder, open_store):
        self._benchmark = benchmark
        self.results = results
        self._folder = folder
        self._open_store = open_store
        self._must_clear = False

    def close(self):
        if self._must_clear:
            self._open_store().clear()

    def write(self, work, ways, *, peers=(PYTHON, JAVA, LIMIT), rounds=None, warm_up=True):
        """Times ways of writing ``run.work`` to ``run.target``, and checks what each stored.

        The series exist beforehand, unless making them is part of the work.
        """
        store = self._open_store()
        primed = not work.new_series
        title = work.title if primed else f"{work.title}, new series"
        ways = ways | {name: PEERS[name] for name in peers}
        self._must_clear |= work.points >= LARGE or not primed
        checked = set()  # A peer is checked once, and our ways at every turn.

        with ProxyProcess(store.url, **work.link) if work.link else nullcontext(store) as route:

            def turn(way, work=work):
                run = Run(self._folder, store, work, route.url)
                if primed:
                    run.prime()
                way(run)
                if way not in PEERS.values() or (way, work) not in checked:
                    store.check(work, run.target)
                    checked.add((way, work))
                return run.sample

            warm_up_work = work.head(max(1, work.rows // 10))
            for name, way in ways.items():
                code_path = (name, work.model, work.tags, bool(work.list_rows), work.aligned)
                if warm_up and not TINY and code_path not in _warm and name != IMPORT_DATA:
                    turn(way, warm_up_work)
                    _warm.add(code_path)
            patience = PATIENCE_IF_HUGE if work.points >= HUGE else PATIENCE
            return self._take_turns(title, work.points, "point", ways, turn, rounds or ROUNDS, patience)

    def compare(self, title, ways, *, count, unit, rounds=None, warm_up=True, server=False):
        """Times ways of doing ``count`` of ``unit``. Each way asserts for itself that it did the job.

        With ``server``, the server's CPU is measured too.
        """

        def turn(way):
            run = Run(self._folder, self._open_store() if server else None)
            way(run)
            return run.sample

        if warm_up and not TINY:
            for way in ways.values():
                turn(way)
        return self._take_turns(title, count, unit, ways, turn, rounds or ROUNDS, PATIENCE)

    def place(self, work):
        """A `Run` whose ``target`` has the work's series, for what does not fit `write`."""
        run = Run(self._folder, self._open_store(), work)
        run.prime()
        return run

    def check(self, run):
        """Asserts that ``run.work`` is stored at ``run.target``."""
        self._open_store().check(run.work, run.target)

    def load(self, work):
        """A `Run` whose ``target`` holds the work and nothing else, on disk, for queries to read."""
        run = Run(self._folder, self._open_store(), work)
        limit.replay(run)
        return run

    def goal(self, title, value, *, at_least=None, at_most=None):
        """Prints a ratio and its goal when the run ends. A miss fails nothing."""
        self.results.goals.append(Goal(title, value, at_least, at_most))

    def _take_turns(self, title, count, unit, ways, turn, rounds, patience):
        timings = {name: Timing(title, name, count, unit) for name in ways}
        spent = dict.fromkeys(ways, 0.0)
        order = list(ways)
        first = timings[order[0]]

        def one_round():
            for name in order:
                if spent[name] < patience and not _has_had_enough(timings, name):
                    start = time.monotonic()
                    sample = turn(ways[name])
                    assert sample, f"{name} timed nothing"
                    timings[name].samples.append(sample)
                    spent[name] += time.monotonic() - start
            Stopwatch.seconds += first.samples[-1].acknowledged
            order.reverse()

        if self._benchmark.stats is None:
            self._benchmark.pedantic(one_round, rounds=rounds)
        else:  # pytest-benchmark records one job for each test
            for _ in range(rounds):
                one_round()
        self.results.timings += timings.values()
        return timings


def _has_had_enough(timings, name):
    """No ratio is taken from a limit, or from the official Python client once it is far behind Java."""
    turns = len(timings[name].samples)
    if name == PYTHON and turns and JAVA in timings and timings[JAVA].samples:
        return timings[name].seconds > 1.3 * timings[JAVA].seconds
    return name in (LIMIT, FILES) and turns >= max(ROUNDS - 1, 1)
