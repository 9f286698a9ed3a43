"""Patterns in which ``{name}`` captures a tag, for file names and MQTT topics."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from iotpool.errors import DataError

_PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")


class Pattern:
    """A pattern for text whose levels are separated by slashes.

    ``{name}`` stands for one or more characters within a level, and takes as few as it can.
    ``names`` lists the placeholders in the order in which they are written.
    """

    def __init__(self, text: str, option: str, wildcard: str) -> None:
        self.text = text
        self.names: tuple[str, ...] = tuple(_PLACEHOLDER.findall(text))
        self._option, self._wildcard = option, wildcard
        if re.search("[{}]", _PLACEHOLDER.sub("", text)):
            raise self._error("has a brace that is not part of a name; write a tag as {name}")
        if "}{" in text:
            raise self._error("has two names in a row; put the character that separates them in between")
        for name in self.names:
            if self.names.count(name) > 1:
                raise self._error(f"has {{{name}}} twice; give each tag its own name")

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self._option} {self.text!r} {problem}")

    def _expression(self, levels: Sequence[str]) -> str:
        return "/".join(map(self._level_expression, levels))

    def _level_expression(self, level: str) -> str:
        start, *rest = re.split(rf"(\{{[^{{}}]+\}}|{re.escape(self._wildcard)})", level)
        parts = [
            ("[^/]*?" if variable == self._wildcard else "([^/]+?)") + re.escape(text)
            for variable, text in zip(rest[::2], rest[1::2], strict=True)
        ]
        # Only the last part has to try further matches, so matching takes linear time.
        return re.escape(start) + "".join(f"(?>{part})" for part in parts[:-1]) + "".join(parts[-1:])

    def _tags(self, found: re.Match[str] | None) -> dict[str, str] | None:
        return None if found is None else dict(zip(self.names, found.groups(), strict=True))


class FilePattern(Pattern):
    """A pattern such as ``{site}/{turbine}_*.csv`` for the end of a path. ``*`` is any text in a name."""

    def __init__(self, text: str) -> None:
        super().__init__(text, "--tags-from-name", "*")
        if not self.names:
            raise self._error("names no tag; write one in braces, as in '{turbine}_*.csv'")
        self._regex = re.compile(rf"(?:^|/){self._expression(PurePath(text).as_posix().split('/'))}\Z")

    def match(self, path: str) -> dict[str, str] | None:
        """The tags, or None if the path does not fit."""
        return self._tags(self._regex.search(path))


class TopicPattern(Pattern):
    """A pattern such as ``farm/{site}/+/#`` for a whole topic. ``filter`` is what to subscribe to."""

    def __init__(self, text: str) -> None:
        super().__init__(text, "--topic", "+")
        levels = text.split("/")
        self.filter = "/".join("+" if "{" in level else level for level in levels)
        if levels[0] == "$share":  # The broker takes the group's name off the topics that it delivers.
            levels = levels[2:]
        if not any(levels):
            raise self._error("names no topic; write one such as 'farm/{turbine}/data'")
        open_ended = levels[-1] == "#"
        if open_ended:
            levels.pop()
        if any(level != "+" and re.search("[+#]", level) for level in levels):
            raise self._error("is not a valid topic filter: + must be a whole level, and # the last one")
        expression = self._expression(levels)
        if open_ended:
            expression += "(?:/.*)?" if levels else ".*"
        self._regex = re.compile(expression, re.DOTALL)

    def match(self, topic: str) -> dict[str, str] | None:
        """The tags, or None if the topic does not fit."""
        return self._tags(self._regex.fullmatch(topic))
