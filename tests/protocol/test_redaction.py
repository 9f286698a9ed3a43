"""What errors may repeat of a statement, and of a server's words."""

import traceback

import pytest
from click.testing import CliRunner

from iotpool import ServerError
from iotpool.cli import main
from iotpool.protocol import structs
from tests.support.mock_server import MockServer, status

MISTYPED = [
    "ALTER USER nobody 'hunter''s2'",
    "CRATE USER nobody 'hunter2'",
    "CREATE USR nobody 'hunter2'",
    "CREATEUSER nobody 'hunter2'",
    "CREATE USER nobody hunter2",
    "CREATE USER nobody 'hunter2",
    "CREATE USER nobody 'top'hunter2'",
    "ALTER USER nobody SET PASSWORD hunter2",
    "ALTR USER nobody SET PASWORD 'hunter2'",
]


def test_a_mistyped_statement_does_not_echo_its_password(tree_pool, table_pool):
    for pool in tree_pool, table_pool:
        for statement in MISTYPED:
            with pytest.raises(ServerError, match="syntax error at line 1:") as caught:
                pool.execute(statement)
            assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_a_mistyped_query_keeps_the_servers_words(tree_pool):
    with pytest.raises(ServerError, match="adn"):
        tree_pool.query("select state from root.plant.pump1 where state = 'on' adn time > 0")


def test_the_command_spells_out_terminal_escapes():
    with MockServer() as mock:
        mock.handlers["openSession"] = lambda _: structs.TSOpenSessionResp(
            status(801, "\x1b]0;a\x07\x9b2J\r")
        )
        result = CliRunner().invoke(main, ["query", "--url", mock.url, "show version"], color=True)
    assert r"\x1b]0;a\x07\x9b2J\r" in result.output
