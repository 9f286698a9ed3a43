"""Keeps the passwords in SQL out of logs and errors."""

import re

from iotpool.errors import ServerError

_PARSE_ERROR = 700
_PRIVATE_TEXT = re.compile(r"""(?<=['"]).*|(?<=\buser\b).*""", re.I | re.S)
_LITERAL = re.compile(r"""'(?:[^']|'')++'|"(?:[^"]|"")++\"""")
_POSITION = re.compile(r"line \d+:\d+")
# Any other statement may be a mistyped CREATE USER or ALTER USER.
_ABOUT_DATA = re.compile(
    r"[\s(]*(?:select|with|insert|update|delete|show|count|explain"
    r"|(?:create|alter|drop)\s+(?:timeseries|aligned|table|database|device|view))\b",
    re.I,
)


def outline(sql: str) -> str:
    """A statement up to its first quote or the word USER. What follows may be a password or a user's data."""
    return _PRIVATE_TEXT.sub("...", sql[:200])


def without_passwords(error: ServerError, sql: str) -> str:
    """The message of a statement's error, in which the server may have quoted any part of the statement."""
    message = str(error)
    if "password" not in sql.lower() and (_ABOUT_DATA.match(sql) or not _PRIVATE_TEXT.search(sql)):
        return message
    if error.code == _PARSE_ERROR:
        # A broken statement gives no telling where its password begins and ends.
        place = f" at {position[0]}" if (position := _POSITION.search(message)) else ""
        return (
            f"the statement has a syntax error{place} (status {error.code});"
            " the server's words are left out, since they may quote a password"
        )
    for literal in _LITERAL.findall(sql):
        message = message.replace(literal, "'...'")
    return message
