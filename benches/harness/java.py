"""The peers that run on a JVM: the official Java client, and the official importer."""

import os
import subprocess
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benches.harness import official
from iotpool.local import jars
from iotpool.local.jvm import find_java

HERE = Path(__file__).parent
NULL = np.iinfo(np.int64).max


@cache
def _java():
    class_path = os.pathsep.join(map(str, jars.fetch(HERE / "iotdb-cli.txt")))
    logging = [f"-Dlogback.configurationFile={jars.PINS.with_name('logback.xml')}", "-Diotpool.log=OFF"]
    return [find_java(), "-Dfile.encoding=UTF-8", *logging, "-cp", class_path]


@cache
def _driver():
    """Ends when its input does, so with us."""
    command = [*_java(), "-Xms2G", "-Xmx3G", HERE / "Driver.java"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def write(run):
    _describe_job(run)
    _ask(run.folder, "ready")
    with run.timed(client_pid=_driver().pid):
        _ask("go", "done")
    _ask("close", "closed")


def import_data(run):
    host, port = run.url.split(":")
    options = ["-ft", "csv", "-h", host, "-p", port, "-u", "root", "-pw", "root", "-tz", "+00:00"]
    if run.work.model == "table":
        options += ["-sql_dialect", "table", "-db", run.database, "-table", run.target]
    main = "org.apache.iotdb.tool.data.ImportData"
    run.command(*_java(), f"-DIOTDB_HOME={run.folder}", main, *options, "-s", run.csv())


def _ask(question, expected):
    print(question, file=_driver().stdin)
    if (answer := _driver().stdout.readline().strip()) != expected:
        _driver().communicate()
        _driver.cache_clear()
        raise RuntimeError(f"the Java driver failed: {answer}")


def _describe_job(run):
    """Writes the lines that `Driver` reads."""
    work = run.work
    cells, texts = _cells(work, run.folder)
    method = "records" if work.list_rows and work.model == "tree" else work.model
    request_rows = work.list_rows or official.request_rows(work)
    job = [method, run.url, run.database, run.target, request_rows, bool(work.list_rows), work.aligned, cells]
    types = [kind.name for kind in official.field_types(work)]
    lines = [map(str, job), work.tags, work.fields, types, texts, *work.devices[0]]
    (run.folder / "job.txt").write_text("".join("\t".join(line) + "\n" for line in lines), "utf-8")


@lru_cache(maxsize=1)
def _cells(work, folder):
    """A file with the work as columns of 64-bit numbers, and the texts for which some of those stand."""
    texts, columns = [], [work.times, work.devices[1]]
    for name in work.fields:
        column = work.table[name].combine_chunks()
        if column.type == pa.string():
            encoded = column.dictionary_encode()
            column = pc.add(encoded.indices, len(texts))
            texts += encoded.dictionary.to_pylist()
        bits = column.view(pa.int64()) if column.type == pa.float64() else column.cast(pa.int64())
        columns.append(bits.fill_null(NULL).to_numpy())
    np.array(columns, "<i8").tofile(folder / "job.bin")
    return folder / "job.bin", texts
