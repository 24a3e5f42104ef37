"""The application in this process, where a test can hold back a client's reading or break the device."""

import asyncio
import itertools
import json
import math
import threading

import pytest

import tts_jax
from tests.support import tiny
from tts_jax.options import GenerationOptions, ServerOptions
from tts_jax.server import routes
from tts_jax.server.backend import Backend
from tts_jax.server.gate import Gate
from tts_jax.server.service import Service
from tts_jax.serving.batch import Batch

RECITED = [*b"?", 256, *b"\nhm ", 257, *b"\tYes!", tiny.END]
DAMAGED = "#"
LOOP = {"prompt": "0", "max_tokens": 200}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It answers a question mark with reasoning and an end token, and a zero with digits for ever."""
    words, logits = tiny.tokenizer(), [[0] * 258 for _ in range(258)]
    words.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    words.chat_template = "{{ messages[-1].content }}{# It may write </think>. #}"
    for tokens in (RECITED, b"0120"):
        for token, following in itertools.pairwise(tokens):
            logits[token][following] = 100
    model = tiny.bigram(logits)
    model.model.embed_tokens.weight[ord(DAMAGED)] = math.nan
    folder = tiny.save(model, tmp_path_factory.mktemp("reciting"), words)
    engine = tts_jax.load(folder, drafter="none", batch_size=1)
    engine.warm_up()
    return engine


@pytest.fixture
def run(engine):
    """Runs a coroutine that is given the application."""
    service, gate = Service(engine.scheduler), Gate(ServerOptions())
    gate.app = routes.application(Backend(engine, service, GenerationOptions(temperature=0), max_queue=8))
    stepping = threading.Thread(target=service.run, daemon=True)

    async def main(test):
        stepping.start()
        try:
            return await asyncio.wait_for(test(gate), 60)
        finally:
            service.stop()
            await asyncio.to_thread(stepping.join, 60)

    return lambda test: asyncio.run(main(test))


class Client:
    """It reads only while `reading` is set."""

    def __init__(self, app, body, path="/v1/completions"):
        self.reading, self.messages, self.status, self.writes = asyncio.Event(), asyncio.Queue(), None, []
        self.reading.set()
        self.messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"host", b"localhost")]}
        self.task = asyncio.ensure_future(app(scope, self.messages.get, self._take))

    async def _take(self, message):
        await self.reading.wait()
        self.status = message.get("status", self.status)
        self.writes += [message.get("body", b"")]

    async def whole(self):
        await self.task
        return json.loads(b"".join(self.writes))

    async def chunks(self):
        await self.task
        *events, done, _ = b"".join(self.writes).split(b"\n\n")
        assert done == b"data: [DONE]"
        return [json.loads(event.removeprefix(b"data: ")) for event in events]


def test_reasoning_and_the_answer_come_apart(run):
    async def test(app):
        body, path = {"messages": [{"role": "user", "content": "Well?"}]}, "/v1/chat/completions"
        return await Client(app, body, path).whole(), await Client(
            app, body | {"stream": True}, path
        ).chunks()

    whole, chunks = run(test)
    assert whole["choices"][0]["message"] == {"role": "assistant", "reasoning": "hm", "content": "Yes!"}
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert ["".join(x.get(name, "") for x in deltas) for name in ("reasoning", "content")] == ["hm", "Yes!"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_a_grammar_begins_after_the_reasoning(run):
    body = {"messages": [{"role": "user", "content": "Well?"}], "regex": "No|Yes!"}
    (choice,) = run(lambda app: Client(app, body | {"logit_bias": {89: 1}}, "/v1/chat/completions").whole())[
        "choices"
    ]
    assert choice["message"] == {"role": "assistant", "reasoning": "hm", "content": "Yes!"}


def test_a_client_that_stops_reading_holds_up_no_one_and_then_gets_all_at_once(run, engine):
    async def test(app):
        stalled, before = Client(app, LOOP | {"stream": True}), engine.scheduler.totals.tokens
        stalled.reading.clear()
        while engine.scheduler.totals.tokens == before:
            await asyncio.sleep(0.001)
        other = await Client(app, LOOP).whole()
        stalled.reading.set()
        return other, await stalled.chunks()

    other, (chunk,) = run(test)
    assert chunk["choices"][0]["text"] == other["choices"][0]["text"] == ("120" * 67)[:200]


@pytest.mark.parametrize("stream", [False, True])
def test_no_round_is_decoded_after_the_one_in_which_a_client_leaves(run, engine, stream, monkeypatch):
    scheduler, stepped, may_go_on = engine.scheduler, threading.Event(), threading.Event()
    step, before = scheduler.step, scheduler.totals.rounds

    def paused_step():
        step()
        stepped.set()
        may_go_on.wait(60)

    async def test(app):
        client = Client(app, LOOP | {"stream": stream})
        await asyncio.to_thread(stepped.wait, 60)
        client.messages.put_nowait({"type": "http.disconnect"})
        await client.task
        may_go_on.set()

    monkeypatch.setattr(scheduler, "step", paused_step)
    run(test)
    assert (scheduler.totals.rounds - before, scheduler.occupancy.running) == (1, 0)


def test_a_failure_of_the_device_is_a_500_or_an_event_and_the_next_request_is_answered(
    run, monkeypatch, caplog
):
    def fail(self):
        raise RuntimeError(LOOP["prompt"] * 9)

    async def test(app):
        with monkeypatch.context() as patch:
            patch.setattr(Batch, "collect", fail)
            whole = await (client := Client(app, LOOP)).whole()
            assert (client.status, whole["error"]["type"]) == (500, "server_error")
            assert await Client(app, LOOP | {"stream": True}).chunks() == [whole]
        assert (await Client(app, LOOP).whole())["usage"]["completion_tokens"] == 200

    run(test)
    assert caplog.text.count("in fail\n") == 2
    assert LOOP["prompt"] * 9 not in caplog.text


def test_logits_that_are_not_finite_fail_their_request_alone(run):
    async def test(app):
        clients = [Client(app, LOOP | {"prompt": prompt}) for prompt in ("0", DAMAGED, "0")]
        return [await client.whole() for client in clients]

    first, failed, last = run(test)
    assert (failed["error"]["code"], "not finite" in failed["error"]["message"]) == (500, True)
    assert first["choices"] == last["choices"]


def test_a_cap_that_the_memory_cannot_hold_is_refused_and_the_default_gives_way(run, engine, monkeypatch):
    monkeypatch.setattr(type(engine.budget), "longest_row", 100)

    async def test(app):
        uncapped = {"messages": [{"role": "user", "content": "0"}]}
        return await Client(app, LOOP).whole(), await Client(app, uncapped, "/v1/chat/completions").whole()

    refused, shortened = run(test)
    assert (refused["error"]["code"], "more than the 100" in refused["error"]["message"]) == (400, True)
    assert shortened["usage"]["total_tokens"] == 100


def test_only_a_request_with_a_seed_is_coupled(run, engine, monkeypatch):
    submit, coupled = engine.scheduler.submit, []

    def watched(requests, salt):
        coupled.extend(request.coupled for request in requests)
        return submit(requests, salt=salt)

    async def test(app):
        for seed in (0, None):
            await Client(app, {"prompt": "0", "n": 2, "seed": seed}).whole()

    monkeypatch.setattr(engine.scheduler, "submit", watched)
    run(test)
    assert coupled == [True, True, False, False]
