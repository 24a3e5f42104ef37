"""The socket, and uvicorn in a thread of its own. Nothing here imports JAX, so a port is taken at once."""

import os
import socket
import threading
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from tts_jax.errors import InputError
from tts_jax.options import ServerOptions
from tts_jax.server import limits
from tts_jax.server.gate import is_loopback

# Longer than clients and proxies keep an idle connection, so that none is closed just as it is reused.
_SECONDS_TO_KEEP_ALIVE = 75
_SECONDS_TO_FLUSH = 5


class Listener:
    """Serves `app` inside a `with` block."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._socket = _bind(options)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_SECONDS_TO_KEEP_ALIVE,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: Any) -> None:
        """Gives the replies that have been written a moment to be read."""
        self._server.should_exit = True
        self._thread.join(_SECONDS_TO_FLUSH)


def _bind(options: ServerOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot find the address of --host {options.host}: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (options.api_key or is_loopback(str(address[0]))):
        raise InputError(
            f"other machines could reach --host {options.host}, so give --api-key or set TTS_JAX_API_KEY"
        )
    try:
        bound = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on {options.host}, port {options.port}: {cause}") from None
    # Connections inherit these. The first sends each chunk at once. With the second, which only Linux
    # has, a client that stops reading, or vanishes, comes to count as disconnected.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.SECONDS_TO_READ)
    return bound
