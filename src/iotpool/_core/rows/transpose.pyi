from iotpool._core.columns.batch import Batch
from iotpool._core.rows.rowlog import RowLog

def to_batches(log: RowLog, table: bool) -> list[Batch]: ...
