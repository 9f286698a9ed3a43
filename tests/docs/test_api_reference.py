"""docs/api.md lists every public name and member, with its real signature."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import iotpool
from iotpool.data.accumulate import RowAccumulator

REFERENCE = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
PARTS = ["aio", "collector", "dask", "importer", "local", "mqtt", "pool", "writer"]
MODULES = ["iotpool", *(f"iotpool.{part}" for part in PARTS)]
MACHINERY = set(dir(RowAccumulator)) - {"write", "try_write", "appender"}  # inherited by Writer


def sections(text, marks):
    """The text under each heading of one level that is a name in backquotes."""
    found = re.findall(rf"(?ms)^{marks} `([\w.]+)`\n(.*?)(?=^#{{2,{len(marks)}}} |\Z)", text)
    return dict(found)


def first_cells(text):
    """The name and, if given, the parameters of each code span in the first column of the tables."""
    cells = " ".join(re.findall(r"(?m)^\| (`.*?) \|", text))
    return {span[1]: span[2] for span in re.finditer(r"`(\w+)(?:\((.*?)\))?`", cells)}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def written(text):
    return parameters(eval(f"lambda {text}: None"))


CHAPTERS = sections(REFERENCE, "##")
ENTRIES = {
    getattr(import_module(module), name): text
    for module, chapter in CHAPTERS.items()
    for name, text in sections(chapter, "###").items()
}
each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.__name__)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_listed(module):
    errors = first_cells(CHAPTERS[module].partition("### Errors")[2])
    listed = {*sections(CHAPTERS[module], "###"), *errors}
    public = set(import_module(module).__all__)
    assert listed == (public if module == "iotpool" else public - set(iotpool.__all__))


@each_entry
def test_signatures_are_the_real_ones(entry):
    if call := re.search(rf"(?m)^`{entry.__name__}\((.*)\)`$", ENTRIES[entry]):
        assert written(call[1]) == parameters(entry.__init__ if inspect.isclass(entry) else entry)
    for name, text in first_cells(ENTRIES[entry]).items():
        if text is not None:
            assert written(text) == parameters(getattr(entry, name)), name


@each_entry
def test_members_are_the_real_ones(entry):
    if not (listed := set(first_cells(ENTRIES[entry]))):
        return
    real = {name for name in dir(entry) if not name.startswith("_")}
    if dataclasses.is_dataclass(entry):
        real |= {field.name for field in dataclasses.fields(entry)}
    inherited = {name for base in entry.__mro__[1:] for name in first_cells(ENTRIES.get(base, ""))}
    assert real - listed - inherited - (MACHINERY if entry is iotpool.Writer else set()) == set()
    for name in listed - real:
        assert f"self.{name}" in inspect.getsource(entry.__init__), name
