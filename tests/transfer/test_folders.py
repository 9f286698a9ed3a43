"""The exported folder, and the commands' refusals."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iotpool import Tablet
from iotpool.query.datasets import TreeDataset
from iotpool.transfer import source, store
from tests.support.snapshots import table_snapshot, tree_snapshot

DAY = 86_400_000
START = 1_704_067_200_000  # 2024-01-01


@pytest.fixture
def stored(tree_pool, device):
    """Two devices with a row a day for 100 days."""
    for name in "a", "b":
        tree_pool.insert_tablet(
            Tablet(f"{device}.{name}", START + np.arange(100) * DAY, {name: np.arange(100.0)})
        )
    return device


@pytest.fixture
def folder(run, stored, small_slices, tmp_path):
    run("export", stored, "--output", tmp_path / "export")
    return tmp_path / "export"


def manifest(folder):
    return json.loads((folder / "_manifest.json").read_text())


def test_other_tools_read_the_folder_as_it_lies(folder, stored):
    assert len(list(folder.glob("devices/*.parquet"))) > 5
    frames = [
        pd.read_parquet(folder),
        pl.read_parquet(folder / "devices").to_pandas(),
        duckdb.sql(f"select * from '{folder}/*/*.parquet'").df(),
    ]
    for frame in frames:
        assert list(frame.columns) == ["time", "device", "a", "b"]
        assert frame.groupby("device")["a"].sum().to_dict() == {f"{stored}.a": 4950, f"{stored}.b": 0}


def test_a_stray_time_does_not_unbalance_the_slices(run, tree_pool, device, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "SLICE_CELLS", 100)
    tree_pool.insert_tablet(Tablet(device, [0, *range(START, START + 1000)], {"x": np.arange(1001.0)}))
    run("export", device, "--output", tmp_path)
    rows = [file["rows"] for file in manifest(tmp_path)["files"]]
    assert (sum(rows), max(rows) <= 150, len(rows) <= 20) == (1001, True, True)


def test_start_and_end_choose_the_rows(run, stored, tmp_path):
    run(
        "export",
        stored,
        "-o",
        tmp_path,
        "--start",
        "2024-01-02T01:00",
        "--end",
        START + 3 * DAY,
        "--zone",
        "+01:00",
    )
    assert pd.read_parquet(tmp_path)["a"].dropna().tolist() == [1, 2]
    assert "is not a time" in run("export", stored, "-o", tmp_path / "x", "--end", "soon", status=2).output


def test_a_table_is_named_in_any_of_the_usual_ways(run, databases, tmp_path):
    pool = databases()
    pool.execute(f"create database {pool.name}")
    pool.insert_tablet(Tablet("pumps", [1], {"x": [1.5]}))
    before, database = table_snapshot(pool, "pumps"), ("--database", pool.name)
    spellings = [(pool.name,), (f"{pool.name}.Pumps",), ("pumps", *database), (pool.name, *database)]
    for number, words in enumerate(spellings):
        assert "(1 point)" in run("export", *words, "--output", tmp_path / str(number)).stdout
    pool.execute(f"drop database {pool.name}")
    assert json.loads(run("import", tmp_path / "0", "--json").stdout)["points"] == 1
    assert table_snapshot(pool, "pumps") == before


def test_a_wrong_source_or_output_is_refused(run, iotdb_server, table_pool, stored, folder, tmp_path):
    for name, message in (
        (f"{stored}_x", "no device at"),
        ("no_db", "no database"),
        ("test.no_table", "no table"),
    ):
        assert message in run("export", name, "--output", tmp_path / "new", status=2).output
    assert not list(tmp_path.glob("new/*"))
    assert "is not empty" in run("export", stored, "--output", folder, status=2).output
    assert "another source" in run("export", f"{stored}.a", "--output", folder, "--resume", status=2).output
    assert "complete already" in run("export", stored, "--output", folder, "--resume").output
    assert "onto itself" in run("copy", stored, "--from", iotdb_server.url, status=2).output


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[40] ^= 1
    file.write_bytes(data)


def edit_manifest(folder, old, new):
    path = folder / "_manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, file: (folder / "_manifest.json").unlink(), "is incomplete"),
        (lambda folder, file: (folder / "_manifest.json").write_text("{"), "is damaged"),
        (lambda folder, file: edit_manifest(folder, '"version": 1', '"version": 2'), "format version 2"),
        (lambda folder, file: edit_manifest(folder, '"devices/', '"../'), "is damaged"),
        (lambda folder, file: edit_manifest(folder, '"GORILLA"', '"PLAIN tags(a=b)"'), "where a keyword"),
        (lambda folder, file: file.unlink(), "is missing"),
        (lambda folder, file: file.write_bytes(file.read_bytes()[:-1]), "bytes instead of"),
        (lambda folder, file: flip_a_byte(file), "is damaged"),
    ],
)
def test_a_damaged_folder_is_refused(run, folder, stored, damage, message):
    damage(folder, min(folder.glob("*/*.parquet")))
    assert message in run("import", folder, "--to", f"{stored}_2", status=2).output


def test_a_dry_run_checks_the_folder_and_other_options_are_refused(run, tree_pool, folder, stored):
    assert "200 points" in run("import", folder, "--to", f"{stored}_2", "--dry-run").stdout
    assert not list(tree_pool.query(f"show timeseries {stored}_2.**"))
    assert "--exclude does not apply" in run("import", folder, "--exclude", "a", status=2).output
    assert "only input" in run("import", folder, folder, status=2).output
    flip_a_byte(min(folder.glob("*/*.parquet")))
    assert "is damaged" in run("import", folder, "--dry-run", status=2).output


def test_an_export_that_read_too_little_is_not_marked_complete(run, stored, monkeypatch, tmp_path):
    read = TreeDataset.read
    monkeypatch.setattr(TreeDataset, "read", lambda *arguments: (batch[1:] for batch in read(*arguments)))
    assert f"99 of the 100 values of {stored}.a.a" in run("export", stored, "-o", tmp_path, status=3).output
    assert "is incomplete" in run("import", tmp_path, status=2).output


def test_values_that_are_deleted_during_an_export_are_told(run, tree_pool, stored, monkeypatch, tmp_path):
    read = TreeDataset.read

    def delete_and_read(*arguments):
        tree_pool.execute(f"delete from {stored}.a.a where time = {START}")
        return read(*arguments)

    monkeypatch.setattr(TreeDataset, "read", delete_and_read)
    assert "1 series lost values" in run("export", stored, "--output", tmp_path).output


def test_a_restore_that_stored_too_little_fails(run, tree_pool, folder, stored, monkeypatch):
    compare = store._Transfer._compare

    def delete_and_compare(*arguments):
        tree_pool.execute(f"delete from {stored}_2.b.b where time = {START}")
        compare(*arguments)

    monkeypatch.setattr(store._Transfer, "_compare", delete_and_compare)
    assert f"{stored}_2.b.b has 99 of 100" in run("import", folder, "--to", f"{stored}_2", status=3).output


def test_a_large_restore_makes_no_series_that_the_source_lacks(run, tree_pool, device, tmp_path):
    for name in "a", "b":
        tree_pool.insert_tablet(Tablet(f"{device}.{name}", np.arange(150_000), {name: np.arange(150_000.0)}))
    run("export", device, "--output", tmp_path)
    assert "300,000 points" in run("import", tmp_path, "--to", f"{device}_2").stdout
    for root in device, f"{device}_2":
        tree_pool.execute(f"delete from {root}.** where time > 10")
    assert tree_snapshot(tree_pool, f"{device}_2") == tree_snapshot(tree_pool, device)


def test_text_that_is_not_utf8_stops_an_export_with_its_fields_name(run, tree_pool, device, tmp_path):
    tree_pool.insert_tablet(Tablet(device, [1], {"a": [1.5], "note": pa.array([b"\xff"]).view(pa.string())}))
    output = run("export", device, "--output", tmp_path, status=2).output
    assert ("column 'note': the stored text is not UTF-8" in output, device in output) == (True, True)
