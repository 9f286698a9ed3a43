"""Every example of the manual runs as it stands, and every link leads somewhere.

A page's blocks run in order, in one folder, after its script in ``setup/`` has made what the page supposes.

``python``, ``sh``, ``sql``
    Must succeed. Python blocks that follow each other are one program. A command whose comment says
    ``until Ctrl-C`` runs until the page ends, and must then stop cleanly.
``text``
    The block before it must have printed these lines.
Any block after ``<!-- file: NAME -->``
    Is saved under that name.
Any block after ``<!-- not run: REASON -->``
    Is left out.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from iotpool import SessionPool
from iotpool.local.folder import free_port
from tests.support.brokers import Mosquitto
from tests.support.pools import eventually
from tests.support.servers import QUICK_ENVIRONMENT, fresh_name

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
SLOW_PAGES = {"local-server.md"}  # It starts servers of its own.
BLOCK = re.compile(r"^(?:<!-- (file|not run): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
RUNNABLE = {"python", "sh", "sql"}


class Block(NamedTuple):
    language: str
    text: str
    file: str | None = None


def blocks_of(page):
    """Python stays on its own lines of the page, so that a traceback points into it."""
    text, blocks = page.read_text("utf-8"), []
    for match in BLOCK.finditer(text):
        mark, name, language, code = match.groups()
        if mark == "not run":
            continue
        if language == "python":
            before = blocks.pop().text if blocks and blocks[-1].language == "python" else ""
            code = before + "\n" * (text.count("\n", 0, match.start(4)) - before.count("\n")) + code
        blocks.append(Block(language, code, name))
    return blocks


class Reader:
    """Follows a page in an empty folder, with the tests' servers and with names of its own."""

    def __init__(self, request, stack):
        self._fixture, self._stack = request.getfixturevalue, stack
        self._folder = self._fixture("tmp_path")
        self._private = self._fixture("tmp_path_factory").mktemp("reader")
        self._url = self._fixture("iotdb_server").url
        self._plant, self._user = fresh_name("plant"), fresh_name("gateway")
        self._broker = None
        self._servers = {self._url}
        self._services = []
        for name, arguments in {"python": "", "iotpool": "-m iotpool"}.items():
            (self._private / name).write_text(
                f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"'
            )
            (self._private / name).chmod(0o755)
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("IOTDB_", "MQTT_"))},
            **QUICK_ENVIRONMENT,
            "IOTDB_URL": self._url,
            "XDG_STATE_HOME": str(self._private / "state"),
            "PATH": f"{self._private}{os.pathsep}{os.environ['PATH']}",
        }
        stack.callback(self._drop_databases)

    def follow(self, blocks):
        last, printed = None, ""
        for language, text, file in blocks:
            text = self._localize(text)
            if file:
                (self._folder / file).write_text(text, "utf-8")
            elif language == "text":
                if self._services:  # What they store may still be on its way.
                    with suppress(AssertionError):
                        eventually(lambda text=text, last=last: not missing_lines(text, self._run(*last)))
                    printed = self._run(*last)
                assert missing_lines(text, printed) == [], printed
            elif language == "sh" and "until Ctrl-C" in text:
                self._start(text)
            elif language == "sql":
                self._execute(text)
            elif language in RUNNABLE:
                last = language, text
                printed = self._run(*last)
        for process, log in self._services:
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0, log.read_text()

    def _localize(self, text):
        """Replaces the manual's addresses, names and paths."""
        host, port = self._url.split(":")
        replacements = {
            r"\bplant\b": lambda: self._plant,
            r"\bgateway\b": lambda: self._user,
            r"(127\.0\.0\.1|new-server):6667": lambda: self._url,
            r"-h 127\.0\.0\.1 -p 6667": lambda: f"-h {host} -p {port}",
            r"old-server:6667": self._old_url,
            r"db\.example": lambda: self._fixture("tls_server").url,
            r"ca\.pem": lambda: self._fixture("tls_server").ca_file,
            r"127\.0\.0\.1:1883": self._broker_url,
            r"iotpool server\b": lambda: f"iotpool server --port {free_port()}",
            r"\b9467\b": lambda: str(free_port()),
            r"/var/lib/iotpool": lambda: "var-state",
        }
        for pattern, replacement in replacements.items():
            text = re.sub(pattern, lambda _, replacement=replacement: replacement(), text)
        return text

    def _old_url(self):
        self._servers.add(url := self._fixture("old_server").url)
        return url

    def _broker_url(self):
        self._broker = self._broker or self._stack.enter_context(Mosquitto(self._private))
        return self._broker.url

    def _command(self, language, text):
        if language == "sh":
            return ["bash", "-e", "-o", "pipefail", "-c", text]
        (script := self._private / "example.py").write_text(text, "utf-8")
        return [sys.executable, script]

    def _run(self, language, text):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        command = self._command(language, text)
        finished = subprocess.run(command, cwd=self._folder, env=self._environment, **options)
        assert finished.returncode == 0, finished.stdout
        return finished.stdout

    def _start(self, text):
        log = self._private / f"service-{len(self._services)}.log"
        with log.open("w") as output:
            command = self._command("sh", f"exec {text}")
            process = subprocess.Popen(
                command, cwd=self._folder, env=self._environment, stdout=output, stderr=output
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._services.append((process, log))

        def is_ready():
            assert process.poll() is None, log.read_text()
            return re.search("subscribed to|is ready", log.read_text())

        eventually(is_ready, timeout=180)

    def _execute(self, text):
        pool = self._stack.enter_context(SessionPool(self._url, pool_size=1))
        for statement in text.splitlines():
            pool.execute(statement)
            if statement.startswith("CREATE USER"):
                self._stack.callback(pool.execute, f"DROP USER {self._user}")

    def _drop_databases(self):
        for url in self._servers:
            with SessionPool(url, pool_size=1) as pool:
                if list(pool.query(f"show databases root.{self._plant}")):
                    pool.execute(f"drop database root.{self._plant}")
        with SessionPool(self._url, pool_size=1, database=self._plant) as pool:
            pool.execute(f"drop database if exists {self._plant}")


def missing_lines(expected, printed):
    """Columns may have other widths, since the tests' names are longer."""
    words = " ".join(printed.split())
    return [line for line in expected.splitlines() if " ".join(line.split()) not in words]


@pytest.fixture
def reader(request):
    with ExitStack() as stack:
        yield Reader(request, stack)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if any(block.language in RUNNABLE for block in blocks_of(page))
    ],
)
def test_a_pages_blocks_run(reader, page):
    setup = Path(__file__).with_name("setup") / f"{page.stem}.sh"
    first = [Block("sh", setup.read_text("utf-8"))] if setup.exists() else []
    reader.follow(first + blocks_of(page))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs(reader, example):
    reader.follow([Block("python", example.read_text("utf-8"))])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_left_out_without_a_reason(page):
    blocks = blocks_of(page)
    assert [each for each in blocks if not each.file and each.language not in {*RUNNABLE, "text"}] == []
    assert "```" not in BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_architecture_names_real_files_and_every_package():
    named = set(
        re.findall(r"`([\w/]+(?:/|\.pyx?|\.pxd|\.h))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    )
    package = ROOT / "src/iotpool"
    assert [path for path in named if not ((package / path).exists() or (ROOT / path).exists())] == []
    assert {f"{file.parent.name}/" for file in package.glob("*/__init__.py")} - named == set()
