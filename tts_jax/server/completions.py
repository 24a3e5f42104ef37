"""The two completion routes."""

import time
from collections.abc import AsyncIterator

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tts_jax.errors import InputError
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.server import bodies, limits, transport
from tts_jax.server.backend import Backend
from tts_jax.server.replies import Json, Reply
from tts_jax.serving.request import Request, Requests
from tts_jax.serving.submission import Event


class Completions:
    """An ASGI application, so that a request's place in the queue and its rows last until the reply ends."""

    def __init__(self, backend: Backend, body: type[bodies.Generation], reply: type[Reply]) -> None:
        self._backend, self._body, self._reply = backend, body, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backend, arrival, http = self._backend, time.perf_counter(), HttpRequest(scope, receive)
        body = await transport.read(http, self._body)
        options = body.options(backend.defaults)
        with backend.places(len(body.prompts) * body.n):
            requests = await backend.in_thread(_prepare, backend.engine.requests, body, options)
            await transport.while_connected(http, self._answer(http, send, body, requests, arrival))

    async def _answer(
        self, http: HttpRequest, send: Send, body: bodies.Generation, requests: list[Request], arrival: float
    ) -> None:
        backend = self._backend
        reply = self._reply(backend.model, backend.spell, backend.engine.tokenizer.detokenize)
        with backend.service.submitted(requests, body.cache_salt) as events:
            recorded = self._recorded(events, reply, arrival)
            if body.stream:
                await transport.send_events(_chunks(recorded, reply, body, len(requests)), send)
                return
            async for _ in recorded:
                pass
        await JSONResponse(reply.whole())(http.scope, http.receive, send)

    async def _recorded(
        self, batches: AsyncIterator[list[Event]], reply: Reply, arrival: float
    ) -> AsyncIterator[list[Event]]:
        metrics, is_first = self._backend.metrics, True
        async for events in batches:
            if is_first:
                metrics.first_token.observe(time.perf_counter() - arrival)
                is_first = False
            reply.record(events)
            yield events
        metrics.latency.observe(time.perf_counter() - arrival)
        for result in reply.results.values():
            metrics.answers.labels(result.finish_reason).inc()


def _prepare(maker: Requests, body: bodies.Generation, options: GenerationOptions) -> list[Request]:
    """One request for each choice. With a seed, its text depends on neither the load nor other prompts."""
    requests, seeded, has_seed = [], options.seeded(), body.seed is not None
    for place, prompt in enumerate(prompts := body.prompts):
        first = maker.make(Record(prompt, origin=f"prompt {place}" if prompts[1:] else None), place, seeded)
        if body.max_tokens and body.max_tokens > first.max_tokens:
            raise InputError(
                f"max_tokens is {body.max_tokens}, but after a prompt of {len(first.tokens)} tokens "
                f"the model's context has room for {first.max_tokens}"
            )
        requests += [first._replace(sample=i, coupled=has_seed, has_own_seed=has_seed) for i in range(body.n)]
    echoed = options.echo * (1 + options.top_logprobs) * sum(len(each.tokens) for each in requests)
    if echoed > limits.MOST_ECHOED_LOGPROBS:
        raise InputError(
            f"echo would give {echoed:,} log-probabilities, and the limit is {limits.MOST_ECHOED_LOGPROBS:,}"
        )
    return requests


async def _chunks(
    batches: AsyncIterator[list[Event]], reply: Reply, body: bodies.Generation, choices: int
) -> AsyncIterator[list[Json]]:
    yield reply.opening_chunks(choices)
    async for events in batches:
        yield reply.chunks(events)
    if body.stream_options.include_usage:
        yield [reply.usage_chunk()]
