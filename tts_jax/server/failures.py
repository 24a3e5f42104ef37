"""What a client and the log are told when a request fails."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tts_jax.errors import DeviceMemoryError, InputError, NumericalError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}

_log = logging.getLogger(__name__)


class EngineError(Exception):
    """The device or a program failed under a request. The cause says how."""


def try_later(status: int, message: str) -> HTTPException:
    return HTTPException(status, message, {"Retry-After": "1"})


def response(error: Exception) -> JSONResponse:
    """In OpenAI's form. A fault that is not the client's is also logged."""
    headers = None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case InputError() | DeviceMemoryError():
            status, message = 400, str(error)
        case NumericalError():
            status, message = 500, str(error)
            _log.error("A request failed: %s", error)
        case _:
            status, message = 500, "the server failed to answer; its log has the details"
            _log.error("A request failed:\n%s", _without_prompts(error))
    kind = _TYPES.get(status, "invalid_request_error")
    details: dict[str, Any] = {"message": message, "type": kind, "param": None, "code": status}
    return JSONResponse({"error": details}, status, headers)


def _without_prompts(error: BaseException) -> str:
    """A traceback. Any message might quote a prompt, but for the device's, which never sees text."""
    kind = type(error).__name__
    summary = f"{kind}: {error}" if kind == "JaxRuntimeError" else kind
    cause = f"{_without_prompts(error.__cause__)}\nwhich caused\n" if error.__cause__ else ""
    return "".join([cause, *traceback.format_tb(error.__traceback__), summary])
