"""What a local server refuses, before any JVM has started or as soon as one fails."""

import hashlib
import json
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from iotpool.local import LocalServer, LocalServerError, jars
from iotpool.local.folder import Folder, read_properties, update_properties
from iotpool.local.node import ConfigNode, DataNode
from tests.support.servers import quick_server


@pytest.mark.parametrize(
    "options",
    [
        {"version": "1.3.3"},
        {"heap": "lots"},
        {"heap": "1G -Dx=y"},
        {"port": 70_000},
        {"data_nodes": 0},
        {"settings": {"dn_rpc_address": "127.0.0.2"}},
        {"settings": {"dn_rpc_port": 6667}},
        {"settings": {"a=b\nc": 1}},
    ],
)
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(ValueError):
        LocalServer(tmp_path, **options)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(LocalServerError, match="holds other files"):
        LocalServer(tmp_path).start()
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_data_whose_layout_file_is_gone_is_not_taken_for_a_failed_first_start(tmp_path):
    (tmp_path / "iotpool.lock").touch()
    (tmp_path / "datanode1").mkdir()
    with pytest.raises(LocalServerError, match=r"no iotpool\.json"):
        LocalServer(tmp_path).start()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["datanode1", "iotpool.lock"]


def test_a_dropped_server_still_removes_its_temporary_folder():
    program = "from iotpool.local import LocalServer; print(LocalServer().folder)"
    folder = Path(subprocess.check_output([sys.executable, "-c", program], text=True).strip())
    assert folder.name.startswith("iotpool-")
    assert not folder.exists()


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LocalServerError, match="cannot keep a server in"):
        LocalServer(tmp_path / "file").start()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"format": 2}, {}, "has format 2"),
        ({"colour": "red"}, {}, "is damaged"),
        ({"version": "9.9"}, {}, "another IoTDB version, 9.9"),
        ({}, {"version": "2.0.1-beta"}, "another IoTDB version, 2.0.12"),
        ({}, {"data_nodes": 3}, "data_nodes=1"),
    ],
)
def test_a_folder_made_for_another_server_is_kept_and_unlocked(tmp_path, change, options, message):
    layout = {"format": 1, "version": "2.0.12", "config_node": {}, "data_nodes": [{}], "was_ready": True}
    (tmp_path / "iotpool.json").write_text(text := json.dumps(layout | change))
    with pytest.raises(LocalServerError, match=message):
        LocalServer(tmp_path, **options).start()
    assert (tmp_path / "iotpool.json").read_text() == text
    Folder(tmp_path).unlock()


def test_a_port_in_use_is_named_at_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(LocalServerError, match=f"port {port} .* in use"):
            LocalServer(tmp_path, port=port).start()
    assert not list(tmp_path.glob("*/node.log"))


@pytest.mark.parametrize("kind", [ConfigNode, pytest.param(DataNode, marks=pytest.mark.slow)])
def test_a_port_taken_during_the_start_is_never_called_and_its_node_is_named(kind, monkeypatch):
    strangers, spawn = [], kind.spawn

    def spawn_and_take_the_port(node):
        spawn(node)
        strangers.append(socket.create_server(("127.0.0.1", node.port)))

    monkeypatch.setattr(kind, "spawn", spawn_and_take_the_port)
    with pytest.raises(LocalServerError, match=f"the {kind.__name__} could not open one of its ports"):
        quick_server().__enter__()
    with strangers[0] as stranger:
        assert select.select([stranger], [], [], 0)[0] == []


def test_a_failed_start_shows_the_end_of_the_log_and_leaves_nothing():
    server = LocalServer(jvm_options=["-XX:+NoSuchOption"])
    with pytest.raises(LocalServerError, match=r"(?s)ConfigNode failed to start.*NoSuchOption"), server:
        pass
    assert server.pids == []
    assert not server.folder.exists()


def test_a_slow_start_is_given_up():
    server = LocalServer(start_timeout=0)
    with pytest.raises(LocalServerError, match="was not ready in 0 s"), server:
        pass
    assert server.pids == []


@pytest.mark.parametrize("banner", [None, 'java version "1.8.0_392"', 'openjdk version "11.0.2"'])
def test_missing_or_old_java_is_named(tmp_path, monkeypatch, banner):
    if banner:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho '{banner}' >&2")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(LocalServerError, match="needs Java 17"):
        LocalServer(tmp_path / "server").start()


def test_a_setting_stays_one_value_and_is_remembered(tmp_path):
    file = tmp_path / "conf" / "server.properties"
    update_properties(file, {"path": "C:\\é\nwal_mode=DISABLE", "on": True})
    update_properties(file, {"on": False})
    assert read_properties(file) == {"path": "C:\\\\\\u00e9\\nwal_mode=DISABLE", "on": "false"}
    assert file.stat().st_mode & 0o077 == 0


class TestJars:
    @pytest.fixture
    def pins(self, tmp_path, monkeypatch):
        """Pins one jar, and puts a stand-in in place of the repository."""

        def download(resolver, artifact):
            self.downloads += 1
            self.repositories = list(artifact.context.remote_repos.values())
            artifact.cached_path.parent.mkdir(parents=True)
            artifact.cached_path.write_bytes(self.served)
            return artifact.cached_path

        self.served, self.downloads = b"a jar", 0
        monkeypatch.setattr("jgo.maven.PythonResolver.download", download)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        (tmp_path / "pins").write_text(f"{hashlib.sha256(self.served).hexdigest()} org.example:lib:1.0\n")
        return tmp_path / "pins"

    def test_a_jar_is_downloaded_once_and_again_if_damaged(self, pins):
        (jar,) = jars.fetch(pins)
        assert (jars.fetch(pins), self.downloads) == ([jar], 1)
        jar.write_bytes(b"a ja")
        jars.fetch(pins)
        assert jar.read_bytes() == b"a jar"

    def test_a_download_with_another_checksum_is_not_kept(self, pins):
        self.served = b"another jar"
        with pytest.raises(LocalServerError, match="pinned checksum"):
            jars.fetch(pins)
        assert list((jars.cache_folder() / "jars").iterdir()) == []

    @pytest.mark.parametrize(
        ("mirrors_of", "chosen"),
        [(["*"], 0), (["*", "other, central"], 1), (["*,!central", "external:*"], 1)],
    )
    def test_the_users_maven_mirror_is_used(self, pins, tmp_path, monkeypatch, mirrors_of, chosen):
        mirrors = "".join(
            f"<mirror><mirrorOf>{of}</mirrorOf><url>https://maven.example/{number}/</url></mirror>"
            for number, of in enumerate(mirrors_of)
        )
        (tmp_path / ".m2").mkdir()
        (tmp_path / ".m2/settings.xml").write_text(
            f'<settings xmlns="urn:settings"><mirrors>{mirrors}</mirrors></settings>'
        )
        monkeypatch.setenv("HOME", str(tmp_path))
        jars.fetch(pins)
        assert self.repositories == [f"https://maven.example/{chosen}"]

    def test_without_the_extra_the_error_names_it(self, pins, monkeypatch):
        monkeypatch.setitem(sys.modules, "jgo.maven", None)
        with pytest.raises(ImportError, match=r"iotpool\[server\]"):
            jars.fetch(pins)
