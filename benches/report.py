"""Rewrites the figures of docs/performance.md, and all of docs/benchmarks.md, from the saved results.

python -m benches.report
"""

import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from benches.harness import tables
from benches.harness.results import JAVA, PYTHON, Results
from benches.harness.works import MODELS, SHAPES

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)
SHORTFALLS_SHOWN = 6
SCALING = re.compile(r"single records, (\d+) ms round trip, (\d+) sessions?")
OURS = "#1565c0"
PEER_COLORS = {JAVA: "#b5651d", PYTHON: "#ef8a17"}


def throughput_chart(results):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle("Million points a second, until on disk (more is better)", weight="bold")
    bars = {"write_frame": OURS, **PEER_COLORS}
    for axes, model in zip(figure.subplots(1, 2, sharey=True), MODELS, strict=True):
        jobs = {name: ways for name in SHAPES if (ways := tables.headline(results, name, model))}
        for position, (way, color) in enumerate(bars.items()):
            rates = [ways[way].count / ways[way].seconds / 1e6 for ways in jobs.values()]
            places = [number + (position - 1) / 4 for number in range(len(jobs))]
            axes.bar(places, rates, 1 / 4, color=color, label="iotpool" if color == OURS else way)
        axes.set_xticks(range(len(jobs)), list(jobs))
        axes.set_title(f"{model} model", loc="left")
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, ncols=3, loc="outside lower center")
    return figure


def scaling_chart(results):
    curves = {}
    for timing in results.timings:
        if match := SCALING.fullmatch(timing.title):
            curves.setdefault(int(match[1]), {}).setdefault(timing.way, {})[int(match[2])] = timing.rate
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle("Single records a second, with a thread for each session", weight="bold")
    for position, (delay, ways) in enumerate(sorted(curves.items()), 1):
        axes = figure.add_subplot(1, len(curves), position)
        for way, rates in ways.items():
            label = f"iotpool {way}" if tables.is_ours(way) else way
            style = "o-" if tables.is_ours(way) else "x--"
            axes.plot(list(rates), list(rates.values()), style, color=PEER_COLORS.get(way, OURS), label=label)
            axes.set_xticks(list(rates))
        axes.set(xlabel="sessions", ylim=0)
        axes.set_title(f"{delay} ms round trip" if delay else "loopback", loc="left")
        axes.legend(frameon=False, loc="lower right")
    return figure


def full_tables(results):
    sections = {
        "Writes, for each point": tables.writes,
        "Other jobs": tables.others,
        "Where an official client is quicker": tables.shortfalls,
    }
    parts = [
        "# All benchmarks",
        "`make report` writes this page. [Performance](performance.md) explains the method and the shapes.",
        f"Measured on {results.setting}",
        *(f"## {title}\n\n{table(results)}" for title, table in sections.items()),
    ]
    return "\n\n".join(parts) + "\n"


def main():
    results = Results.load()
    rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    for name, chart in {"throughput": throughput_chart, "scaling": scaling_chart}.items():
        if (figure := chart(results)).axes:
            figure.savefig(DOCS / f"{name}.png", dpi=130, metadata={"Software": None})
    parts = {
        "means": tables.means(results),
        "shapes": tables.shapes(results),
        "setting": f"Measured on {results.setting}",
        "shortfalls": tables.shortfalls(results, SHORTFALLS_SHOWN),
    }
    page = DOCS / "performance.md"
    text, found = GENERATED.subn(
        lambda old: f"{old[1]}\n{parts[old[2]]}\n\n{old[3]}", page.read_text("utf-8")
    )
    if found != len(parts):
        raise SystemExit(f"{page} has lost some of the comments that mark its generated parts")
    page.write_text(text, "utf-8")
    (DOCS / "benchmarks.md").write_text(full_tables(results), "utf-8")
    print(parts["means"], parts["shapes"], sep="\n\n")


if __name__ == "__main__":
    main()
