"""The table of routes, and those that generate nothing."""

import time

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tts_jax.server import bodies, transport
from tts_jax.server.backend import Backend
from tts_jax.server.completions import Completions
from tts_jax.server.replies import ChatReply, CompletionReply


def application(backend: Backend) -> ASGIApp:
    """It raises its errors, for the gate to answer."""
    tokenizer, started = backend.engine.tokenizer, int(time.time())
    context = backend.engine.pair.target.model.config.context_length

    async def models(request: Request) -> Response:
        model = {"id": backend.model, "object": "model", "created": started, "owned_by": "tts-jax"}
        return JSONResponse(
            {"object": "list", "data": [model | {"root": backend.model, "max_model_len": context}]}
        )

    async def metrics(request: Request) -> Response:
        text = prometheus.generate_latest(backend.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    async def tokenize(request: Request) -> Response:
        body = await transport.read(request, bodies.Tokenize)
        with backend.places(1):
            tokens = await backend.in_thread(tokenizer.tokenize, body.prompt, body.add_special_tokens)
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def detokenize(request: Request) -> Response:
        body = await transport.read(request, bodies.Detokenize)
        with backend.places(1):
            return JSONResponse({"prompt": await backend.in_thread(tokenizer.detokenize, body.tokens)})

    async def tokenizer_info(request: Request) -> Response:
        return JSONResponse(tokenizer.description)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    routes = [
        Route("/v1/chat/completions", Completions(backend, bodies.Chat, ChatReply), methods=["POST"]),
        Route("/v1/completions", Completions(backend, bodies.Completion, CompletionReply), methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
    ]
    router = Router(routes, redirect_slashes=False)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        backend.service.require_running()
        # With an "app" in its scope, a router raises for 404 and 405 and does not answer in plain text.
        await router({**scope, "app": app}, receive, send)

    return app
