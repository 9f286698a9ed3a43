"""Writes one frame or stream."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from iotpool.client import Client
from iotpool.data.names import split_series
from iotpool.errors import DataError
from iotpool.frame.base import Frame, label_name
from iotpool.frame.inputs import as_frame
from iotpool.frame.loader import Loader
from iotpool.frame.report import Report


def write_frame(
    client: Client,
    frame: Any,
    target: str | None = None,
    *,
    progress: bool | Callable[[Report], object] = False,
    **options: Any,
) -> Report:
    """``options`` are those of `Loader`. A callable ``progress`` may raise to stop the write."""
    whole = as_frame(frame)
    loader: Loader
    with ExitStack() as stack:
        if progress and not callable(progress):
            from iotpool.frame.progress import progress_bar

            show = stack.enter_context(progress_bar(None if whole is None else whole.rows))
            options["on_progress"] = lambda _: show(loader.rows_passed)
        elif callable(progress):
            options["on_progress"] = progress
        with Loader(client, target, **options) as loader:
            if whole is None:
                loader.write(frame)
            elif whole.rows:
                _check_types(whole, loader, table=client.table_model)
                loader.write_whole(whole)
    return loader.report


def _check_types(frame: Frame, loader: Loader, *, table: bool) -> None:
    """A misspelt name in ``types`` would leave its series with another type for good."""
    if not loader.layout.types or loader.layout.pivot:
        return
    roles = loader.reader.roles(frame, loader.layout)
    names = {roles.time_name, *roles.tags, *roles.attributes, *roles.fields}
    if table:
        names = set(map(str.lower, names))
    else:
        names |= {split_series(name)[1] for name in roles.fields if name.startswith("root.")}
    for name in map(label_name, loader.layout.types):
        if (name.lower() if table else name) not in names:
            raise DataError("types= names it, but there is no such column", column=name)
