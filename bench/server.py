"""Starts a program's server on a spare port of this host, and calls it."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from bench.process import end_with_children

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[int]:
    """Yields the port. `command` takes `--host` and `--port`."""
    with socket.create_server((_HOST, 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen([*command, "--host", _HOST, "--port", str(port)], stdout=sys.stderr) as server:
        try:
            while (health := _health(port)).get("status") != "ok":
                if server.poll() is not None or health.get("status") == "error":
                    sys.exit(f"bench: the server did not start. {health.get('message', '')}")
                time.sleep(_POLL_SECONDS)
            yield port
        finally:
            end_with_children(server)


@contextlib.contextmanager
def request(port: int, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection(_HOST, port)) as connection:
        encoded = json.dumps(body).encode() if body else None
        connection.request("POST" if body else "GET", path, encoded, {"Content-Type": "application/json"})
        yield connection.getresponse()


@contextlib.contextmanager
def completion(port: int, body: object) -> Iterator[http.client.HTTPResponse]:
    with request(port, "/v1/completions", body) as response:
        if response.status != http.client.OK:
            sys.exit(f"bench: the server answered {response.status}: {response.read(500)!r}")
        yield response


def require_whole_answer(usage: dict[str, Any], tokens: int) -> None:
    if usage["completion_tokens"] < tokens:
        sys.exit(f"bench: the server gave {usage['completion_tokens']} tokens of {tokens}")


def _health(port: int) -> dict[str, Any]:
    try:
        with request(port, "/health") as response:
            return dict(json.load(response)) if response.status == http.client.OK else {}
    except OSError:
        return {}
