from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Literal, final

from iotpool._core.pool.lease import _Future

@final
class Slot:
    value: Any
    removed_as: Literal["retired", "broken", "discarded", "forgotten", "closed"] | None
    check_error: Exception | None
    age: float
    uses: int
    def retire(self) -> None: ...

@final
class Slots:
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
    def reset(self) -> list[Any]: ...
    def unretired(self) -> list[Slot]: ...
    def all_waiters(self) -> list[object]: ...
    def counts(self) -> dict[str, int]: ...
    def set_starter(self, starter: Callable[[], None] | None) -> None: ...
    def require_maintenance(self) -> None: ...
    def wake_waiters(self, error: BaseException | None = None) -> None: ...
    def add(self, value: Any) -> Slot: ...
    def sweep(self, surplus: int = 0) -> None: ...
    def recheck(self, age: float) -> bool: ...
    def take_fewest_idle(self) -> int: ...
    def retire_all(self) -> None: ...
    def close(self) -> None: ...
