"""Results as Markdown tables, which also read well in a terminal."""

import math
import statistics

from benches.harness.results import FILES, IMPORT_DATA, JAVA, LIMIT, PYTHON
from benches.harness.works import MODELS, SHAPES

_PEERS = (PYTHON, JAVA, IMPORT_DATA)
# The first words of a job's title, and what the table of shapes calls it.
_HEADLINES = {
    "fleet": "fleet: 1,000 devices, 17 minutes",
    "trucks": "trucks: 4,000 devices, 42 minutes",
    "scada": "scada: 20 devices, a year",
    "meters": "meters: 500 devices, 90 days",
    "decade": "decade: 1 device, ten years",
    "fleet, unaligned": "fleet, not aligned",
    "scada, unaligned": "scada, not aligned",
    "numeric": "1 device, ten doubles",
    "records": "the writer, 100 devices",
    "records of 10000 devices": "the writer, 10,000 devices",
}


def headline(results, name, model):
    """The timings of a job in the table of shapes, with ours first. None if it did not run."""
    for title, ways in results.jobs().items():
        if title.startswith(f"{name}, {model}, ") and title.endswith("new series") and JAVA in ways:
            return ways
    return None


def lead(ways):
    """How many times as fast as the faster official client our first way is."""
    return min(ways[peer].seconds for peer in _PEERS if peer in ways) / next(iter(ways.values())).seconds


def leads(results, model):
    """`lead` for each of the five shapes that ran."""
    return [lead(ways) for name in SHAPES if (ways := headline(results, name, model))]


def means(results):
    rows = [
        [f"{model} model", *map(_number, (statistics.geometric_mean(found), min(found), max(found)))]
        for model in MODELS
        if (found := leads(results, model))
    ]
    return _table(["The five shapes", "Geometric mean", "Least", "Most"], rows)


def shapes(results):
    rows = []
    for name, label in _HEADLINES.items():
        for model in MODELS:
            if ways := headline(results, name, model):
                shown = [next(iter(ways.values())), *map(ways.get, (JAVA, PYTHON, FILES))]
                times = [_number(timing.seconds / timing.count * 1e9) if timing else "" for timing in shown]
                spreads = [f" {_spread(timing)}" if timing else "" for timing in shown[:2]]
                cells = [times[0] + spreads[0], times[1] + spreads[1], *times[2:]]
                rows.append([label, model, *cells, f"**{_number(lead(ways))}**"])
                label = ""
    return _table(["Shape", "Model", "iotpool", "Java", "Python", "Ready-made files", "Times as fast"], rows)


def writes(results):
    rows = []
    for title, ways in results.jobs().items():
        if is_write(ways):
            peers = [timing.on_disk for name, timing in ways.items() if name in _PEERS]
            for name, timing in sorted(ways.items(), key=lambda way: not is_ours(way[0])):
                ahead = _ratio(min(peers), timing.on_disk) if peers and is_ours(name) else ""
                times = [_each(timing, measure) for measure in ("acknowledged", "client_cpu", "server_cpu")]
                traffic = _number(timing.traffic / timing.count)
                rows.append([title, name, _time(timing), *times, traffic, _memory(timing), ahead])
                title = ""
    head = ["Work", "Way", "On disk", "Acknowledged", "Client CPU", "Server CPU", "Bytes", "Peak MB"]
    return _table([*head, "Times as fast"], rows)


def others(results):
    rows = []
    for title, ways in results.jobs().items():
        if not is_write(ways):
            for name, timing in ways.items():
                cpu = [_each(timing, "client_cpu"), _each(timing, "server_cpu")]
                rows.append([title, name, timing.unit, _time(timing), *cpu, _memory(timing)])
                title = ""
    return _table(["Job", "Way", "For each", "Time", "Client CPU", "Server CPU", "Peak MB"], rows)


def goals(results):
    rows = [
        [
            goal.title,
            f"at least {_number(goal.at_least)}"
            if goal.at_most is None
            else f"at most {_number(goal.at_most)}",
            _number(goal.value),
            "met" if goal.met else "**missed**",
        ]
        for goal in results.goals
    ]
    return _table(["Goal", "Wanted", "Measured", "Verdict"], rows)


def shortfalls(results, most=None):
    """The jobs in which one of our ways takes a tenth longer than an official client, the worst first."""
    found = []
    for title, ways in results.jobs().items():
        # A FLUSH costs far more than writing a few rows, and would hide any difference.
        is_large = is_write(ways) and next(iter(ways.values())).count >= 1_000_000
        seconds = {way: timing.on_disk if is_large else timing.acknowledged for way, timing in ways.items()}
        peer = min((peer for peer in _PEERS if peer in ways), key=seconds.get, default=None)
        ours = max(filter(is_ours, ways), key=seconds.get, default=None)
        if peer and ours and seconds[ours] > 1.1 * seconds[peer]:
            found.append((seconds[peer] / seconds[ours], title, ours, peer))
    rows = [[*names, _number(ratio)] for ratio, *names in sorted(found)[:most]]
    return _table(["Job", "Way", "Beside", "Times as fast"], rows)


def is_write(ways):
    return all(timing.on_disk is not None for timing in ways.values())


def is_ours(way):
    return way not in (*_PEERS, LIMIT, FILES)


def _table(head, rows):
    if not rows:
        return "None."
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _time(timing):
    return f"{_each(timing, 'seconds')} {_spread(timing)}"


def _spread(timing):
    return "once" if timing.spread is None else f"±{timing.spread:.0%}"


def _each(timing, measure):
    seconds = getattr(timing, measure)
    if seconds is None:
        return ""
    seconds /= timing.count
    unit, size = next(
        (u for u in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= 10 * u[1]), ("ns", 1e-9)
    )
    return f"{_number(seconds / size)} {unit}"


def _memory(timing):
    return "" if timing.memory is None else _number(max(round(timing.memory / 1e6), 0))


def _ratio(numerator, denominator):
    return _number(numerator / denominator)


def _number(value):
    """Two digits, since repeated runs differ by a tenth or more."""
    if not value:
        return "0"
    places = 1 - math.floor(math.log10(abs(value)))
    return f"{round(value, places):,.{0 if isinstance(value, int) else max(places, 0)}f}"
