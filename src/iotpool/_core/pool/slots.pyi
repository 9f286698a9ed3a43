from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Literal, final

from iotpool._core.pool.lease import _Future

@final
class Slot:
    value: Any
    fate: Literal["retired", "broken", "discarded", "forgotten", "closed"] | None
    age: float
    uses: int
    def retire(self) -> None: ...

@final
class Shelf:
    inbox: SimpleQueue[Any]
    capacity: int
    size: int
    idle: int
    waiting: int
    closed: bool
    arrivals: int
    max_size: int
    can_grow: bool
    missed: bool
    start_keeper: Callable[[], None] | None
    def __init__(
        self,
        capacity: int,
        *,
        check: Callable[[Any], object] | None,
        check_after: float,
        is_clean: Callable[[Any], bool] | None,
        busy_until: Callable[[Any], _Future | None] | None,
        dispose: Callable[[Any], None],
    ) -> None: ...
    def start_afresh(self) -> list[Any]: ...
    def staying(self) -> list[Slot]: ...
    def all_waiters(self) -> list[object]: ...
    def snapshot(self) -> tuple[int, int, int, int, int, int]: ...
    def wake_waiters(self, error: BaseException | None = None) -> None: ...
    def add(self, value: Any) -> Slot: ...
    def sweep(self, surplus: int = 0) -> None: ...
    def recheck(self, age: float) -> bool: ...
    def take_fewest_idle(self) -> int: ...
    def retire_all(self) -> None: ...
    def close(self) -> None: ...
