"""The server on real weights, beside the same requests in Python, plain decoding and llama-server."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import shlex
import statistics
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import tts_jax
from benchmarks import servers, tables
from benchmarks.bandwidth import cores
from benchmarks.tables import Positive, Rows
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.errors import InputError
from tts_jax.jobs.prompts import Record, read_prompts
from tts_jax.options import DEFAULT_MODEL, GenerationOptions

_OURS = "tts-jax serve"
_WARM_UP_PROMPT = "Count from one to twenty."
_TOKENS_OF_A_TRIAL = 4
_CONTEXT_OF_A_SLOT = 512


class Workload(NamedTuple):
    """`prompts` are by the number of clients. None comes twice, since a server may remember it."""

    prompts: Mapping[int, Sequence[str]]
    settings: Mapping[str, Any]
    trials: Sequence[str]


class Timings(NamedTuple):
    """`speeds` are in tokens per second, by the number of clients."""

    speeds: Mapping[int, float]
    first_tokens: Sequence[float]


def measure(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    prompts: Path = OWN_PROMPTS,
    clients: Annotated[list[int], typer.Option(min=1, help="Repeats.")] = [1, 4, 16],
    count: Annotated[int, typer.Option(min=1, help="Prompts for each, or one for each client if more.")] = 4,
    max_tokens: Positive = 128,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    trials: Annotated[int, typer.Option(min=1, help="Of the time to the first token.")] = 5,
    python: Annotated[bool, typer.Option(help="Time the same requests without HTTP.")] = True,
    plain: Annotated[bool, typer.Option(help="Time --drafter none.")] = True,
    llama_server: Annotated[Path, typer.Option(help="Its program.")] = Path("llama-server"),
    llama_arm: Annotated[list[str], typer.Option(help="Its arguments for one arm. Repeats.")] = [],
) -> Rows:
    """Tokens per second from the first request to the last token, prefill included, on warm servers."""
    texts = [record.prompt for record in read_prompts(prompts)]
    sizes = {each: max(each, count) for each in clients}
    if sum(sizes.values()) > len(texts):
        raise InputError(f"these clients need {sum(sizes.values())} prompts, and {prompts} has {len(texts)}")
    unused = iter(texts)
    workload = Workload(
        {each: [*itertools.islice(unused, size)] for each, size in sizes.items()},
        {"max_tokens": max_tokens, "temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0},
        texts[:trials],
    )

    options = {"model": model, "drafter": drafter, "batch_size": max(clients)}
    command = servers.ours("--model", model, "--batch-size", max(clients), "--drafter")
    arms = {_OURS: functools.partial(_over_http, [*command, drafter], workload)}
    if python:
        arms["tts-jax in Python"] = functools.partial(_in_a_process, options, workload)
    untried = workload._replace(trials=[])
    if plain:
        arms[f"{_OURS} --drafter none"] = functools.partial(_over_http, [*command, "none"], untried)
    slots = ["--parallel", max(clients), "--ctx-size", max(clients) * (_CONTEXT_OF_A_SLOT + max_tokens)]
    for words in map(shlex.split, llama_arm):
        theirs = [*map(str, [llama_server, "--threads", cores(), *slots]), *words]
        name = " ".join(["llama-server", *(Path(word).name for word in words)])
        arms[name] = functools.partial(_over_http, theirs, untried)

    # One arm is loaded at a time, since each may take all of the device's memory.
    timings = {}
    for name, arm in arms.items():
        timings[name] = arm()
        for each, speed in timings[name].speeds.items():
            ratio = timings[_OURS].speeds[each] / speed
            yield {"arm": name, "clients": each, "tokens/s": speed, f"{_OURS} over it": ratio}
    for name, timing in timings.items():
        if timing.first_tokens:
            span = "to the first chunk" if name == _OURS else "its prefill and one round"
            yield {"arm": name, "span": span, "median ms": 1000 * statistics.median(timing.first_tokens)}


def _timings(workload: Workload, answer: Callable[[str], int], trial: Callable[[str], float]) -> Timings:
    """`answer` gives a count of tokens, and `trial` seconds."""
    answer(_WARM_UP_PROMPT)
    speeds = {}
    for clients, prompts in workload.prompts.items():
        with concurrent.futures.ThreadPoolExecutor(clients) as threads:
            started = time.perf_counter()
            speeds[clients] = sum(threads.map(answer, prompts)) / (time.perf_counter() - started)
    return Timings(speeds, [*map(trial, workload.trials)])


def _over_http(command: Sequence[str], workload: Workload) -> Timings:
    def body(prompt: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": prompt}], **workload.settings}

    def answer(prompt: str) -> int:
        *_, last = server.stream(servers.CHAT, body(prompt))
        return last["usage"]["completion_tokens"]

    def trial(prompt: str) -> float:
        # A new salt has the whole prompt read again.
        fresh = body(prompt) | {"max_tokens": _TOKENS_OF_A_TRIAL, "cache_salt": uuid.uuid4().hex}
        started = time.perf_counter()
        _role, first, *_ = (time.perf_counter() for _ in server.stream(servers.CHAT, fresh))
        return first - started

    with servers.started(command) as server:
        return _timings(workload, answer, trial)


def _in_a_process(options: Mapping[str, Any], workload: Workload) -> Timings:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_in_python, options, workload).result()


def _in_python(options: Mapping[str, Any], workload: Workload) -> Timings:
    engine = tts_jax.load(**options)
    engine.warm_up()

    def trial(prompt: str) -> float:
        short = GenerationOptions(**{**workload.settings, "max_tokens": _TOKENS_OF_A_TRIAL})
        submission = engine.scheduler.submit(engine.prepare([Record(prompt)], short), salt=uuid.uuid4().hex)
        (stats,) = (event.result.stats for event in engine.scheduler.follow(submission) if event.result)
        return stats.prefill_seconds + stats.decode_seconds / stats.rounds

    return _timings(workload, lambda prompt: engine.generate(prompt, **workload.settings).stats.tokens, trial)


if __name__ == "__main__":
    tables.run(measure)
