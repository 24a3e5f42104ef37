"""Decoding speed on real weights, beside plain decoding and transformers."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tts_jax.api import Engine
from tts_jax.bench import peer
from tts_jax.options import GenerationOptions
from tts_jax.text.prompts import Record

Arm = Callable[[int, float, int], tuple[int, float]]
"""Takes a prompt's place, a temperature and a cap. Gives tokens and seconds."""

# Plain decoding is slow, and its speed does not depend on the text.
_PLAIN_TOKENS = 12
_WARM_UP_TOKENS = 24


def compare(
    engine: Engine, records: Sequence[Record], temperatures: Sequence[float], max_tokens: int, lookups: bool
) -> Iterator[dict[str, Any]]:
    """Runs every arm on one prompt before the next, so that a drifting machine favours none.

    `lookups` adds each engine's drafter that copies from the text.
    """
    arms = {
        "tts-jax": _our_arm(engine, records),
        **({"tts-jax, ngram": _our_arm(engine.replace(drafter="ngram"), records)} if lookups else {}),
        "tts-jax, plain": _our_arm(engine.replace(drafter="none"), records),
        **_peer_arms(engine, records, [name for name in peer.SETTINGS if lookups or "lookup" not in name]),
    }
    for temperature in temperatures:
        tokens: collections.Counter[str] = collections.Counter()
        seconds: dict[str, float] = collections.defaultdict(float)
        for place in range(len(records)):
            for name, arm in arms.items():
                count, elapsed = arm(place, temperature, _PLAIN_TOKENS if "plain" in name else max_tokens)
                tokens[name] += count
                seconds[name] += elapsed
        speeds = {name: tokens[name] / seconds[name] for name in arms}
        best_peer = max(speed for name, speed in speeds.items() if name.startswith("transformers"))
        for name, speed in speeds.items():
            yield {
                "temperature": temperature,
                "arm": name,
                "tokens": tokens[name],
                "tokens/s": speed,
                "over best transformers": speed / best_peer,
            }


def _our_arm(engine: Engine, records: Sequence[Record]) -> Arm:
    def decode(place: int, temperature: float, cap: int) -> tuple[int, float]:
        prompt = records[place].prompt
        stats = engine.generate(
            prompt, temperature=temperature, top_k=0, top_p=1, max_tokens=cap, seed=place
        ).stats
        return stats.tokens, stats.decode_seconds

    decode(0, 0, _WARM_UP_TOKENS)
    return decode


def _peer_arms(engine: Engine, records: Sequence[Record], settings: Sequence[str]) -> dict[str, Arm]:
    """Each setting of transformers, in whichever dtype a short trial shows to be faster for it."""
    prompts = [request.tokens.tolist() for request in engine.prepare(records, GenerationOptions())]
    peers = [peer.Peer(engine.options.model, engine.drafter_name, dtype) for dtype in peer.DTYPES]

    def decode(each: peer.Peer, setting: str, place: int, temperature: float, cap: int) -> tuple[int, float]:
        return each.decode(setting, prompts[place], temperature, cap, seed=place)

    def trial_speed(setting: str, each: peer.Peer) -> float:
        decode(each, setting, 0, 0, 2)
        count, seconds = decode(each, setting, 0, 0, _WARM_UP_TOKENS)
        return count / max(seconds, 1e-9)

    faster = {setting: max(peers, key=functools.partial(trial_speed, setting)) for setting in settings}
    return {
        f"transformers, {setting} ({each.dtype})": functools.partial(decode, each, setting)
        for setting, each in faster.items()
    }
