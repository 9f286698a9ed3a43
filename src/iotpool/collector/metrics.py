"""Serves a collector's Prometheus metrics at ``/metrics``, and its health at ``/health``."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from iotpool.collector.collector import CollectorStats
from iotpool.pool.network import split_address

# By the attribute of `CollectorStats`: the metric's name and its help text.
_COUNTERS = {
    "messages": ("messages", "Messages taken from the broker."),
    "rows": ("rows", "Rows made from messages."),
    "stored": ("stored_rows", "Rows that the server has acknowledged."),
    "rejects": ("rejects", "Lines added to the file of rejects."),
    "skipped": ("skipped", "Messages without a value, and retained ones without a time."),
}
_GAUGES = {
    "pending": ("pending_rows", "Rows that wait for the server."),
    "spool_bytes": ("spool_bytes", "The size of the spool."),
    "oldest_pending": ("oldest_row_age_seconds", "How long the oldest pending row has waited."),
    "is_connected": ("broker_connected", "1 while subscribed to the broker."),
    "is_full": ("spool_full", "1 while the spool is full, and messages are not acknowledged."),
}


class _Metrics:
    def __init__(self, stats: Callable[[], CollectorStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for family, metrics in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for attribute, (name, text) in metrics.items():
                yield family(f"iotpool_{name}", text, value=getattr(stats, attribute))


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serve_metrics(address: str, stats: Callable[[], CollectorStats]) -> Iterator[None]:
    """``address`` is ``host:port``, or a port alone for loopback."""
    port = address.removeprefix(":")
    host_and_port = split_address(f"127.0.0.1:{port}" if port.isdecimal() else address)
    registry = CollectorRegistry()
    registry.register(_Metrics(stats))
    ProcessCollector(registry=registry)
    metrics = make_wsgi_app(registry)

    def answer(request: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if request["PATH_INFO"].rstrip("/") not in ("/health", "/healthz"):
            return metrics(request, start_response)  # type: ignore[no-any-return]
        problem = stats().problem
        start_response("503 Service Unavailable" if problem else "200 OK", [("Content-Type", "text/plain")])
        return [f"{problem or 'ok'}\n".encode()]

    try:
        server = _Server(*host_and_port)
    except OSError as error:
        raise OSError(f"cannot serve --metrics at {address}: {error.strerror}") from error
    with server:
        server.set_app(answer)
        threading.Thread(target=server.serve_forever, args=[0.2], name="iotpool-metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
