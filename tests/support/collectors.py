"""Runs ``iotpool collect``, and publishes to it."""

import json
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress

from iotpool.local.folder import HOST, free_port
from iotpool.mqtt import MqttPool
from tests.support.pools import eventually


def publish(broker, messages, *, retain=False, **options):
    """Publishes ``(topic, payload)`` in order at QoS 1. A payload that is not bytes or text goes as JSON."""
    with MqttPool(broker.url, max_size=1, **options) as pool:
        for topic, payload in messages:
            pool.publish(
                topic, payload if isinstance(payload, bytes | str) else json.dumps(payload), retain=retain
            )


def rejects_in(state):
    """The lines of both files, oldest first, less one that a kill has cut."""
    files = [path for name in ("rejects.1.jsonl", "rejects.jsonl") if (path := state / name).exists()]
    return [json.loads(line) for file in files for line in file.read_text().splitlines() if line[-1:] == "}"]


class CollectorProcess:
    """The command as a process that can be killed and started again. Its output goes to ``log``."""

    def __init__(self, folder, *arguments, env=None):
        folder.mkdir(exist_ok=True)
        self.state, self.log, self._env = folder / "state", folder / "collector.log", env
        self._port = free_port()
        arguments = [*arguments, "--state", self.state, "--metrics", self._port]
        self._command = [sys.executable, "-m", "iotpool", "collect", *map(str, arguments)]

    def start(self, *, wait=True):
        """Waits until it has subscribed."""
        self.log.write_text("")
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)
        if wait:
            self.wait_for_log("subscribed to")
            eventually(self.is_serving)
        return self

    def wait_for_log(self, text):
        eventually(lambda: text in self.log.read_text() or self.process.poll() is not None, 60)
        assert text in self.log.read_text(), self.log.read_text()

    def is_serving(self):
        with suppress(ConnectionRefusedError), socket.create_connection((HOST, self._port)):
            return True

    def get(self, path):
        """The status and text of a page of its own metrics server."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{HOST}:{self._port}{path}", timeout=20) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self):
        lines = (line.split() for line in self.get("/metrics")[1].splitlines() if not line.startswith("#"))
        return {name.removeprefix("iotpool_"): float(value) for name, value in lines}

    def terminate(self):
        self.process.terminate()
        return self.process.wait(100)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
