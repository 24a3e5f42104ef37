"""Bodies in and server-sent events out, over ASGI."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Send

from tts_jax.errors import InputError, validated
from tts_jax.server import failures, limits
from tts_jax.server.bodies import Body


async def read[Schema: Body](request: Request, schema: type[Schema]) -> Schema:
    """Counts the bytes as they come, since a chunked body does not state its size."""
    _require_small(int(request.headers.get("content-length", 0)))
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _require_small(len(data))
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object")
    return validated(schema, fields)


async def send_events(batches: AsyncIterator[Sequence[Any]], send: Send) -> None:
    """Each batch is one write."""
    stream = StreamingResponse(_framed(batches), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
    await stream.stream_response(send)


async def while_connected(request: Request, work: Awaitable[None]) -> None:
    """Cancels `work` when the client leaves, even if nothing is being written. The body must be read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _framed(batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
    try:
        async for batch in batches:
            if batch:
                # Some clients would take U+2028 for the end of a line.
                yield b"".join(_event(pydantic_core.to_json(each, ensure_ascii=True)) for each in batch)
    except Exception as error:  # The status has been sent, so only an event can tell of it.
        yield _event(bytes(failures.response(error).body))
    yield _event(b"[DONE]")


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def _require_small(size: int) -> None:
    if size > limits.LARGEST_BODY:
        raise HTTPException(413, f"the body is over the limit of {limits.LARGEST_BODY:,} bytes")
