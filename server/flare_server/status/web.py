"""Serving the live page, the metrics and the health check. Nothing here can change a run."""

import gzip
import ipaddress
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from flare_common.errors import FlareError, TransientError, printable
from flare_common.protocol.link import split_address
from flare_server.status import page
from flare_server.status.reading import RunReader, Status

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = ("127.0.0.1", 9192)
FRESH_FOR = 1.0
"""However many people watch, the folder is read at most once in this many seconds."""
MOST_CONNECTIONS = 32
TEXT, JSON = "text/plain; charset=utf-8", "application/json"
METRICS = "text/plain; version=0.0.4; charset=utf-8"


@contextmanager
def status_page(
    run: Path, address: str | None = None, names: Iterable[str] = ()
) -> Iterator[str | None]:
    """Serve the run in this folder while the block lasts. Yields the page's URL, if there is one.

    `address` is HOST:PORT or "off". With None it is loopback, on a free port if the usual one is
    busy. The page answers to IP addresses, to localhost and to `names`.
    """
    server = _listen(run, address, [split_address(name)[0] for name in names])
    if server is None:
        yield None
        return
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("The status page is at %s", server.url)
        try:
            yield server.url
        finally:
            server.shutdown()


def _listen(run: Path, address: str | None, names: list[str]) -> "_Server | None":
    if address is None:
        host, usual = DEFAULT_ADDRESS
        for port in (usual, 0):
            try:
                return _Server(run, host, port, names)
            except OSError as error:
                log.info("The status page cannot use port %d: %s.", port, error.strerror)
        return None
    if address.strip().lower() == "off":
        return None
    if not address.rpartition(":")[2].strip().isdecimal() or ":" not in address:
        raise FlareError(f"--status cannot be {address!r}. Write off, or HOST:PORT with both.")
    try:
        return _Server(run, *split_address(address), names)
    except OSError as error:
        # At boot, the address may only be late.
        raise (FlareError if isinstance(error, PermissionError) else TransientError)(
            f"The status page cannot listen on {address}: {error.strerror}. "
            "Give --status another address, or off."
        ) from error


class _Server(ThreadingTCPServer):
    allow_reuse_address = os.name == "posix"  # Windows would share a port that is in use.
    daemon_threads = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, run: Path, host: str, port: int, names: list[str]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._names = {name.rstrip(".") for name in ("localhost", host, *names)}
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{self.server_address[1]}/"
        self._reader = RunReader(run)
        self._reading = threading.Lock()
        self._read_at = -math.inf
        self._places = threading.BoundedSemaphore(MOST_CONNECTIONS)

    def current(self) -> tuple[Status, page.View]:
        with self._reading:
            if time.monotonic() - self._read_at >= FRESH_FOR:
                status = self._reader.read()
                self._current = status, page.view_of(status, self._reader.history)
                self._read_at = time.monotonic()
            return self._current

    def answers_to(self, host_header: str) -> bool:
        """A web site can point its own name at this address, but cannot hide that name."""
        try:
            host = split_address(host_header)[0].rstrip(".")
            return host in self._names or ipaddress.ip_address(host) is not None
        except (FlareError, ValueError):
            return False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        # Watchers must not take the threads and file descriptors that devices need.
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10
    server_version, sys_version = "flare-server", ""

    def handle(self) -> None:
        with suppress(ConnectionError):  # A tab was closed.
            super().handle()

    def do_GET(self) -> None:
        try:
            code, kind, body = self._answer(self.path.partition("?")[0])
        except FlareError as error:
            code, kind, body = HTTPStatus.SERVICE_UNAVAILABLE, TEXT, f"{error}\n"
        data = body.encode(errors="replace")
        self.send_response(code)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            data = gzip.compress(data, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("Content-Security-Policy", "frame-ancestors 'none'")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[HTTPStatus, str, str]:
        if path == "/healthz":  # Under any name, as probes use many. It gives away one word.
            return self._health()
        if not self.server.answers_to(host := self.headers.get("Host", "")):
            refusal = (
                f"This page does not answer to the name {printable(host, 100)!r}. "
                "Use its IP address, or start the server with --status-name NAME.\n"
            )
            return HTTPStatus.FORBIDDEN, TEXT, refusal
        match path:
            case "/":
                html = page.render([self.server.current()[1]], polling=True)
                return HTTPStatus.OK, "text/html; charset=utf-8", html
            case "/view.json":
                return HTTPStatus.OK, JSON, page.as_json(self.server.current()[1])
            case "/status.json":
                return HTTPStatus.OK, JSON, page.as_json(self.server.current()[0])
            case "/metrics":
                return HTTPStatus.OK, METRICS, self._metrics()
        return HTTPStatus.NOT_FOUND, TEXT, "Try /, /status.json, /metrics or /healthz.\n"

    def _health(self) -> tuple[HTTPStatus, str, str]:
        try:
            state = self.server.current()[0]["state"]
        except FlareError:
            state = "unreadable"
        # A restarted server is waiting, not stalled, so absent devices cause no loop of restarts.
        sick = state in ("unreadable", "stalled", "interrupted", "diverged")
        return HTTPStatus.SERVICE_UNAVAILABLE if sick else HTTPStatus.OK, TEXT, f"{state}\n"

    def _metrics(self) -> str:
        try:
            from flare_server.status.prometheus import exposition
        except ModuleNotFoundError as error:
            raise FlareError("Metrics need: pip install 'flare-fl[server]'") from error
        return exposition(self.server.current()[0]).decode()

    def log_message(self, format: str, *args: Any) -> None:
        """Requests would drown the run's own log."""
