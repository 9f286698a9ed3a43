"""What a restore or a copy makes of the source's schema, and what it says of the rest."""

import numpy as np
import pytest

from iotpool import SessionPool, Tablet
from tests.support.servers import fresh_name
from tests.support.snapshots import table_snapshot, tree_snapshot

LONG_TTL = 9_000_000_000_000


def execute(pool, script):
    for statement in script.strip().splitlines():
        pool.execute(statement)


@pytest.fixture(params=["restore", pytest.param("copy", marks=pytest.mark.slow)])
def move(request, run, iotdb_server, tmp_path):
    """Moves a source by way of a folder, or directly. It returns what was printed for the last step."""

    def move(source, *options, status=0):
        if request.param == "copy":
            return run("copy", source, "--from", iotdb_server.url, *options, status=status).output
        folder = tmp_path / fresh_name("export")
        run("export", source, "--output", folder)
        return run("import", folder, *options, status=status).output

    return move


def test_a_tree_keeps_its_whole_schema(tree_pool, device, move):
    execute(
        tree_pool,
        f"""
        create timeseries {device}.rpm(speed) INT32 encoding=PLAIN compressor=ZSTD tags('a b'='it''s "x",\\')
        create timeseries {device}.`oil temp`(`o.t`) FLOAT encoding=RLE attributes(unit='°C')
        create aligned timeseries {device}.`m.1`(rpm TEXT tags(k=v) attributes(p=q), unused BLOB, x DOUBLE)
        create aligned timeseries {device}.m2(speed DOUBLE, x DOUBLE)
        insert into {device}(time, rpm, `oil temp`) values (1, 900, 20.25), (2, null, 20.1)
        insert into {device}.`m.1`(time, rpm, x) aligned values (1, 'on', NaN), (2, null, NaN), (3, '', 1.5)
        insert into {device}.m2(time, speed) aligned values (1, 7.5)
        set ttl to {device}.** {LONG_TTL}
        set ttl to {device}.m2 {LONG_TTL + 1}
        """,
    )
    assert "checked the counts of 5 series" in move(device, "--to", f"{device}_2")
    assert tree_snapshot(tree_pool, f"{device}_2") == tree_snapshot(tree_pool, device)


def test_a_database_of_tables_keeps_its_whole_schema(databases, device, move):
    old, new = databases(), databases()
    execute(
        old,
        f"""
        create database {old.name} with (ttl={LONG_TTL}, time_partition_interval=86400000)
        create table "_a/b" (k string tag comment '''', ts timestamp time, m string attribute, x float field)
        create table "a.b" (x double field) comment 'kept' with (ttl='INF')
        create table empty (k string tag, x text field) with (ttl=5)
        create view of_tree (k string tag, x double field) as {device}.**
        insert into "_a/b"(k, ts, m, x) values (null, 1, 'm', 'NaN'), ('', 1, null, null), ('*', 2, 'n', 1.5)
        insert into "a.b"(time, x) values (1, 'NaN')
        """,
    )
    assert "The view of_tree is left out" in move(old.name, "--database", new.name)
    old.execute("drop view of_tree")
    for table in "_a/b", "a.b", "empty":
        assert table_snapshot(new, table, "details") == table_snapshot(old, table, "details")
    assert sorted(new.query("show tables details")) == sorted(old.query("show tables details"))
    settings = {name: rest for name, *rest in old.query("show databases")}
    assert settings[new.name] == settings[old.name]


def test_what_cannot_be_made_again_is_named_and_no_value_changes(tree_pool, device, move):
    template = fresh_name("template")
    execute(
        tree_pool,
        f"""
        create timeseries {device}.a.fine FLOAT encoding=RLE 'MAX_POINT_NUMBER'='4'
        create timeseries {device}.a.coarse DOUBLE encoding=TS_2DIFF
        create timeseries {device}.a.trend DOUBLE 'LOSS'='SDT' 'COMPDEV'='2'
        create device template {template} aligned (x INT32)
        set device template {template} to {device}.b
        insert into {device}.a(time, fine, coarse, trend) values (1, 1.2345, 0.29, 1), (2, 1, 1, 50)
        insert into {device}.b(time, x) aligned values (1, 1)
        """,
    )
    try:
        output = move(device, "--to", f"{device}_2")
        assert tree_snapshot(tree_pool, f"{device}_2")["points"] == tree_snapshot(tree_pool, device)["points"]
    finally:
        tree_pool.execute(f"deactivate device template {template} from {device}.b")
        tree_pool.execute(f"unset device template {template} from {device}.b")
        tree_pool.execute(f"drop device template {template}")
    assert f"device template {template} is left out" in output
    assert f"The encoding of {device}.a.fine becomes GORILLA" in output
    assert f"The deadband of {device}.a.trend is left out" in output


def test_a_tree_becomes_a_table(tree_pool, table_pool, device, table, move):
    tree_pool.insert_tablets(
        [
            Tablet(f"{device}.north.`p 1`", [1], {"Rpm": [900]}, types={"Rpm": "INT32"}),
            Tablet(f"{device}.south", [2], {"Rpm": [1.5], "ok": [True]}),
        ]
    )
    tree_pool.execute(f"set ttl to {device}.** {LONG_TTL}")
    into = "--database", "test", "--to", table
    assert "--tags site,level2" in move(device, *into, "--tags", "site", status=2)
    move(device, *into, "--tags", "site,Pump")
    stored = table_snapshot(table_pool, table)
    assert stored["rows"] == ["(1, 'north', 'p 1', 900.0, None)", "(2, 'south', None, 1.5, True)"]
    assert [name for name, _, role in stored["columns"] if role == "TAG"] == ["site", "pump"]
    assert stored["ttl"] == str(LONG_TTL)

    tree_pool.insert_tablet(Tablet(f"{device}.west", [1], {"ok": ["yes"]}))
    assert f"STRING in {device}.west" in move(device, *into, "--tags", "site,pump", status=2)


def test_what_exists_keeps_its_values_types_and_ttl(tree_pool, device, move):
    tree_pool.insert_tablet(Tablet(f"{device}.old", [1, 3], {"x": [0.1, 0.2]}))
    tree_pool.insert_tablet(Tablet(f"{device}.new", [2], {"x": [5.5]}))
    tree_pool.insert_tablet(Tablet(f"{device}.narrow", [2], {"x": np.array([5.5], np.float32)}))
    tree_pool.execute(f"set ttl to {device}.old {LONG_TTL}")
    assert "exists as FLOAT" in move(f"{device}.old", "--to", f"{device}.narrow", status=2)
    output = move(f"{device}.old", "--to", f"{device}.new")
    assert "also hold values from elsewhere" in output
    assert "To set it, run: SET TTL TO" in output
    stored = tree_snapshot(tree_pool, f"{device}.new")
    assert (list(stored["points"].values()), stored["devices"][""][-1]) == (["0.1", "5.5", "0.2"], "INF")


def test_a_user_who_may_only_read_can_copy(run, iotdb_server, tree_pool, device):
    user, password = fresh_name("u"), "Only-for-tests-1"
    tree_pool.insert_tablet(Tablet(device, [1], {"x": [1.5]}))
    tree_pool.execute(f"create user {user} '{password}'")
    command = "copy", device, "--from", f"iotdb://{user}:{password}@{iotdb_server.url}", "--to", f"{device}_2"
    try:
        tree_pool.execute(f"grant READ_SCHEMA on {device}.** to user {user}")
        assert "GRANT READ_DATA" in run(*command, status=3).output
        tree_pool.execute(f"grant READ_DATA on {device}.** to user {user}")
        run(*command)
    finally:
        tree_pool.execute(f"drop user {user}")
    assert tree_snapshot(tree_pool, f"{device}_2") == tree_snapshot(tree_pool, device)


def test_times_move_between_precisions_only_unchanged(
    run, iotdb_server, odd_server, tree_pool, device, tmp_path
):
    with SessionPool(odd_server.url, pool_size=1) as fine:
        fine.insert_tablet(Tablet(f"{device}.whole", [10**6], {"x": [1.5]}))
        fine.insert_tablet(Tablet(f"{device}.close", [10**6, 10**6 + 1], {"x": [1.5, 2.5]}))
        run("export", device, "--url", odd_server.url, "--output", tmp_path)
        assert "timestamp_precision=ns" in run("import", tmp_path, status=2).output
        assert not list(tree_pool.query(f"show timeseries {device}.**"))
        run("copy", f"{device}.whole", "--from", odd_server.url)
        assert tree_snapshot(tree_pool, device)["points"] == {(".whole.x", 1): "1.5"}
        run(
            "copy",
            f"{device}.whole",
            "--from",
            iotdb_server.url,
            "--url",
            odd_server.url,
            "--to",
            f"{device}_2",
        )
        assert tree_snapshot(fine, f"{device}_2")["points"] == {(".x", 10**6): "1.5"}


@pytest.mark.parametrize("first_value", ["1.5", "NaN"])
def test_many_plain_devices_keep_their_types_and_empty_series(tree_pool, device, move, first_value):
    for number in range(20):
        tree_pool.execute(
            f"create aligned timeseries {device}.d{number}(x FLOAT, note TEXT, n INT32, unused DATE)"
        )
        tree_pool.execute(f"insert into {device}.d{number}(time, note, n) aligned values (2, 'a', 1)")
    tree_pool.execute(f"insert into {device}.d0(time, x) aligned values (1, {first_value})")
    assert "existed" not in move(device, "--to", f"{device}_2")
    assert tree_snapshot(tree_pool, f"{device}_2") == tree_snapshot(tree_pool, device)


def test_a_databases_ttl_does_not_reach_the_tree_of_its_name(databases, tree_pool, move):
    old, new = databases(), databases()
    old.execute(f"create database {old.name} with (ttl=5000)")
    tree_pool.insert_tablet(Tablet(f"root.{new.name}.d", [1], {"x": [1.5]}))
    try:
        assert f"would also apply to root.{new.name}" in move(old.name, "--database", new.name)
        assert tree_snapshot(tree_pool, f"root.{new.name}")["points"] == {(".d.x", 1): "1.5"}
    finally:
        tree_pool.execute(f"drop database root.{new.name}")
