"""Thousands of mixed requests to one server on a tiny model, of which some hang up and some are malformed."""

import collections
import concurrent.futures
import contextlib
import json
import random
import string
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import typer

from benchmarks import servers, shapes, tables
from benchmarks.servers import CHAT, COMPLETIONS, Server
from benchmarks.tables import Positive, Rows
from tts_jax.bench import stand_ins
from tts_jax.errors import Error

_TINY = shapes.QWEN3_8B | {
    **{"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024},
}
_FILTERS = {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 0.5}
_FAULTS: list[dict[str, Any]] = [
    {"temperature": -1},
    {"top_p": "high"},
    {"max_tokens": 0},
    {"max_tokens": 10**9},
    {"n": 10**6},
    {"stop": [""]},
    {"seed": [1]},
    {"logit_bias": {"1": 500}},
    {"regex": "("},
    {"prompt": "", "messages": []},
    {"prompt": [2**40], "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"prompt": [[1], None], "messages": [{"content": "no role"}]},
]
_TOLERANCE = 1e-3
_SECONDS_TO_SETTLE = 10


class Case(NamedTuple):
    path: str
    body: dict[str, Any]


class Choice(NamedTuple):
    """A random model's text hardly depends on its context, so the log-probabilities are compared too."""

    text: str
    logprobs: list[float]

    def matches(self, other: "Choice") -> bool:
        same = self.text == other.text and len(self.logprobs) == len(other.logprobs)
        return same and np.allclose(self.logprobs, other.logprobs, rtol=0, atol=_TOLERANCE)


def measure(
    requests: Annotated[int, typer.Option(min=10)] = 5000,
    clients: Positive = 12,
    batch_size: Positive = 8,
    cases: Annotated[int, typer.Option(min=1, help="Requests whose answers are first taken alone.")] = 100,
    model: Annotated[str | None, typer.Option(show_default="a tiny random one")] = None,
    drafter: Annotated[str | None, typer.Option(show_default="a smaller random one")] = None,
    seed: int = 0,
) -> Rows:
    """A fifth of the requests are cancelled and a tenth are malformed. The drafter learns throughout."""
    rng = random.Random(seed)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = model or stand_ins.write_random(folder / "model", _TINY)
        drafter = drafter or stand_ins.write_random(folder / "drafter", _TINY | {"num_hidden_layers": 1})
        options = ["--dtype", "float32", "--adapt", "on", "--batch-size", batch_size]
        server = stack.enter_context(
            servers.started(servers.ours("--model", model, "--drafter", drafter, *options))
        )
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(clients))

        known = [(case, _answer(server, case, False)) for case in (_repeatable(rng) for _ in range(cases))]
        outcomes: collections.Counter[str] = collections.Counter()
        for tenth in np.array_split(range(requests), 10):
            generators = [random.Random(rng.random()) for _ in tenth]
            outcomes.update(threads.map(lambda own: _outcome(server, own, known), generators))
            yield _report(server, outcomes)


def _random_case(rng: random.Random) -> Case:
    def words(most: int) -> str:
        return "".join(rng.choices(string.ascii_letters, k=rng.randint(1, most)))

    prompt = rng.choice(["", "A shared opening. " * 10]) + words(rng.choice([10, 60, 400]))
    body = {
        "max_tokens": rng.randint(1, 64),
        "temperature": rng.choice([0.5, 1]),
        "n": rng.choice([1, 1, 1, 3]),
        "stop": [words(2) for _ in range(rng.randrange(3))],
        "cache_salt": words(1) if rng.random() < 0.1 else None,
        **{name: value for name, value in _FILTERS.items() if rng.random() < 0.3},
    }
    if rng.random() < 0.5:
        return Case(CHAT, body | {"messages": [{"role": "user", "content": prompt}], "logprobs": True})
    given = rng.choice([prompt, [*prompt.encode()], [prompt, words(20)]])
    return Case(COMPLETIONS, body | {"prompt": given, "logprobs": 0})


def _repeatable(rng: random.Random) -> Case:
    path, body = _random_case(rng)
    return Case(path, body | ({"temperature": 0} if rng.random() < 0.5 else {"seed": rng.randrange(2**32)}))


def _outcome(server: Server, rng: random.Random, known: Sequence[tuple[Case, list[Choice]]]) -> str:
    draw, streams = rng.random(), rng.random() < 0.5
    try:
        if draw < 0.1:
            path, body = _random_case(rng)
            malformed = rng.choice([b"[]", json.dumps(body).encode()[:-1], *(body | x for x in _FAULTS)])
            return "refused" if server.fetch(path, malformed)[0] == 400 else "failed"
        if draw < 0.3:
            path, body = _random_case(rng)
            with server.sent(path, body | {"max_tokens": 400, "stop": None, "stream": streams}):
                time.sleep(rng.uniform(0, 0.1))
            return "cancelled"
        if draw < 0.5:
            _answer(server, _random_case(rng), streams)
            return "sampled"
        case, alone = rng.choice(known)
        choices = _answer(server, case, streams)
        return "right" if len(choices) == len(alone) and all(map(Choice.matches, choices, alone)) else "wrong"
    except Error:
        return "failed"


def _answer(server: Server, case: Case, streams: bool) -> list[Choice]:
    if streams:
        parts = [part for chunk in server.stream(*case) for part in chunk["choices"]]
    else:
        status, reply = server.fetch(*case)
        if status != 200:
            raise Error(f"the server answered {status}: {reply.decode()}")
        parts = json.loads(reply)["choices"]
    choices: dict[int, Choice] = collections.defaultdict(lambda: Choice("", []))
    for part in parts:
        text = part.get("text") or part.get("message", part.get("delta", {})).get("content", "")
        given = part["logprobs"] or {}
        logprobs = given.get("token_logprobs") or [each["logprob"] for each in given.get("content", [])]
        choices[part["index"]] = Choice(choices[part["index"]].text + text, logprobs)
    return [choice for _, choice in sorted(choices.items())]


def _report(server: Server, outcomes: collections.Counter[str]) -> dict[str, Any]:
    deadline = time.monotonic() + _SECONDS_TO_SETTLE
    while True:
        metrics = server.metrics()
        left = metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]
        if not left or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    process, maps = psutil.Process(server.process.pid), Path(f"/proc/{server.process.pid}/maps")
    return {
        "requests": outcomes.total(),
        **{name: outcomes[name] for name in ("right", "wrong", "sampled", "cancelled", "refused", "failed")},
        "logged failures": server.log.read_text(errors="replace").count("A request failed"),
        "left running": int(left),
        "compilations": int(metrics["tts_jax:compilations_total"]),
        "updates": int(metrics["tts_jax:updates_total"]),
        "resident MiB": process.memory_info().rss / 2**20,
        "mappings": maps.read_bytes().count(b"\n") if maps.exists() else "",
    }


if __name__ == "__main__":
    tables.run(measure)
