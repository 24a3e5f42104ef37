"""The memory and the collectives of a large model's step, compiled over a mesh."""

import collections
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import shapes, tables
from benchmarks.tables import Positive, Rows
from tts_jax import Sampling, Weights, shardings
from tts_jax.bench import stand_ins
from tts_jax.errors import validated
from tts_jax.loading import hardware, meshes
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.options import EngineOptions, MeshShape

_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95).shortlisted()
_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


def measure(mesh: str = "tensor=8", context: Positive = 32_768) -> Rows:
    """Compiles the whole step of Qwen3.5-122B-A10B, on virtual devices where there are no others."""
    shape = validated(MeshShape, mesh)
    jax.config.update("jax_num_cpu_devices", shape.size)
    return sharded_step(shapes.QWEN35_122B, shape, context)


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
            lambda x, place: x.update(sharding=place), arrays, shardings(mesh, arrays, config)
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


if __name__ == "__main__":
    tables.run(measure)
