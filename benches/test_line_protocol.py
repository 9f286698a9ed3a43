"""``iotpool import`` of line protocol, beside the same points as CSV."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from benches.harness import sized, works
from benches.ways import import_csv, import_file

LINES, CSV = "import line protocol", "import CSV"


def lines_of(work):
    """Each starts with a line break, and lacks its measurement."""

    def joined(parts, separator):
        return pc.binary_join_element_wise(*parts, separator, null_handling="skip")

    def pair(name, before="", after=""):
        return pc.binary_join_element_wise(f"{name}={before}", work.table[name].cast(pa.string()), after, "")

    marks = {pa.int64(): ("", "i"), pa.string(): ('"', '"')}
    fields = [pair(name, *marks.get(work.table[name].type, ())) for name in work.fields]
    series = joined(["\n", *map(pair, work.tags)], ",")
    lines = joined([series, joined(fields, ","), pa.array(work.times * 10**6).cast(pa.string())], " ")
    return "".join(lines.to_pylist()).encode()


@pytest.mark.parametrize("model", works.MODELS)
def test_beside_csv(bench, model):
    work = works.get("fleet", model, sized(500_000, 1000)).named("fleet as line protocol")
    texts = {}

    def import_lines(run):
        parent, _, measurement = run.target.rpartition(".")
        text = texts[run.work.rows] = texts.get(run.work.rows) or lines_of(run.work)
        path = run.folder / "work.lp"
        path.write_bytes(text.replace(b"\n", f"\n{measurement}".encode()))
        import_file(run, path, *(["--to", parent] if parent else []))

    timings = bench.write(work, {LINES: import_lines, CSV: import_csv}, peers=[])
    ratio = timings[LINES].rate / timings[CSV].rate
    bench.goal(f"iotpool import, line protocol, {model}: speed over that of CSV", ratio, at_least=0.5)
