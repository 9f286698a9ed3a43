"""Imports files and folders into IoTDB.

An import reads its files twice. `survey` scans every cell and keeps the evidence, `plan` decides types,
decimal marks and the order of dates from it or stops to ask, and only then does `converting` make batches
for the load. Scans are kept while they fit in memory, so a file of moderate size is parsed once.
`run` drives all this, and `ledger` and `watch` choose the files when a folder is kept in step.
"""

from iotpool.importer.report import ImportReport, Observer
from iotpool.importer.run import import_files

__all__ = ["ImportReport", "Observer", "import_files"]
