"""Imports files and folders into IoTDB.

An import reads its files twice. `survey` scans every cell and keeps the evidence, `plan` decides types,
decimal marks and the order of dates from it or stops to ask, and only then does `convert` make batches
for the load. Scans are kept while they fit in memory, so a file of moderate size is parsed once.
`run` drives all this for the files that `job` chooses, with `ledger` and `watch` for a folder kept in step.
"""

from iotpool.importer.job import import_files
from iotpool.importer.report import ImportReport, Observer

__all__ = ["ImportReport", "Observer", "import_files"]
