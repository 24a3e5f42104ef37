"""Who may connect, and what stops a server before it loads anything."""

import contextlib
import http.client
import itertools
import socket
import sys
import threading

import pytest
from starlette.responses import PlainTextResponse, StreamingResponse
from typer.testing import CliRunner

from tts_jax.cli.main import app
from tts_jax.options import ServerOptions
from tts_jax.server import limits
from tts_jax.server.gate import Gate
from tts_jax.server.listener import Listener


@contextlib.contextmanager
def serving(inner, **options):
    """Yields the address, for `http.client`."""
    gate = Gate(chosen := ServerOptions(port=0, **options))
    gate.app = inner
    with Listener(gate, chosen) as listener:
        yield listener.url.removeprefix("http://")


def get(address, path="/v1/models", **headers):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_with_no_key_only_a_local_host_and_its_own_origin_pass():
    with serving(PlainTextResponse("in")) as address:
        for host in ("localhost", "LocalHost:80", "127.0.0.1:1", "[::1]:8000"):
            assert get(address, Host=host, Authorization="Bearer ") == (200, "in")
        for host in ("page.example", "localhost.example:80", "127.0.0.1.example", "a@localhost", "[::1", ""):
            assert get(address, Host=host)[0] == 403
        assert get(address, Origin=f"http://{address}")[0] == 200
        for origin in ("https://page.example", "null", "http://localhost:1"):
            assert get(address, Origin=origin)[0] == 403


def test_with_a_key_all_but_health_needs_it():
    with serving(PlainTextResponse("in"), api_key="sésame") as address:
        right = "Bearer sésame".encode()
        assert get(address, Authorization=right, Host="a.example", Origin="https://b.example") == (200, "in")
        for wrong in (b"", b"Bearer ", right[:-1], right + b"!", "Basic sésame".encode(), b"Bearer \xff"):
            assert get(address, Authorization=wrong)[0] == 401
        assert [get(address, path)[0] for path in ("/health", "/metrics", "/health/")] == [200, 401, 401]


def test_a_fault_is_logged_without_its_message(caplog):
    prompt = "what the user wrote"

    async def failing(scope, receive, send):
        raise KeyError(prompt) from ValueError(prompt)

    with serving(failing) as address:
        status, reply = get(address)
    assert status == 500
    assert [word in caplog.text for word in ("KeyError", "ValueError", "in failing")] == [True] * 3
    assert prompt not in caplog.text + reply


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the timeout")
def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_TO_READ", 1)
    dropped = threading.Event()

    async def endless(scope, receive, send):
        await StreamingResponse(itertools.repeat(b"x" * 2**16))(scope, receive, send)
        dropped.set()

    with serving(endless) as address, contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/")
        assert dropped.wait(30)


def refusal(*arguments, **environment):
    """The model does not exist, so a command that got as far as loading it would say so."""
    words = ["serve", "--model", "/absent", "--port", "0", *map(str, arguments)]
    done = CliRunner().invoke(app, words, env={"TTS_JAX_API_KEY": None, **environment})
    assert done.exit_code == 2
    return done.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *given, **named: pytest.fail("it was bound"))
    assert "give --api-key or set TTS_JAX_API_KEY" in refusal("--host", host, TTS_JAX_API_KEY="")
    assert "api_key cannot be" in refusal("--host", host, "--api-key", "")


def test_the_key_may_come_from_the_environment_or_a_run_file(monkeypatch, tmp_path):
    keys, made = [], Gate.__init__
    monkeypatch.setattr(Gate, "__init__", lambda self, given: keys.append(given.api_key) or made(self, given))
    (run_file := tmp_path / "run.toml").write_text('api-key = "filed"\nseed = 1')
    assert "inherited" not in refusal(TTS_JAX_API_KEY="inherited")
    assert "Each request gives its own seed" in refusal("--config", run_file)
    assert [key.get_secret_value() for key in keys] == ["inherited", "filed"]


def test_a_taken_port_and_a_folder_that_cannot_be_saved_fail_before_loading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("--port", port)
    assert "exists already" in refusal("--save-adapter", tmp_path)
    assert "not a folder that can be written to" in refusal("--save-adapter", tmp_path / "absent" / "learned")
