"""What decoding costs at the shapes of real models. Random weights say nothing about acceptance."""

import functools
import gc
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from benchmarks import rounds, shapes, tables
from benchmarks.bandwidth import Bandwidth
from benchmarks.tables import Rows
from tts_jax import DeviceMemoryError, Engine, Sampling, State
from tts_jax.bench import phases, stand_ins
from tts_jax.bench.timing import timed
from tts_jax.cli import allocator
from tts_jax.loading import hardware
from tts_jax.options import GenerationOptions

_TOKENS, _PROFILED_TOKENS = 160, 20
_FILTERS: dict[str, Any] = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_OPTIONS: dict[str, Any] = _FILTERS | {"max_tokens": _TOKENS, "seed": 0, "raw": True, "ignore_eos": True}

# In the paper, S = 5 multiplies the acceptance length of frozen DFlash by this.
_PUBLISHED_GAIN = 1.30


def measure(
    model: Annotated[list[str], typer.Option(help="Whose shapes. Repeats.")] = [*shapes.FOR_COSTS],
    context: Annotated[list[int], typer.Option(min=256, help="Repeats.")] = [1024, 8192, 32_768],
    batch_size: Annotated[list[int], typer.Option(min=2, help="Repeats.")] = [8, 32],
    peer: Annotated[bool, typer.Option(help="Also time transformers.")] = False,
) -> Rows:
    """What a round costs on an accelerator, at the shapes of real models. Needs no weights."""
    tables.require_known("model", model, shapes.FOR_COSTS)
    leave_room()
    return table({name: shapes.FOR_COSTS[name] for name in model}, context, batch_size, peer)


def leave_room() -> None:
    """JAX's defaults would leave none for PyTorch, or for the largest of these models."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    allocator.use_the_whole_gpu()


def table(
    configs: Mapping[str, dict[str, Any]],
    contexts: Sequence[int],
    batches: Sequence[int],
    beside_peer: bool,
    profiles: Path | None = None,
) -> Rows:
    """Through `generate`, on one device, in bfloat16, with a DFlash drafter of block 16.

    `profiles` is a folder for a trace of each model's rounds.
    """
    bandwidth = Bandwidth().measure()
    yield _row("", "measured bandwidth, GB/s", bandwidth / 1e9)

    def figures(name: str, engine: Engine) -> Rows:
        if engine.decoder.target.config.experts:
            yield _with_experts(f"{name}, {contexts[0]}", engine, contexts[0], bandwidth)
            yield from _profile(f"{name}, {contexts[0]}", engine, contexts[0], profiles)
            return
        for context in contexts:
            yield from _dense(f"{name}, {context}", engine, context, bandwidth, profiles)
        yield from _batches(name, engine, contexts[0], batches)
        if beside_peer:
            yield from _beside_peer(name, engine, configs[name], contexts[0])

    for name, config in configs.items():
        yield from _on_random_weights(name, config, figures)
        gc.collect()


def peer_table(name: str, config: dict[str, Any], context: int) -> Rows:
    """Only the figures that need transformers."""
    return _on_random_weights(name, config, functools.partial(_beside_peer, config=config, context=context))


def _on_random_weights(name: str, config: dict[str, Any], figures: Callable[[str, Engine], Rows]) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        pair = {"model": config, "drafter": shapes.dflash_for(config)}
        try:
            engine = stand_ins.random_engine(Path(folder), pair, drafts=1, draft_length=15, adapt="off")
            yield from figures(name, engine)
        except DeviceMemoryError as error:
            yield _row(name, "does not fit", str(error))


def _dense(subject: str, engine: Engine, context: int, bandwidth: float, profiles: Path | None) -> Rows:
    """The figures that matter most come first, in case time runs out."""
    plain = _seconds_per_round(engine.replace(drafter="none"), [context])
    yield _row(subject, "plain step, ms", 1e3 * plain)
    share = engine.budget.bytes_per_token(context) / plain / bandwidth
    yield _row(subject, "plain step, share of bandwidth", share, "at least 0.80")

    chain = _seconds_per_round(engine, [context])
    yield _row(subject, "round of 16, in plain steps", chain / plain, "at most 1.35")
    yield from _profile(subject, engine, context, profiles)
    yield from _adaptation(subject, engine, context, chain, "immediate")

    tree = _seconds_per_round(engine.replace(drafts=9, draft_length=7), [context])
    yield _row(subject, "round of 64, in plain steps", tree / plain, "at most 1.6")

    requests = engine.prepare(stand_ins.prompts([context - _TOKENS]), GenerationOptions(**_OPTIONS))
    rule = phases.measure(engine, requests, adapted=False).rule
    yield _row(subject, "rule and sampling, share of a round", rule / chain, "at most 0.03")

    busy = _device_seconds_per_round(engine, context)
    yield _row(subject, "device idle, share of the time", 1 - busy / chain, "at most 0.03")
    yield from _adaptation(subject, engine, context, chain, "pipelined")


def _adaptation(subject: str, engine: Engine, context: int, frozen: float, timing: str) -> Rows:
    adapting = _seconds_per_round(engine.replace(adapt="on", stride=5, adapt_timing=timing), [context])
    yield _row(subject, f"{timing} adaptation, share of the time", 1 - frozen / adapting, "at most 0.08")
    projected = _PUBLISHED_GAIN * frozen / adapting
    yield _row(subject, f"{timing} adaptation, projected speed over frozen", projected, "paper: 1.54")


def _profile(subject: str, engine: Engine, context: int, profiles: Path | None) -> Rows:
    """Of a prompt and a short answer, from an engine that has compiled its programs."""
    if profiles:
        (record,), folder = stand_ins.prompts([context - _TOKENS]), profiles / subject.replace(", ", "-")
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            engine.generate(record.prompt, **_OPTIONS | {"max_tokens": _PROFILED_TOKENS})
        yield _row(subject, "profile", str(folder))


def _device_seconds_per_round(engine: Engine, context: int) -> float:
    """The same rounds back to back, with nothing read by the host."""
    decoder, weights, length = engine.decoder, engine.weights, context - _TOKENS
    prompt = np.random.default_rng(0).integers(256, size=(1, length), dtype=np.int32)
    sampling = Sampling(**_FILTERS).shortlisted()
    state = decoder.init(weights, jax.random.key(0), prompt, np.array([length]), sampling, capacity=context)
    step = jax.jit(lambda weights, state: decoder.step(weights, state)[0], donate_argnums=1)
    # Few enough that the row is still running at the end.
    steps = max(_TOKENS // 4 // decoder.stride, 1)

    def run(state: State) -> State:
        for _ in range(steps):
            state = step(weights, state)
        return state

    return timed(run, jax.block_until_ready(step(weights, state)))[1] / (steps * decoder.stride)


def _batches(name: str, engine: Engine, context: int, batches: Sequence[int]) -> Rows:
    for size in batches:
        mixed = np.linspace(_TOKENS + 1, context, size, dtype=int).tolist()
        adapting = {f"scope {scope}": {"adapt": "on", "adapt_scope": scope} for scope in ("run", "request")}
        for arm, options in {"plain": {"drafter": "none"}, "frozen": {}, **adapting}.items():
            seconds = _seconds_per_round(engine.replace(batch_size=size, **options), mixed)
            yield _row(f"{name}, {size} rows of up to {context}", f"{arm}, ms per round", 1e3 * seconds)


def _with_experts(subject: str, engine: Engine, context: int, bandwidth: float) -> dict[str, Any]:
    """It takes the 16 tokens of a round to choose their experts independently."""
    read = engine.budget.bytes_per_token(context, nodes=16) + engine.budget.footprint(1, context).drafter
    share = read / _seconds_per_round(engine, [context]) / bandwidth
    return _row(subject, "round of 16, share of bandwidth", share, "at least 0.60")


def _beside_peer(name: str, engine: Engine, config: dict[str, Any], context: int) -> Rows:
    from benchmarks import peer  # Only this part needs PyTorch.

    subject = f"{name}, {context}"
    if peer.DEVICE.type == "cpu" and not hardware.on_cpu():
        yield _row(subject, "plain speed over transformers", "this PyTorch cannot use the device")
        return
    ours, other = _seconds_per_round(engine.replace(drafter="none"), [context]), peer.Peer.random(config)
    prompt = [1] * (context - _TOKENS)
    for setting, target in (("plain", "at least 2"), ("static cache", "at least 1")):
        _, (tokens, seconds) = (other.decode(setting, prompt, 0.6, _TOKENS, seed=0) for _ in range(2))
        yield _row(subject, f"plain speed over transformers, {setting}", seconds / tokens / ours, target)


def _seconds_per_round(engine: Engine, contexts: Sequence[int]) -> float:
    """Each row ends at its context."""
    return rounds.seconds_each(engine, [context - _TOKENS for context in contexts], **_OPTIONS)


def _row(subject: str, figure: str, value: float | str, target: str = "") -> dict[str, Any]:
    return {"model and context": subject, "figure": figure, "value": value, "target": target}


if __name__ == "__main__":
    tables.run(measure)
