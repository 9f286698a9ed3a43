"""Loads large writes as TsFiles, the server's own file format, which it only has to move into place."""

from iotpool.tsfile.eligibility import Remedy
from iotpool.tsfile.loader import FileLoader, FilePlan, FilePlanner, PlannedFile
from iotpool.tsfile.upload import TsFile

__all__ = ["FileLoader", "FilePlan", "FilePlanner", "PlannedFile", "Remedy", "TsFile"]
