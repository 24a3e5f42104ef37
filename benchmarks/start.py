"""How long a user waits, and how much memory an answer takes, beside transformers."""

import functools
import itertools
import random
import statistics
from collections.abc import Generator
from typing import Annotated, Any

import jax
import transformers
import typer

import tts_jax
from benchmarks import peer, processes, tables
from benchmarks.tables import PeerDtype, Positive, Rows
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.bench.timing import timed
from tts_jax.jobs.prompts import read_prompts
from tts_jax.options import DEFAULT_MODEL

_PARTS = ["first-token", "pause", "prefill"]
_QUESTION = "Why is the sky blue?"
_STORY = "Write a long story, in ten chapters, about a lighthouse keeper."


def measure(
    model: str = DEFAULT_MODEL,
    part: Annotated[list[str], typer.Option(help="Repeats.")] = _PARTS,
    repeats: Annotated[int, typer.Option(min=1, help="Of later starts and of prefill.")] = 3,
    answer_tokens: Positive = 2000,
    prompt_tokens: Positive = 1000,
    peer_dtype: PeerDtype = "bfloat16",
) -> Rows:
    """The first token and the peak memory of a command, the pauses in a long answer, and prefill."""
    tables.require_known("part", part, _PARTS)
    # The commands go first, because a child's peak memory starts from that of its parent.
    peaks = {}
    if "first-token" in part:
        peaks = yield from _first_tokens(model, repeats, peer_dtype)
    if "pause" in part:
        yield _pauses(model, answer_tokens)
    if peaks or "prefill" in part:
        engine = tts_jax.load(model)
        weights = sum(each.nbytes for each in jax.tree.leaves(engine.weights)) / 2**30
        for name, peak in peaks.items():
            yield {"short answer": name, "peak GiB": peak, "weights": weights, "beyond them": peak - weights}
        if "prefill" in part:
            yield _prefill(engine, prompt_tokens, repeats, peer_dtype)


def _first_tokens(
    model: str, repeats: int, peer_dtype: str
) -> Generator[dict[str, Any], None, dict[str, float]]:
    """Returns the peak GiB of a whole answer, on a first and on a later start."""
    with processes.prompt_file([_QUESTION]) as file, processes.empty_cache() as environment:
        ours = processes.generate(_QUESTION, "--model", model, "--seed", 0)
        theirs = processes.transformers(model, file, max_tokens=1, batch_size=1, dtype=peer_dtype)

        def wait(command: list[str]) -> float:
            return processes.run(command, environment, until_output=True).arrivals[0]

        # This brings the weights into the page cache for both.
        wait(theirs)
        first, second = (processes.run(ours, environment) for _ in range(2))
        pairs = [(wait(ours), wait(theirs)) for _ in range(repeats)]
    later, other = map(statistics.median, zip(*pairs, strict=True))
    yield _wait("the first token, nothing compiled yet", first.arrivals[0], other)
    yield _wait("the first token, later starts", later, other)
    return {"nothing compiled yet": first.peak_bytes / 2**30, "a later start": second.peak_bytes / 2**30}


def _pauses(model: str, tokens: int) -> dict[str, Any]:
    command = processes.generate(
        _STORY, "--model", model, "--seed", 0, "--ignore-eos", "--max-tokens", tokens
    )
    with processes.empty_cache() as environment:
        arrivals = processes.run(command, environment).arrivals
    pauses = [later - earlier for earlier, later in itertools.pairwise(arrivals)] or [0.0]
    return {
        "tokens in a first-ever answer": tokens,
        "pieces": len(arrivals),
        "seconds from first to last": arrivals[-1] - arrivals[0],
        "median pause": statistics.median(pauses),
        "longest pause": max(pauses),
    }


def _prefill(engine: tts_jax.Engine, length: int, repeats: int, peer_dtype: str) -> dict[str, Any]:
    """From a prompt to one more token. Every prompt is new, so that nothing of it can be cached."""
    name = engine.options.model
    other, tokenizer = (
        peer.Peer.load(name, None, peer_dtype),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    words = [word for record in read_prompts(OWN_PROMPTS) for word in str(record.prompt).split()]
    words = [word for word in words if word.isascii()]

    def both(seed: int) -> tuple[float, float]:
        text = " ".join(random.Random(seed).choices(words, k=length))
        tokens = tokenizer.encode(text, add_special_tokens=False)[:length]
        ours = functools.partial(engine.generate, tokenizer.decode(tokens), raw=True, max_tokens=1)
        return timed(ours)[1], timed(other.decode, "plain", tokens, 0, 1, seed)[1]

    _, *pairs = map(both, range(1 + repeats))
    return _wait(f"prefill of {length} tokens", *map(statistics.median, zip(*pairs, strict=True)))


def _wait(name: str, ours: float, theirs: float) -> dict[str, Any]:
    return {"seconds to": name, "tts-jax": ours, "transformers": theirs, "ratio": ours / theirs}


if __name__ == "__main__":
    tables.run(measure)
