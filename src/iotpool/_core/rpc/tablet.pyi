from iotpool._core.columns.batch import Batch

def encode_tablets(
    batches: tuple[Batch, ...], names: tuple[tuple[bytes, ...], ...], limit: int
) -> bytes | None: ...
