from collections.abc import Sequence

from iotpool._core.rpc.vector import Vector

def decode(blocks: list[bytes], kinds: Sequence[int | None]) -> list[Vector | None]: ...
