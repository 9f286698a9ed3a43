"""One short round, and the checker on its own. `make chaos` runs full_run.py."""

import pytest

from tests.chaos.ledger import Fate, Ledger, values_of
from tests.chaos.rounds import CONTROL, Round, Totals, prepare


def test_no_promise_breaks_but_that_of_a_pool_without_its_log(crash_server, tmp_path):
    totals = Totals()
    prepare(crash_server)
    for seed in range(3):  # A kill may come just after the server has written its log.
        Round(crash_server, tmp_path, seed, ["read_only", "kill"], calm=1.5).run(totals)
        if totals.findings[CONTROL]["lost"]:
            break
    assert not totals.broken, totals
    assert totals.findings[CONTROL]["lost"] and totals.faults, totals


@pytest.mark.parametrize(
    ("fates", "found", "finding"),
    [
        ([Fate.KEPT, Fate.KEPT], [1], None),
        ([Fate.KEPT, Fate.REPORTED], [0], None),
        ([Fate.KEPT, Fate.DELETED], [], None),
        ([Fate.KEPT, Fate.DELETED], [0], "came back"),
        ([Fate.REPORTED], [], None),
        ([Fate.KEPT, Fate.REPORTED], [], "lost"),
        ([Fate.KEPT, Fate.KEPT], [0], "stale"),
        ([Fate.KEPT], [1], "altered"),
        ([Fate.KEPT], [0, 0], "twice"),
        ([], [0], "never written"),
        ([None], [0], "no verdict"),
    ],
)
def test_the_checker_names_each_broken_promise(fates, found, finding):
    ledger, first = Ledger(), Ledger().enter("d", 0).number + 1
    for fate in fates:
        ledger.enter("d", 0).fate = fate
    _, broken = ledger.check([("d", 0, values_of(first + index)) for index in found])
    assert [each.partition(":")[0] for each in broken] == ([finding] if finding else [])
