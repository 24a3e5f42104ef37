"""Servers of OpenAI's API as child processes on loopback, and a client that takes little of their CPU."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tts_jax.errors import Error

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HOST = "127.0.0.1"
_SECONDS_TO_WAIT = 600


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}"

    @contextlib.contextmanager
    def sent(
        self, path: str, body: Any = None, headers: Mapping[str, str] = {}
    ) -> Iterator[http.client.HTTPConnection]:
        """Gets, or posts a `body`, which is sent as JSON if it is a dict. Leaving the block hangs up."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(_HOST, self.port, _SECONDS_TO_WAIT)) as connection:
            connection.request("GET" if body is None else "POST", path, data, {**headers})
            yield connection

    def fetch(self, path: str, body: Any = None, headers: Mapping[str, str] = {}) -> tuple[int, bytes]:
        with self.sent(path, body, headers) as connection, connection.getresponse() as response:
            return response.status, response.read()

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a reply, of which the last has its usage."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self.sent(path, streamed) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise Error(f"the server answered {response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                        raise Error(f"the server broke off: {chunk['error']}")
                    yield chunk

    def metrics(self) -> dict[str, float]:
        """Each is summed over its labels."""
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(self.fetch("/metrics")[1].decode()):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def wait_for_health(self, status: int = 200) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                if self.fetch("/health")[0] == status:
                    return
            time.sleep(0.05)
        raise Error(f"{self.log.read_text(errors='replace')[-2000:]}\nthe server has ended")


def ours(*arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name("tts-jax")), "serve", *map(str, arguments)]


@contextlib.contextmanager
def started(
    command: Sequence[str], environment: Mapping[str, str] = {}, status: int = 200
) -> Iterator[Server]:
    """Gives `command` a free port, and waits until its health has this `status`."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if name != "TTS_JAX_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            stdout=log,
            stderr=log,
            env={**inherited, **environment},
        ) as process,
    ):
        try:
            server = Server(process, port, Path(log.name))
            server.wait_for_health(status)
            yield server
        finally:
            process.kill()
