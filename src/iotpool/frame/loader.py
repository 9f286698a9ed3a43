"""Feeds a load with frames that each have their own layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from iotpool.client import Client
from iotpool.errors import DataError
from iotpool.frame.inputs import as_frame
from iotpool.frame.roles import Layout
from iotpool.frame.to_batch import Converter
from iotpool.load import Load


@dataclass
class _Source:
    given: object

    def place(self, row: int) -> str:
        return f"row {row}"


class Loader(Load):
    def __init__(
        self,
        client: Client,
        target: str | None = None,
        *,
        on_reject: Callable[..., object] | None = None,
        **options: Any,
    ) -> None:
        layout = {name: options.pop(name) for name in Layout.__slots__ if name in options}
        self._layout = Layout(target, **layout)
        self._converter = Converter(client, self._layout)
        reject = on_reject and (lambda source, *others: on_reject(source.given, *others))
        super().__init__(
            client, on_reject=reject, advice="To keep the last value, use duplicates='last'", **options
        )

    def write(self, data: Any, *, source: object = None, **layout: Any) -> None:
        frame = as_frame(data)
        assert frame is not None
        self._converter.layout = replace(self._layout, **{k: v for k, v in layout.items() if v is not None})
        if frame.rows:
            convert = partial(self._converter.convert, frame, _Source(source))
            self._located(lambda: self.add(convert(), rows=frame.rows), source)

    def checkpoint(self) -> bool:
        return bool(self._located(super().checkpoint, None))

    @staticmethod
    def _located(call: Callable[[], object], source: object) -> object:
        try:
            return call()
        except DataError as error:
            vars(error)["source"] = getattr(vars(error).get("source"), "given", source)
            raise
