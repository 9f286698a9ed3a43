"""One turn of one way of doing a job."""

import gc
import subprocess
import threading
import time
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import iotpool
from benches.harness import meters


class Run:
    """A way gets a `Run`, prepares what it likes, and does the job inside `timed` or by `command`."""

    def __init__(self, folder, store=None, work=None, url=None):
        self.folder = folder
        self.work = work
        self.sample = None
        self._store = store
        self._command_memory = None
        if work:
            self.url = url or store.url
            self.target = store.fresh_target(work.model)
            self.database = store.database("table") if work.model == "table" else None

    @property
    def paths(self):
        """The tree model's path for each of the work's devices."""
        return [".".join((self.target, *key)) for key in self.work.devices[0]]

    @property
    def destinations(self):
        """``(target, tags)`` for each of the work's devices, as either model takes them most directly."""
        if self.work.model == "tree":
            return [(path, None) for path in self.paths]
        return [(self.target, dict(zip(self.work.tags, key, strict=True))) for key in self.work.devices[0]]

    @property
    def rows(self):
        """``(target, time, fields, tags)`` for each row."""
        places = self.destinations
        return [
            (places[device][0], time, fields, places[device][1]) for device, time, fields in self.work.dicts
        ]

    def prime(self):
        """Makes the work's series at ``target``."""
        self._store.prime(self.work, self.target)

    def pool(self, kind=iotpool.SessionPool, **options):
        direct = self.url == self._store.url  # discovery would find the way around a proxy
        return kind(self.url, database=self.database, discover=direct, **options)

    def csv(self):
        """Writes the work as a file that both importers read, and returns its path."""
        work = self.work
        table = work.table.set_column(0, "time", pa.array(work.times))
        if work.model == "tree":
            fields = table.drop_columns(["time", *work.tags])
            if work.tags:
                fields = fields.add_column(0, "Device", pc.take(self.paths, work.devices[1]))
            else:
                fields = fields.rename_columns([f"{self.target}.{name}" for name in work.fields])
            table = fields.add_column(0, "Time", table["time"])
        path = self.folder / "work.csv"
        with path.open("wb") as file:
            file.write(f"{','.join(table.column_names)}\n".encode())
            pyarrow.csv.write_csv(
                table, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
            )
        return path

    @contextmanager
    def timed(self, *, client_pid=None):
        """Times the block. For a work, a FLUSH follows, and counts towards the time until on disk."""
        server_pid = self._store and self._store.pid
        client_cpu = (lambda: meters.cpu_seconds(client_pid)) if client_pid else meters.own_cpu_seconds
        gc.freeze()  # the collector must not charge a way for our prepared rows
        try:
            memory, traffic = meters.reset_peak_memory(), meters.loopback_bytes()
            server_cpu = server_pid and meters.cpu_seconds(server_pid)
            cpu, start = client_cpu(), time.perf_counter()
            yield
            sample = meters.Sample(time.perf_counter() - start, client_cpu() - cpu)
        finally:
            gc.unfreeze()
        sample.traffic = meters.loopback_bytes() - traffic
        if memory and not client_pid:
            sample.memory = self._command_memory or meters.peak_memory() - memory
        if self.work:
            if self.work.link:
                sample.traffic //= 2  # it crossed loopback to the proxy, and again from it
            flush_start = time.perf_counter()
            self._store.flush(self.work.model)
            sample.on_disk = sample.acknowledged + time.perf_counter() - flush_start
        if server_pid:
            sample.server_cpu = meters.cpu_seconds(server_pid) - server_cpu
        self.sample = sample

    def command(self, *arguments):
        """Times a whole process, which must succeed, and returns its output."""
        finished = threading.Event()

        def watch_memory(pid):
            while not finished.wait(0.01):
                self._command_memory = meters.peak_memory(pid) or self._command_memory

        with self.timed():
            process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True)
            threading.Thread(target=watch_memory, args=[process.pid]).start()
            try:
                output = process.communicate()[0]
            finally:
                finished.set()
                process.kill()
            assert process.returncode == 0, output
        return output
