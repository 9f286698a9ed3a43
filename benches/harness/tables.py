"""Results as Markdown tables, which also read well in a terminal."""

from benches.harness.results import FILES, IMPORT_DATA, JAVA, LIMIT, PYTHON

_PEERS = (PYTHON, JAVA, IMPORT_DATA)


def writes(results):
    rows = []
    for title, ways in results.jobs().items():
        if is_write(ways):
            peers = [timing.on_disk for name, timing in ways.items() if name in _PEERS]
            for name, timing in sorted(ways.items(), key=lambda way: not is_ours(way[0])):
                versus = [
                    _ratio(min(peers), timing.on_disk) if peers and is_ours(name) else "",
                    _ratio(timing.on_disk, ways[LIMIT].on_disk) if LIMIT in ways and is_ours(name) else "",
                ]
                times = [_each(timing, measure) for measure in ("on_disk", "client_cpu", "server_cpu")]
                traffic = _number(timing.traffic / timing.count)
                rows.append([title, name, _time(timing), *times, traffic, _memory(timing), *versus])
                title = ""
    head = ["Work", "Way", "Acknowledged", "On disk", "Client CPU", "Server CPU", "Bytes", "Peak MB"]
    return _table([*head, "Best peer / ours", "Ours / limit"], rows)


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


def shortfalls(results):
    """Our ways that are slower than the official Python client, or, on a million points or more,
    neither twice as fast as the best peer nor within 1.25 times of the server's limit. Worst first."""
    found = []
    for title, ways in results.jobs().items():
        if not (is_write(ways) and PYTHON in ways):
            continue
        for name, timing in ways.items():
            # A FLUSH costs far more than writing a few rows, and would hide any difference.
            measure = "on_disk" if timing.count >= 1_000_000 else "acknowledged"
            seconds = {way: getattr(other, measure) for way, other in ways.items()}
            allowed = seconds[PYTHON]
            best = min(seconds[peer] for peer in _PEERS if peer in ways)
            if measure == "on_disk":
                allowed = min(allowed, max(best / 2, 1.25 * seconds.get(LIMIT, 0)))
            if is_ours(name) and seconds[name] > allowed:
                ratios = [_ratio(seconds[PYTHON], seconds[name]), _ratio(best, seconds[name])]
                limit = _ratio(seconds[name], seconds[LIMIT]) if LIMIT in ways else ""
                found.append(
                    (seconds[name] / allowed, [title, name, measure.replace("_", " "), *ratios, limit])
                )
    head = ["Work", "Way", "Until", "Official Python / ours", "Best peer / ours", "Ours / limit"]
    return _table(head, [row for _, row in sorted(found, reverse=True)])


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
    spread = "once" if timing.spread is None else f"±{timing.spread:.0%}"
    return f"{_each(timing, 'acknowledged')} {spread}"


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
    return "" if timing.memory is None else f"{timing.memory / 1e6:,.0f}"


def _ratio(numerator, denominator):
    return _number(numerator / denominator)


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
