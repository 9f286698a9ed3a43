"""The options that say how to read columns, which ``import`` shares with other commands."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Function = TypeVar("_Function", bound=Callable[..., Any])


def columns_option(name: str, metavar: str, text: str) -> Callable[[_Function], _Function]:
    """An option that takes names separated by commas, and can be repeated. The command gets a list."""

    def split(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str]:
        return [name for names in given for name in names.split(",")]

    return click.option(name, multiple=True, callback=split, metavar=metavar, help=text)


def _pairs_option(name: str, keyword: str, metavar: str, text: str) -> Callable[[_Function], _Function]:
    """An option that takes ``A=B`` or ``A=B,C=D``, and can be repeated. The command gets a dict."""

    def split(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for argument in given:
            parts = argument.split(",")
            for part in parts if all("=" in part for part in parts) else [argument]:
                # A column's name may hold an equals sign, and so may a tag's value.
                key, sign, value = part.partition("=") if keyword == "tag" else part.rpartition("=")
                if not (key and sign and value):
                    raise click.BadParameter(f"{part!r} is not {metavar}")
                if pairs.setdefault(key, value) != value:
                    raise click.BadParameter(f"{key!r} is given both {pairs[key]!r} and {value!r}")
        return pairs

    return click.option(name, keyword, multiple=True, callback=split, metavar=metavar, help=text)


_READING_OPTIONS = [
    columns_option("--time", "COL[,COL]", "The time column, or a date and a time column."),
    click.option(
        "--time-format",
        metavar="FORMAT",
        help="day-first, month-first, year-first, excel for day numbers, or a format like '%d/%m/%Y %H:%M'.",
    ),
    click.option(
        "--time-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="The unit of times that are numbers."
    ),
    columns_option("--tags", "COL,...", "Columns that say which device a row belongs to."),
    _pairs_option("--tag", "tag", "NAME=VALUE", "A tag that all rows have."),
    columns_option("--exclude", "COL,...", "Columns to leave out."),
    _pairs_option("--rename", "rename", "OLD=NEW", "Rename a column. Other options use the new name."),
    _pairs_option("--type", "types", "COL=TYPE", "The type of a new series."),
    click.option(
        "--whole-numbers",
        type=click.Choice(["DOUBLE", "INT64"], case_sensitive=False),
        metavar="DOUBLE|INT64",
        help="The type of a new series whose values so far are whole numbers.",
    ),
    click.option("--null", multiple=True, metavar="WORD", help="Another word or number that means missing."),
]


def reading_options(command: _Function) -> _Function:
    """Adds the options above. The command gets them under the names of `import_files`' keywords."""
    for option in reversed(_READING_OPTIONS):
        command = option(command)
    return command
