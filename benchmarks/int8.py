"""How far `--quantize int8` moves the target's distribution."""

import functools
import statistics
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import tts_jax
from benchmarks import tables
from benchmarks.tables import Positive, Rows
from tts_jax.bench.grid import OWN_PROMPTS
from tts_jax.jobs.prompts import read_prompts
from tts_jax.models.block import Block
from tts_jax.models.network import Tensors
from tts_jax.options import DEFAULT_MODEL, GenerationOptions


def measure(
    model: str = DEFAULT_MODEL, prompts: Path = OWN_PROMPTS, count: Positive = 8, max_tokens: Positive = 64
) -> Rows:
    """The int8 target against the unquantised one, along the answers that the latter samples."""
    records = read_prompts(prompts)[:count]
    engine = tts_jax.load(model, drafter="none")
    quantised = engine.replace(quantize="int8")
    starts = [request.tokens for request in engine.prepare(records, GenerationOptions())]
    results = engine.generate([record.prompt for record in records], max_tokens=max_tokens, seed=0)

    divergences, agreements = [], []
    for start, result in zip(starts, results, strict=True):
        text = np.array([*start, *result.token_ids], np.int32)
        padded = np.pad(text, (0, max(map(len, starts)) + max_tokens - len(text)))
        answer = slice(len(start) - 1, len(text) - 1)
        p, q = (
            np.asarray(_log_probs(each.decoder.target, each.weights.target, padded))[answer]
            for each in (engine, quantised)
        )
        divergences += (np.exp(p) * (p - q)).sum(-1).tolist()
        agreements += (p.argmax(-1) == q.argmax(-1)).tolist()
    yield {
        "tokens": len(agreements),
        "mean KL": f"{statistics.fmean(divergences):.4f}",
        "top-1 agreement": f"{statistics.fmean(agreements):.1%}",
    }


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(
    model: tts_jax.LanguageModel, tensors: Tensors, tokens: Int[Array, " T"]
) -> Float[Array, "T V"]:
    module, cache = model.bind(tensors), model.empty_cache(tensors, 1, 1)
    return jax.nn.log_softmax(
        module.logits(module.read(Block.from_text(tokens[None], cache), cache).hidden)[0]
    )


if __name__ == "__main__":
    tables.run(measure)
