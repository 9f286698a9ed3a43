"""The exported folder: how it is written, and how it is read as the source of a restore.

Format 1. There is a subfolder for each table, or for each group of tree devices whose fields fit one schema.
It holds a Parquet file for each slice, named by the slice's first time. ``_manifest.json`` has the catalog
and lists the files. It is written last, and so marks the folder as complete. Until then there is a journal.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from iotpool.cluster.executor import Executor
from iotpool.data.time import PER_SECOND
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.files import checksum, publish
from iotpool.query.arrow import in_chunks
from iotpool.query.datasets import Dataset, TableDataset, TimeRange, TreeDataset
from iotpool.query.parallel import in_parallel
from iotpool.schema.catalog import Catalog
from iotpool.transfer.counts import Counts, CountsDiffer
from iotpool.transfer.job import THREADS, Journal, Observer, Summary, retry
from iotpool.transfer.source import CHUNK_BYTES, ServerSource, Slice

FORMAT, FORMAT_VERSION = "iotpool export", 1
MANIFEST, JOURNAL = "_manifest.json", "_incomplete_export.jsonl"

_FILE_MARK = b"iotpool.export"  # in the metadata of each Parquet file
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_export(path: Path) -> bool:
    """Whether a path is the folder of an export, even one that is incomplete or has lost its manifest."""
    with suppress(OSError), (path / MANIFEST).open("rb") as manifest:
        if f'"format": "{FORMAT}"'.encode() in manifest.read(100):
            return True
    with suppress(OSError, ValueError):
        for file in path.glob("*/*-slice*.parquet"):
            return _FILE_MARK in (pq.read_schema(file).metadata or {})
    return os.path.exists(path / JOURNAL)


def export(
    executor: Executor, name: str | None, folder: Path, times: TimeRange, observer: Observer, *, resume: bool
) -> Summary:
    """Writes a subtree, a table or, if ``name`` is None, all tables of the executor's database."""
    request = {"database": executor.database, "source": name, "first": times.first, "last": times.last}
    if resume and (folder / MANIFEST).exists():
        complete = FolderSource(folder)
        _require_same(complete.request, request, folder)
        (folder / JOURNAL).unlink(missing_ok=True)
        observer.note(f"The export in {folder} was complete already.")
        return complete.summary
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / JOURNAL).exists() and any(folder.iterdir()):
        raise DataError(f"the folder {folder} is not empty; give --output a new or an empty one")

    with closing(Journal(folder / JOURNAL)) as journal:
        if (plan := journal.plan()) is None:
            source = ServerSource.plan(executor, name, times)
            journal.begin({"request": request, "source": source.to_json()})
        elif not resume:
            raise DataError(f"{folder} holds an incomplete export; add --resume, or delete the folder")
        else:
            _require_same(plan["request"], request, folder)
            source = ServerSource.from_json(executor, plan["source"])
        for sentence in source.catalog.left_out:
            observer.note(sentence)

        writer = _Writer(executor, source, folder, is_resumed=plan is not None)
        for record in {record["slice"]: record for record in journal.records()}.values():
            if _size(folder / record["file"]["path"]) == record["file"]["bytes"]:
                writer.add(record)
        waiting = [number for number in range(len(source.slices)) if number not in writer.files]
        with closing(in_parallel(writer.write_slice, waiting, THREADS)) as written:
            for _, record in written:
                journal.append(record)
                writer.add(record)
                observer.progress(len(writer.files) / len(source.slices))
        try:
            source.check(writer.counts, observer)
        except CountsDiffer as error:
            error.add_note(f"The export is incomplete. Delete {folder} before you start again.")
            raise
        summary = writer.write_manifest(request)
        journal.remove()
    return summary


class _Writer:
    """Writes the files of an export, and keeps what its manifest will say of them."""

    def __init__(self, executor: Executor, source: ServerSource, folder: Path, *, is_resumed: bool) -> None:
        self._executor, self._source, self._folder, self._is_resumed = executor, source, folder, is_resumed
        self._subfolders = _subfolder_names(source.datasets)
        self.files: dict[int, dict[str, Any]] = {}
        self.counts = Counts()

    def add(self, record: dict[str, Any]) -> None:
        """Takes note of a slice whose file is there."""
        self.counts.add_json(record["counts"])
        self.files[record["slice"]] = record["file"]

    def write_slice(self, number: int) -> Iterator[dict[str, Any]]:
        """Writes a slice's file, and yields its record for the journal. Any thread may call this."""
        yield retry(lambda: self._write_file(number))

    def _write_file(self, number: int) -> dict[str, Any]:
        part = self._source.slices[number]
        dataset, counts = self._source.datasets[part.dataset], Counts()
        subfolder = self._folder / self._subfolders[part.dataset]
        subfolder.mkdir(exist_ok=True)
        draft = subfolder / f".slice{number}.draft"
        schema = dataset.schema(self._executor).with_metadata({_FILE_MARK: str(FORMAT_VERSION)})
        with draft.open("wb") as file, _parquet_writer(file, schema) as writer:
            for chunk in self._source.read(number):
                writer.write_table(chunk)
                counts.add_rows(dataset, chunk)
        # An earlier run may have left this slice under another first time.
        for stale in subfolder.glob(f"*-slice{number}.parquet") if self._is_resumed else ():
            stale.unlink()
        start = _time_in_name(counts.times.first, self._source.catalog.precision)
        path = publish(draft, f"{start}-slice{number}.parquet")
        entry = {
            "path": f"{subfolder.name}/{path.name}",
            "dataset": part.dataset,
            "first": counts.times.first,
            "last": counts.times.last,
            "rows": counts.rows,
            "points": counts.points,
            "bytes": _size(path),
            "crc32": _checksum(path),
        }
        return {"slice": number, "file": entry, "counts": counts.to_json()}

    def write_manifest(self, request: dict[str, Any]) -> Summary:
        files = [self.files[number] for number in sorted(self.files)]
        summary = Summary(self.counts.rows, self.counts.points, self.counts.series)
        manifest = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "id": uuid.uuid4().hex,
            "completed": datetime.now(UTC).isoformat(timespec="seconds"),
            "request": request,
            "summary": {"rows": summary.rows, "points": summary.points, "series": summary.series},
            "catalog": asdict(self._source.catalog),
            "datasets": list(map(_dataset_to_json, self._source.datasets)),
            "files": files,
        }
        draft = self._folder / f".{MANIFEST}.draft"
        draft.write_text(json.dumps(manifest, indent=1, ensure_ascii=False), "utf-8")
        publish(draft, MANIFEST)
        return summary


class FolderSource:
    """A complete export. Making one checks its manifest, and that each file is there in full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not (folder / MANIFEST).exists():
            remedy = "run the same iotpool export again with --resume"
            if not (folder / JOURNAL).exists():
                remedy = "copy the whole folder again, or export anew"
            raise DataError(f"the export in {folder} is incomplete, for it has no {MANIFEST}; {remedy}")
        try:
            self._load(json.loads((folder / MANIFEST).read_bytes()))
        except DataError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DataError(f"{folder / MANIFEST} is damaged ({error!r}); copy it again") from error

    def _load(self, manifest: dict[str, Any]) -> None:
        if manifest["version"] != FORMAT_VERSION:
            raise DataError(
                f"the export in {self._folder} has format version {manifest['version']}, but this iotpool"
                f" reads version {FORMAT_VERSION}; run: pip install --upgrade iotpool"
            )
        self.id: str = manifest["id"]
        self.request: dict[str, Any] = manifest["request"]
        self.summary = Summary(**manifest["summary"])
        self.catalog = Catalog.from_json(manifest["catalog"])
        self.datasets = [_dataset_from_json(saved, self.catalog) for saved in manifest["datasets"]]
        self._files: list[dict[str, Any]] = manifest["files"]
        self.slices = [
            Slice(file["dataset"], [], TimeRange(file["first"], file["last"]), file["points"])
            for file in self._files
        ]
        for file in self._files:
            path = self._folder / file["path"]
            if not re.fullmatch(r"[\w-]+/[\w-]+\.parquet", file["path"]):
                raise ValueError(f"it names the file {file['path']!r}")
            if (size := _size(path)) != file["bytes"]:
                state = "is missing" if size is None else f"has {size:,} bytes instead of {file['bytes']:,}"
                raise DataError(f"the export is incomplete: {path} {state}; copy it again")

    def read(self, number: int) -> Iterator[Any]:
        path = self._folder / self._files[number]["path"]
        try:
            if _checksum(path) != self._files[number]["crc32"]:
                raise OSError("its checksum is not the one in the manifest")
            with pq.ParquetFile(path) as file:
                # A row group is one chunk of the export, and so is known to fit in memory.
                groups = (
                    file.read_row_group(group, use_threads=False) for group in range(file.num_row_groups)
                )
                yield from in_chunks(
                    (batch for rows in groups for batch in rows.to_batches()), CHUNK_BYTES // 2
                )
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"{path} is damaged ({error}); copy it again") from error

    def read_through(self, observer: Observer) -> Summary:
        """Reads and checks every file."""
        counts = Counts()
        for number, part in enumerate(self.slices):
            for rows in self.read(number):
                counts.add_rows(self.datasets[part.dataset], rows)
            observer.progress((number + 1) / len(self.slices))
        self.check(counts, observer)
        return self.summary

    def check(self, read: Counts, observer: Observer) -> None:
        if read.points != self.summary.points:
            raise DataError(
                f"the files in {self._folder} hold {read.points:,} points, but its manifest says"
                f" {self.summary.points:,}; copy the folder again"
            )


def _dataset_to_json(dataset: Dataset) -> dict[str, Any]:
    if isinstance(dataset, TableDataset):
        return {"table": dataset.name}
    return {
        "path_column": dataset.tags[0],
        "fields": {name: kind.name for name, kind in dataset.fields.items()},
    }


def _dataset_from_json(saved: dict[str, Any], catalog: Catalog) -> Dataset:
    if "table" in saved:
        return {table.name: table for table in catalog.tables}[saved["table"]].dataset()
    fields = {name: DataType[kind] for name, kind in saved["fields"].items()}
    return TreeDataset(tags=(saved["path_column"],), fields=fields, devices=[])


def _parquet_writer(file: BinaryIO, schema: Any) -> Any:
    """Dictionaries pay only for text. Readers choose files by time and tags, so those get statistics."""
    texts = [field.name for field in schema if pa.types.is_string(field.type)]
    return pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=texts,
        column_encoding={schema.names[0]: "DELTA_BINARY_PACKED"},
        write_statistics=[schema.names[0], *texts],
    )


def _subfolder_names(datasets: list[Dataset]) -> list[str]:
    """A table's name, as far as any file system takes it. Readers skip a name that starts with ``_``."""
    names: dict[str, None] = {}
    for dataset in datasets:
        wanted = dataset.name if isinstance(dataset, TableDataset) else "devices"
        name = stem = re.sub(r"\W", "_", wanted)[:60].lstrip("_") or "table"
        number = 1
        while name in names:
            number += 1
            name = f"{stem}-{number}"
        names[name] = None
    return list(names)


def _time_in_name(tick: int | None, precision: str) -> str:
    if tick is None:
        return "empty"
    try:
        return f"{_EPOCH + timedelta(seconds=tick // PER_SECOND[precision]):%Y%m%dT%H%M%SZ}"
    except OverflowError:
        return str(tick)


def _require_same(earlier: dict[str, Any], request: dict[str, Any], folder: Path) -> None:
    if earlier != request:
        raise DataError(
            f"{folder} holds an export of another source or range of time ({earlier});"
            " repeat that export's options, or give --output another folder"
        )


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return checksum(file, 0, path.stat().st_size)


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
