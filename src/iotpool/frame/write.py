"""Writes one frame or stream: cuts it into blocks, converts each, and hands them to a load."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from time import perf_counter
from typing import Any

from iotpool.client import Client
from iotpool.data.batch import Batch
from iotpool.errors import DataError, PartialWrite
from iotpool.frame.inputs import Frame, as_frame, as_stream
from iotpool.frame.roles import Layout
from iotpool.frame.to_batch import Converter, TypesSeen, with_common_types
from iotpool.load import Load, Report
from iotpool.tsfile.thresholds import too_small

STREAM_BYTES = 2**25
"""How much of a stream is converted together."""
PIECE_BYTES = 2**26
"""How much of a frame is converted at a time, if it is more than four times as large."""
_SMALL_BYTES = 2**18
# What a small frame costs to hold, beyond its cells.
_FRAME_BYTES, _COLUMN_BYTES = 1024, 256

Place = Callable[[int], str]
"""Says where the user finds a row."""

_ADVICE = (
    "If they are of different devices, name the column that tells them apart in tags=; if of different"
    " sensors, use pivot=. Local times repeat when the clocks go back, so give them a zone, and times finer"
    " than the server's {precision} are cut. To keep the last value, use duplicates='last'"
)


def write_frame(
    client: Client,
    frame: Any,
    target: str | None = None,
    *,
    duplicates: str = "error",
    method: str = "auto",
    durable: bool = False,
    progress: bool | Callable[[Report], object] = False,
    dry_run: bool = False,
    place: Place = "row {}".format,
    **layout: Any,
) -> Report:
    """``layout`` has the fields of a `Layout`."""
    whole = as_frame(frame)
    converter = Converter(client, Layout(target, **layout))
    is_plain = (
        duplicates in ("error", "last")
        and method in ("auto", "tablets")
        and not (durable or progress or dry_run)
    )
    if (
        is_plain
        and whole
        and 0 < whole.size() <= _SMALL_BYTES
        and (report := _insert(client, converter, whole, method))
    ):
        return report
    advice = _ADVICE.format(precision=client.time_converter.precision)
    new_load = partial(Load, client, duplicates=duplicates, advice=advice)
    load: Load
    with ExitStack() as stack:
        on_progress = progress if callable(progress) else None
        if progress and on_progress is None:
            from iotpool.frame.progress import progress_bar

            show = stack.enter_context(progress_bar(None if whole is None else whole.rows))
            on_progress = lambda _: show(load.rows_passed)  # noqa: E731
        try:
            with new_load(method=method, durable=durable, dry_run=dry_run, on_progress=on_progress) as load:
                if whole is None:
                    _add_stream(load, converter, frame, place)
                elif whole.rows:
                    new_check = partial(new_load, method="tablets", dry_run=True)
                    _add_frame(load, converter, whole, place, new_check)
        except DataError as error:
            # So far its row counts within its block.
            if (source := vars(error).pop("source", None)) and error.row is not None:
                error.row += source.first_row
            raise
    return load.report


def _insert(client: Client, converter: Converter, frame: Frame, method: str) -> Report | None:
    """The short way for a small frame, where a load would take longer than the insert itself.

    Gives None if there is anything to merge or to refuse, since a load says exactly what and where.
    """
    started = perf_counter()
    try:
        batches = converter.convert(frame, check_types=True)
        if any(batch.repeats for batch in batches) or client.prepare(batches).refusals:
            return None
        client.insert(batches)
    except BaseException as error:
        if type(error) is PartialWrite:
            return None
        vars(error)["report"] = Report()
        raise
    points = sum(batch.points() for batch in batches)
    reason = "it was asked for" if method == "tablets" else too_small(batches) or ""
    return Report(frame.rows, points, perf_counter() - started, "tablets", reason)


@dataclass(slots=True)
class _Source:
    """Where a block begins in the frame or stream."""

    first_row: int
    place_in_input: Place

    def place(self, row: int) -> str:
        return self.place_in_input(self.first_row + row)


@dataclass(slots=True)
class _Block:
    """Frames, or slices of one, that are converted together."""

    source: _Source
    frames: list[Frame] = field(default_factory=list)
    rows: int = 0

    def convert(self, converter: Converter, *, check_types: bool = False) -> list[Batch]:
        first, *others = self.frames
        try:
            return converter.convert(
                first.joined(others) if others else first, self.source, check_types=check_types
            )
        except DataError as error:
            vars(error)["source"] = self.source
            raise


def _add_frame(
    load: Load, converter: Converter, frame: Frame, place: Place, new_check: Callable[..., Load]
) -> None:
    """Checks all of a frame, however large, before any of it is sent."""
    size = frame.size()
    if size <= 4 * PIECE_BYTES:
        convert = partial(_Block(_Source(0, place), [frame]).convert, converter, check_types=True)
        load.distinct = True
        load.add(convert(), rows=frame.rows, again=convert)
        return
    blocks = [
        _Block(_Source(start, place), [piece], piece.rows)
        for piece, start in _pieces(frame, size, PIECE_BYTES)
    ]
    seen: TypesSeen = {}

    def add_blocks(load: Load) -> None:
        for block in blocks:
            batches = block.convert(converter, check_types=True)
            converter.note_types(seen, batches)
            load.add(batches, rows=block.rows, again=partial(block.convert, converter))
            del batches
            load.send()

    with new_check() as check:
        add_blocks(check)
    load.distinct = not check.has_twins
    if mixed := {label: kinds for label, kinds in seen.items() if len(kinds) > 1}:
        converter.layout = with_common_types(converter.layout, mixed)
        with new_check(distinct=True) as check:
            add_blocks(check)
    add_blocks(load)


def _add_stream(load: Load, converter: Converter, stream: Any, place: Place) -> None:
    for block in _stream_blocks(stream, place):
        batches, again = block.convert(converter), None
        if isinstance(stream, Sequence):  # The frames of a list stay in memory in any case.
            again = partial(block.convert, converter)
        else:
            block.frames.clear()
        load.add(batches, rows=block.rows, again=again)
        del batches


def _stream_blocks(stream: Any, place: Place) -> Iterator[_Block]:
    """Large frames in slices, and small ones that are alike together."""
    block, held = _Block(_Source(0, place)), 0
    for frame in as_stream(stream):
        size = frame.size()
        for piece, _ in _pieces(frame, size, STREAM_BYTES):
            piece_size = size * piece.rows // frame.rows + _FRAME_BYTES + _COLUMN_BYTES * len(frame.labels)
            if block.frames and (
                held + piece_size > STREAM_BYTES * 5 // 4 or not block.frames[0].can_join(piece)
            ):
                yield block
                block, held = _Block(_Source(block.source.first_row + block.rows, place)), 0
            block.frames.append(piece)
            block.rows += piece.rows
            held += piece_size
    if block.frames:
        yield block


def _pieces(frame: Frame, size: int, piece_bytes: int) -> Iterator[tuple[Frame, int]]:
    """Slices of equal length, each with the number of its first row."""
    count = max(1, ceil(size / piece_bytes))
    step = max(1, ceil(frame.rows / count))
    for start in range(0, frame.rows, step):
        yield (frame if step == frame.rows else frame.slice(start, start + step)), start
