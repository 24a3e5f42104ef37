"""The outermost ASGI application. It decides who gets in, and answers while the engine is loading."""

import hmac
import ipaddress
import re

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tts_jax.options import ServerOptions
from tts_jax.server import failures

_HOST = re.compile(r"(?:\[(?P<bracketed>.+)\]|(?P<bare>[^:]+))(?::\d+)?")


class Gate:
    """`app` takes the requests that pass. Until it is set, they get 503."""

    def __init__(self, options: ServerOptions) -> None:
        self._key = options.api_key and options.api_key.get_secret_value().encode()
        self._names = {"localhost", options.host.lower()}
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._handler(Request(scope))(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await failures.response(error)(scope, receive, send)

    def _handler(self, request: Request) -> ASGIApp:
        if not self._key:
            self._require_local(request.headers.get("host", ""), request.headers.get("origin"))
        elif request.scope["path"] != "/health":
            _require_key(self._key, request.headers.get("authorization", ""))
        if self.app is None:
            raise failures.try_later(503, "the model is still loading")
        return self.app

    def _require_local(self, host: str, origin: str | None) -> None:
        """A web page can post to loopback, and can read the reply too if its own name resolves there."""
        found = _HOST.fullmatch(host.lower())
        name = (found["bracketed"] or found["bare"]) if found else ""
        if name not in self._names and not is_loopback(name):
            raise HTTPException(403, "the Host header must name this machine's loopback, or use --api-key")
        if origin not in (None, f"http://{host}"):
            raise HTTPException(403, "a request from another Origin needs a server with --api-key")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _require_key(key: bytes, authorization: str) -> None:
    scheme, _, given = authorization.partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if not hmac.compare_digest(given.encode("latin-1"), key) or scheme.lower() != "bearer":
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
