"""`Address`: a node's host and port."""

from typing import NamedTuple


class Address(NamedTuple):
    """Where a node listens. As text, it is the node's `server_id`."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
