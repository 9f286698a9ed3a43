"""What each release of IoTDB can do. No other module compares versions.

Ask with ``server.has(versions.TABLES)``. Only 2.0.12 and 2.0.1-beta are run in the tests; the others were
read. Where a wrong guess would change a value, a feature starts at the release that was run.
"""

import re
from typing import NamedTuple

Version = tuple[int, ...]


class Feature(NamedTuple):
    """Something that a server does from one release on. As text, it is that release."""

    since: Version

    def __str__(self) -> str:
        return to_text(self.since)


# The types STRING, BLOB, DATE and TIMESTAMP. 1.3.1 and 1.3.2 also ask for a retry of errors that never pass.
SUPPORTED = Feature((1, 3, 3))
TABLES = Feature((2, 0, 1))
# A missing database or table has a status code of its own. Before, it is 301 like any other error.
CODES_FOR_MISSING_OBJECTS = Feature((2, 0, 3))
# An aligned device's row may be all null. Before, if the server flushes only such rows of a device, its file
# makes every query of the device fail. Upstream mended that in March 2025, and for 1.3 in January 2026.
NULL_ROWS = Feature((2, 0, 4))
# The SYSTEM privilege allows FLUSH. Before, only root may run it.
FLUSH_PRIVILEGE = Feature((2, 0, 8))
# ALTER ... SET DATA TYPE widens a series or a column.
ALTER_DATA_TYPE = Feature((2, 0, 8))
# Fetching a query that was killed or timed out is an error. Before, it can look like the end of the result.
ERROR_FOR_LOST_QUERY = Feature((2, 0, 9))
# 2.0.6 added these. Older servers store the compressed bytes as values, and answer with success.
COMPRESSED_TABLETS = Feature((2, 0, 12))
# A TsFile with a wrong type is refused. Older servers may cast its values by force, although told not to.
EXACT_LOADS = Feature((2, 0, 12))
# 2.0.1 reads the table's name in an insert as a path, and can acknowledge and lose the rows of "a-b".
ANY_TABLE_NAME = Feature((2, 0, 12))


def parse(text: str) -> Version:
    """The leading numbers of a text such as ``2.0.1-beta``. A build that gives none has no feature."""
    release = re.match(r"[\d.]{0,32}", text)
    return tuple(int(number) for number in re.findall(r"\d+", release[0] if release else ""))


def to_text(version: Version) -> str:
    return ".".join(map(str, version))
