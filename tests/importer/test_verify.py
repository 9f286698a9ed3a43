"""``--verify``."""

import pytest

from iotpool.importer import import_files, verify
from tests.support.imports import run_import, stored


def test_changed_and_missing_cells_are_listed(iotdb_server, tree_pool, device, write):
    path = write("time,a,b(FLOAT),note\n1,1,0.1,x\n2,2,,y\n3,3,0.3,z\n")
    command = [path, "--url", iotdb_server.url, "--to", device, "--zone", "UTC"]
    before = run_import(*command, "--verify")
    assert (before.status, before.report["differences"], stored(tree_pool, device)) == (1, 8, [])
    run_import(*command)
    tree_pool.execute(
        f"INSERT INTO {device}(time, b) ALIGNED VALUES (2, 5), (9, 9)"
    )  # The file is silent here.
    same = run_import(*command, "--verify")
    assert (same.status, same.counts, same.report["differences"]) == (0, (3, 8, 0), 0)
    tree_pool.execute(f"INSERT INTO {device}(time, b) ALIGNED VALUES (1, 0.2)")
    tree_pool.execute(f"DELETE FROM {device}.note WHERE time = 3")
    result = run_import(*command, "--verify")
    assert (result.status, result.report["differences"]) == (1, 2)
    assert (
        f"line 2: {device}.b at 1970-01-01T00:00:00.001+00:00 is 0.1 in the file, and 0.2 in" in result.text
    )
    assert (
        f"line 4: {device}.note at 1970-01-01T00:00:00.003+00:00 is 'z' in the file, and missing"
        in result.text
    )


def test_a_table_is_compared_with_its_attributes(table_pool, table, write):
    path = write("time,site,model,v\n1,a,X,1\n1,,Y,2\n2,a,Z,3\n")
    options = {"tags": "site", "attributes": "model"}
    assert import_files(table_pool, path, table, verify=True, **options).differences == 5
    import_files(table_pool, path, table, **options)
    assert import_files(table_pool, path, table, verify=True).differences == 0
    table_pool.execute(f"UPDATE {table} SET model = 'W' WHERE site = 'a'")
    (difference,) = import_files(table_pool, path, table, verify=True).first_differences
    assert "is 'Z' in the files, and 'W' in the database" in difference


def test_a_value_that_a_later_one_replaced_is_no_difference(tree_pool, device, write, tmp_path):
    write("time,v\n1,1\n1,2\n2,3\n3,4\n", "a.csv")
    write("Corrections\ntime,v\n2,5\n3,\n", "b.csv")
    assert import_files(tree_pool, tmp_path, device, duplicates="last").overwritten == 2
    assert import_files(tree_pool, tmp_path, device, duplicates="last", verify=True).differences == 0
    assert import_files(tree_pool, tmp_path, device, verify=True).differences == 2
    tree_pool.execute(f"INSERT INTO {device}(time, v) ALIGNED VALUES (2, 3), (3, 0)")
    report = import_files(tree_pool, tmp_path, device, duplicates="last", verify=True)
    places = [difference.split(": ")[0] for difference in report.first_differences]
    assert places == [f"{tmp_path}/a.csv, line 5", f"{tmp_path}/b.csv, line 3"]


@pytest.mark.parametrize("duplicates", ["error", "last"])
def test_all_are_counted_though_few_are_listed(tree_pool, device, write, duplicates):
    def rows(value):
        return write("time,unit,v\n" + "".join(f"{n},u{n % 3},{value}\n" for n in range(300)))

    import_files(tree_pool, rows(1), device, tags="unit")
    report = import_files(tree_pool, rows(2), device, tags="unit", duplicates=duplicates, verify=True)
    assert (report.differences, len(report.first_differences)) == (300, verify.LISTED)


def test_a_line_that_cannot_be_read_fails_it_and_leaves_no_file(iotdb_server, tree_pool, device, write):
    import_files(tree_pool, write("time,v\n1,1\n"), device)
    path = write("time,v\n1,1\n2,1.5\n")
    result = run_import(path, "--url", iotdb_server.url, "--to", device, "--verify")
    assert (result.status, "line 3" in result.text, list(path.parent.iterdir())) == (1, True, [path])
