"""Decoding speed on real weights, beside plain decoding, transformers and llama.cpp."""

import collections
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import tts_jax
from benchmarks import peer, tables
from benchmarks.bandwidth import Bandwidth
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.tables import Positive, Rows
from tts_jax import Engine
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.jobs.prompts import Record, read_prompts
from tts_jax.options import DEFAULT_MODEL, GenerationOptions

_PEER_SETTINGS = ["plain", "assisted", "assisted, 5 drafts"]
_WARM_UP_TOKENS = 24


class Arm(NamedTuple):
    """One way to decode.

    Attributes:
        decode: Takes a prompt's place, a temperature and a cap. Gives tokens and seconds.
        bytes_per_token: What a plain step reads, for the arms that are compared with the bandwidth.
    """

    decode: Callable[[int, float, int], tuple[int, float]]
    max_tokens: int
    bytes_per_token: int = 0


def measure(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    int8: Annotated[bool, typer.Option(help="Also time --quantize int8.")] = False,
    prompts: Path = OWN_PROMPTS,
    count: Annotated[int, typer.Option(min=1, help="How many of the prompts to use.")] = 6,
    temperature: Annotated[list[float], typer.Option(min=0, help="Repeats.")] = [0, 0.7],
    max_tokens: Positive = 128,
    plain_tokens: Annotated[int, typer.Option(min=2, help="Plain decoding has one speed on any text.")] = 16,
    transformers: Annotated[bool, typer.Option(help="Time it.")] = True,
    peer_setting: Annotated[list[str], typer.Option(help="Of transformers. Repeats.")] = _PEER_SETTINGS,
    peer_dtype: Annotated[list[str], typer.Option(help="Repeats.")] = ["bfloat16", "float32"],
    llama_cpp: Annotated[Path, typer.Option(help="The folder of its programs.")] = Path(),
    llama_arm: Annotated[
        list[str], typer.Option(help="Its arguments for one arm; plain without --spec-type. Repeats.")
    ] = [],
) -> Rows:
    """Tokens per second with default settings, beside transformers, llama.cpp and the memory's bandwidth."""
    tables.require_known("setting", peer_setting, peer.SETTINGS)
    records = read_prompts(prompts)[:count]
    engine = tts_jax.load(model, drafter=drafter)
    engines = {"tts-jax": engine} | ({"tts-jax int8": engine.replace(quantize="int8")} if int8 else {})
    tokens = [request.tokens.tolist() for request in engine.prepare(records, GenerationOptions())]
    texts = engine.tokenizer.backend.decode_batch(tokens, skip_special_tokens=False)

    arms = {}
    for name, each in engines.items():
        plain = each.replace(drafter="none")
        read = plain.budget.bytes_per_token(round(statistics.fmean(map(len, tokens))))
        arms[name] = Arm(functools.partial(_ours, each, records), max_tokens)
        arms[f"{name}, plain"] = Arm(functools.partial(_ours, plain, records), plain_tokens, read)
    for arm in arms.values():
        arm.decode(0, 0, min(arm.max_tokens, _WARM_UP_TOKENS))

    for program in (LlamaCpp(llama_cpp, settings) for settings in llama_arm):
        cap = plain_tokens if program.is_plain else max_tokens
        arms[program.name] = Arm(functools.partial(_llama_cpp, program, texts), cap)
    if transformers:
        peers = {dtype: peer.Peer.load(model, engine.drafter_name, dtype) for dtype in peer_dtype}
        for setting in peer_setting:
            dtype = _faster_dtype(peers, setting, tokens[0])
            decode = functools.partial(_transformers, peers[dtype], setting, tokens)
            cap = max_tokens if setting in peer.SPECULATIVE else plain_tokens
            arms[f"transformers, {setting} ({dtype})"] = Arm(decode, cap)

    bandwidth = Bandwidth()
    for value in temperature:
        yield from _compare(arms, list(engines), len(records), value, bandwidth)


def _compare(
    arms: Mapping[str, Arm], ours: Sequence[str], prompts: int, temperature: float, bandwidth: Bandwidth
) -> Rows:
    """Runs every arm on one prompt before the next, so that a drifting machine favours none."""
    tokens: collections.Counter[str] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    readable: dict[str, float] = collections.defaultdict(float)
    for place in range(prompts):
        for name, arm in arms.items():
            count, elapsed = arm.decode(place, temperature, arm.max_tokens)
            tokens[name] += count
            seconds[name] += elapsed
            if arm.bytes_per_token:
                # Other machines may share the memory, so its speed is taken beside each answer.
                readable[name] += elapsed * bandwidth.measure()

    speeds = {name: tokens[name] / seconds[name] for name in arms}
    for name, arm in arms.items():
        share = ""
        if arm.bytes_per_token:
            read = tokens[name] * arm.bytes_per_token
            share = f"{read / readable[name]:.0%} of {readable[name] / seconds[name] / 1e9:.1f} GB/s"
        yield {
            "temperature": temperature,
            "arm": name,
            "tokens": tokens[name],
            "tokens/s": speeds[name],
            **{f"{each} over it": speeds[each] / speeds[name] for each in ours},
            "share of bandwidth": share,
        }


def _ours(
    engine: Engine, records: Sequence[Record], place: int, temperature: float, cap: int
) -> tuple[int, float]:
    prompt = records[place].prompt
    stats = engine.generate(
        prompt, temperature=temperature, top_k=0, top_p=1, max_tokens=cap, seed=place
    ).stats
    return stats.tokens, stats.decode_seconds


def _llama_cpp(
    program: LlamaCpp, texts: Sequence[str], place: int, temperature: float, cap: int
) -> tuple[int, float]:
    return program.decode(texts[place], temperature, cap, seed=place)


def _transformers(
    other: peer.Peer, setting: str, prompts: Sequence[list[int]], place: int, temperature: float, cap: int
) -> tuple[int, float]:
    return other.decode(setting, prompts[place], temperature, cap, seed=place)


def _faster_dtype(peers: Mapping[str, peer.Peer], setting: str, prompt: list[int]) -> str:
    """By a short trial, which also warms each up."""
    for each in peers.values():
        each.decode(setting, prompt, 0, 2, seed=0)
    if len(peers) == 1:
        return next(iter(peers))

    def speed(dtype: str) -> float:
        count, seconds = peers[dtype].decode(setting, prompt, 0, _WARM_UP_TOKENS, seed=0)
        return count / max(seconds, 1e-9)

    return max(peers, key=speed)


if __name__ == "__main__":
    tables.run(measure)
