"""Writes a Dask DataFrame as `write_frame` would write the whole of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from time import perf_counter
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np

from iotpool.dask.partitions import Hashes, Job, Summary
from iotpool.dask.shared import SharedPool
from iotpool.data.names import device_path
from iotpool.frame import Report
from iotpool.frame.inputs import label_name
from iotpool.frame.roles import Layout
from iotpool.frame.to_batch import PathRule, with_common_types
from iotpool.session_pool import SessionPool

_OVERLAPS_A_TASK = 250_000


def write_dask(
    dask_frame: Any,
    pool: SessionPool | Callable[[], SessionPool],
    target: str | None = None,
    *,
    progress: bool | Callable[[Report], object] = False,
    **options: Any,
) -> Report:
    """Stores every partition from the worker that computes it. ``options`` are those of `write_frame`.

    Each partition is computed at least twice: all are checked, and their types chosen, before any is sent.
    """
    if not isinstance(dask_frame, dd.DataFrame):
        raise TypeError(f"need a Dask DataFrame, not {type(dask_frame).__name__}; see write_frame")
    if progress:
        raise TypeError("write_dask shows no progress of its own; use Dask's dashboard or ProgressBar")
    started, partitions = perf_counter(), dask_frame.to_delayed()
    last_wins = options.get("duplicates") == "last"
    with SharedPool(pool) as shared:
        sending: dict[str, Any] = {
            name: options.pop(name) for name in ("duplicates", "method", "durable") if name in options
        }
        job = Job(shared, _with_tags_in_order(pool, Layout(target, **options)), sending)
        surveys = dask.persist(*_each(job.survey, partitions))
        summaries = dask.compute(*(survey[0] for survey in surveys))
        _check_paths(summaries)
        repeated = (
            _repeated([survey[1] for survey in surveys]) if _overlap(summaries) else np.empty(0, np.int64)
        )
        del surveys

        seen = _types_seen(summaries)
        job = replace(job, layout=with_common_types(job.layout, seen))
        if any(len(kinds) > 1 for kinds in seen.values()):
            dask.compute(*_each(job.write, partitions, dry_run=True))

        # Equal values may land in any order. Where the last must win, it is written again at the end,
        # when no task that holds an earlier one can be retried any more.
        corrections = () if last_wins else _write_overlaps(job, partitions, repeated, dry_run=True)
        reports = dask.compute(*_each(job.write, partitions))
        if last_wins:
            corrections = _write_overlaps(job, partitions, repeated, dry_run=False)
    return _total(
        [report for report in reports if report.rows] or reports, corrections, perf_counter() - started
    )


def _each(task: Callable[..., Any], partitions: Sequence[Any], **options: Any) -> list[Any]:
    delayed = dask.delayed(task, pure=False)
    return [delayed(partition, number, **options) for number, partition in enumerate(partitions)]


def _with_tags_in_order(pool: object, layout: Layout) -> Layout:
    """A tree target keeps the order in which its tags were first given, and only this pool knows that."""
    if not isinstance(pool, SessionPool) or pool.client.table_model or not layout.target:
        return layout
    names = pool.client.tag_order.arrange(device_path(layout.target), tuple(map(label_name, layout.tags)))
    return replace(layout, tags=sorted(layout.tags, key=lambda tag: names.index(label_name(tag))))


def _check_paths(summaries: Iterable[Summary]) -> None:
    rule = PathRule()
    for summary in summaries:
        for target, device in summary.other_devices.items():
            rule.admit(target, device)


def _overlap(summaries: Iterable[Summary]) -> bool:
    spans = sorted(summary.span for summary in summaries if summary.span)
    return any(later[0] <= earlier[1] for earlier, later in pairwise(spans))


def _types_seen(summaries: Iterable[Summary]) -> dict[str, set[int]]:
    seen: dict[str, set[int]] = defaultdict(set)
    for summary in summaries:
        for label, kinds in summary.types.items():
            seen[label] |= kinds
    return seen


def _repeated(hashes: Sequence[Any]) -> Hashes:
    """Only the hashes cross the cluster, so a frame without duplicates never moves."""
    scattered = dd.from_delayed(hashes, meta={"hash": "int64"})
    gathered = scattered.shuffle("hash", ignore_index=True, shuffle_method="tasks")
    twice = gathered.map_partitions(lambda part: part[part.duplicated()].drop_duplicates())
    return np.sort(twice.compute()["hash"].to_numpy())


def _write_overlaps(
    job: Job, partitions: Sequence[Any], repeated: Hashes, *, dry_run: bool
) -> Sequence[Report]:
    if not len(repeated):
        return ()
    groups, wanted = -(-len(repeated) // _OVERLAPS_A_TASK), dask.delayed(repeated)
    dealt = _each(job.overlaps, partitions, repeated=wanted, groups=groups)
    write = dask.delayed(job.write_together, pure=False)
    reports: Sequence[Report] = dask.compute(
        *(write([overlaps[group] for overlaps in dealt], dry_run=dry_run) for group in range(groups))
    )
    return reports


def _total(reports: Sequence[Report], corrections: Sequence[Report], seconds: float) -> Report:
    example = next((report for report in reports if report.method == "tsfile"), reports[0])
    everything = [*reports, *corrections]
    return Report(
        rows=sum(report.rows for report in reports),
        points=sum(report.points for report in everything),
        seconds=seconds,
        method=example.method,
        reason=example.reason,
        duplicates=sum(report.duplicates for report in everything),
        durable=all(report.durable for report in everything),
        advice=max(report.advice for report in reports),
    )
