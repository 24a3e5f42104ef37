"""Decoding speed on real weights, beside plain decoding, transformers and llama.cpp."""

import collections
import functools
from collections.abc import Callable, Sequence

from tts_jax.api import Engine
from tts_jax.bench import peer
from tts_jax.bench.llama_cpp import LlamaCpp
from tts_jax.bench.timing import Rows
from tts_jax.options import GenerationOptions
from tts_jax.text.prompts import Record

Arm = Callable[[int, float, int], tuple[int, float]]
"""Takes a prompt's place, a temperature and a cap. Gives tokens and seconds."""

# Plain decoding is slow, and its speed does not depend on the text.
_PLAIN_TOKENS = 12
_WARM_UP_TOKENS = 24


def compare(
    engine: Engine,
    records: Sequence[Record],
    temperatures: Sequence[float],
    max_tokens: int,
    peer_dtypes: Sequence[str],
    lookups: bool,
    programs: Sequence[LlamaCpp] = (),
) -> Rows:
    """Runs every arm on one prompt before the next, so that a drifting machine favours none.

    `lookups` adds each engine's drafter that copies from the text.
    """
    prompts = [request.tokens.tolist() for request in engine.prepare(records, GenerationOptions())]
    texts = engine.tokenizer.backend.decode_batch(prompts, skip_special_tokens=False)
    settings = ["plain", *["prompt lookup"] * lookups, "assisted", "assisted, 5 drafts"]
    arms = {
        "tts-jax": _our_arm(engine, records),
        **({"tts-jax, ngram": _our_arm(engine.replace(drafter="ngram"), records)} if lookups else {}),
        "tts-jax, plain": _our_arm(engine.replace(drafter="none"), records),
        **(_peer_arms(engine, prompts, settings, peer_dtypes) if peer_dtypes else {}),
        **{f"llama.cpp {each.settings}": _program_arm(each, texts) for each in programs},
    }
    for temperature in temperatures:
        tokens: collections.Counter[str] = collections.Counter()
        seconds: dict[str, float] = collections.defaultdict(float)
        for place in range(len(records)):
            for name, arm in arms.items():
                count, elapsed = arm(place, temperature, _PLAIN_TOKENS if ", plain" in name else max_tokens)
                tokens[name] += count
                seconds[name] += elapsed
        speeds = {name: tokens[name] / seconds[name] for name in arms}
        for name, speed in speeds.items():
            yield {
                "temperature": temperature,
                "arm": name,
                "tokens": tokens[name],
                "tokens/s": speed,
                "tts-jax over it": speeds["tts-jax"] / speed,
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


def _program_arm(program: LlamaCpp, texts: Sequence[str]) -> Arm:
    return lambda place, temperature, cap: program.decode(texts[place], temperature, cap, seed=place)


def _peer_arms(
    engine: Engine, prompts: Sequence[list[int]], settings: Sequence[str], dtypes: Sequence[str]
) -> dict[str, Arm]:
    """Each setting of transformers, in whichever dtype a short trial shows to be faster for it."""
    peers = {dtype: peer.Peer.load(engine.options.model, engine.drafter_name, dtype) for dtype in dtypes}

    def decode(dtype: str, setting: str, place: int, temperature: float, cap: int) -> tuple[int, float]:
        return peers[dtype].decode(setting, prompts[place], temperature, cap, seed=place)

    def trial_speed(setting: str, dtype: str) -> float:
        decode(dtype, setting, 0, 0, 2)
        count, seconds = decode(dtype, setting, 0, 0, _WARM_UP_TOKENS)
        return count / max(seconds, 1e-9)

    faster = {setting: max(peers, key=functools.partial(trial_speed, setting)) for setting in settings}
    return {
        f"transformers, {setting} ({dtype})": functools.partial(decode, dtype, setting)
        for setting, dtype in faster.items()
    }
