"""What large models need: sharding, experts, loading and quantisation."""

import collections
import math
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tts_jax import hardware
from tts_jax.api import Engine
from tts_jax.bench import shapes, stand_ins
from tts_jax.bench.timing import Rows, median_seconds
from tts_jax.checkpoints.checkpoint import Checkpoint
from tts_jax.drafters.base import Weights
from tts_jax.models import sharding
from tts_jax.models.block import Block
from tts_jax.models.experts import SparseMLP
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Tensors
from tts_jax.options import EngineOptions, GenerationOptions, MeshShape
from tts_jax.progress import silent
from tts_jax.runtime import meshes
from tts_jax.runtime.footprint import Budget
from tts_jax.runtime.pair import Pair
from tts_jax.sampling import Sampling
from tts_jax.text.prompts import Record

_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95).shortlisted()
_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


def sharded_step(config: dict[str, Any], shape: MeshShape, context: int) -> Rows:
    """Compiles a period of drafting, verifying and updating with DFlash, from abstract weights."""
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as drafter:
        for folder, contents in ((target, config), (drafter, shapes.dflash_for(config))):
            stand_ins.describe(Path(folder), contents)
        options = EngineOptions(model=target, drafter=drafter, adapt="on", drafts=1, draft_length=15)
        pair = Pair(options, {}, on_cpu=hardware.on_cpu(), fetches=False)
    assert pair.drafter is not None
    decoder, model, small = pair.decoder, pair.target.model, pair.drafter.model
    mesh = meshes.build(meshes.choose(model.config, jax.device_count(), shape), model.config)
    assert mesh is not None

    def placed(arrays: Any, config: Any) -> Any:
        return jax.tree.map(
            lambda x, place: x.update(sharding=place), arrays, sharding.shardings(mesh, arrays, config)
        )

    weights = Weights(*(placed(each.abstract_tensors(pair.dtype), each.config) for each in (model, small)))
    keys = jax.random.split(jax.random.key(0), 1)
    state = placed(
        jax.eval_shape(lambda w: decoder.empty(w, keys, _SAMPLING, context), weights), small.config
    )
    places = jax.tree.map(lambda x: x.sharding, state)
    step = jax.jit(
        lambda weights, state: decoder.step(weights, state)[0], donate_argnums=1, out_shardings=places
    )

    started = time.perf_counter()
    compiled = step.lower(weights, state).compile()
    yield {"figure": "seconds to lower and compile", "value": time.perf_counter() - started}
    memory: Any = compiled.memory_analysis()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    planned = Budget(pair, shape, memory=0).footprint(1, context).total
    sizes = {"arguments": used, "temporaries": memory.temp_size_in_bytes, "by plan": planned}
    yield from ({"figure": f"GiB per device, {name}", "value": size / 2**30} for name, size in sizes.items())
    for (kind, result), count in collections.Counter(_collectives(compiled.as_text() or "")).most_common():
        yield {"figure": f"{kind} of {result}", "value": count}
    exported = jax.export.export(step, platforms=["tpu", "cuda"])(weights, state)
    yield {"figure": "lowers for", "value": " and ".join(exported.platforms)}


def _collectives(program: str) -> Iterator[tuple[str, str]]:
    for results, kind in _COLLECTIVE.findall(program):
        yield kind, " ".join(sorted(set(re.findall(r"\w+\[[\d,]*\]", results))))


def expert_times(counts: Sequence[int], tokens: Sequence[int], repeats: int) -> Rows:
    """One layer of Qwen3-30B-A3B with so many experts. Its tokens are alike, so they choose the same 8."""
    for count in counts:
        model = LanguageModel.from_config(
            shapes.QWEN3_30B | {"num_experts": count, "num_hidden_layers": 1, "vocab_size": 8}
        )
        layer = model.bind(model.random_tensors(jax.random.key(0), jnp.bfloat16)).model.layers[0].mlp
        assert isinstance(layer, SparseMLP)
        row: dict[str, Any] = {"experts": count}
        for size in tokens:
            inputs = jax.random.normal(jax.random.key(1), (1, 1, model.config.hidden_size)).repeat(size, 1)
            row[f"ms for {size} tokens"] = 1e3 * median_seconds(_apply, layer, inputs, repeats=repeats)
        yield row


_apply = jax.jit(lambda module, inputs: module(inputs))


def loading(name: str) -> Rows:
    """Onto all devices, on Linux. A CPU's devices keep their share in the host's memory."""
    checkpoint = Checkpoint(name)
    config = checkpoint.model.config
    mesh = meshes.build(meshes.choose(config, jax.device_count()), config)
    jax.block_until_ready((checkpoint.files, jnp.zeros(1)))
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    tensors = jax.tree.leaves(checkpoint.tensors(jnp.bfloat16, silent, mesh))
    yield {
        "seconds": time.perf_counter() - started,
        "GiB held": sum(shard.data.nbytes for x in tensors for shard in x.addressable_shards) / 2**30,
        "GiB in the largest tensor": max(x.nbytes for x in tensors) / 2**30,
        "GiB of growth in peak memory": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20,
    }


def int8_error(engine: Engine, records: Sequence[Record], max_tokens: int) -> Rows:
    """The int8 target against the unquantised one, along the answers that the latter samples."""
    model, quantised = engine.decoder.target, engine.replace(quantize="int8")

    @jax.jit
    def log_probs(tensors: Tensors, tokens: jax.Array) -> jax.Array:
        module, cache = model.bind(tensors), model.empty_cache(tensors, 1, 1)
        return jax.nn.log_softmax(
            module.logits(module.read(Block.from_text(tokens[None], cache), cache).hidden)[0]
        )

    requests = engine.prepare(records, GenerationOptions(max_tokens=max_tokens, seed=0))
    results = engine.generate([record.prompt for record in records], max_tokens=max_tokens, seed=0)
    divergences, agreements = [], []
    for request, result in zip(requests, results, strict=True):
        text = np.array([*request.tokens, *result.token_ids], np.int32)
        padded = np.pad(text, (0, max(each.reach for each in requests) - len(text)))
        p, q = (
            np.asarray(log_probs(x.weights.target, padded))[len(request.tokens) - 1 : len(text) - 1]
            for x in (engine, quantised)
        )
        divergences += (np.exp(p) * (p - q)).sum(-1).tolist()
        agreements += (p.argmax(-1) == q.argmax(-1)).tolist()
    alone = (x.generate(records[0].prompt, max_tokens=32, ignore_eos=True) for x in (engine, quantised))
    speeds = [result.stats.tokens_per_second for result in alone]
    yield {
        **dict(zip(("plain tokens/s", "in int8"), speeds, strict=True)),
        "tokens": len(agreements),
        "mean KL": f"{math.fsum(divergences) / len(divergences):.4f}",
        "top-1 agreement": f"{statistics.fmean(agreements):.1%}",
    }
