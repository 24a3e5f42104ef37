"""What Test-Time Speculation does to acceptance length."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from tts_jax.api import Engine
from tts_jax.checkpoints.checkpoint import Checkpoint
from tts_jax.checkpoints.export import write_checkpoint
from tts_jax.text.prompts import Record


def compare(
    engine: Engine, records: Sequence[Record], temperature: float, max_tokens: int
) -> Iterator[dict[str, Any]]:
    """Frozen against adapting, for the engine's drafter and for a copy less a third of its layers."""
    with tempfile.TemporaryDirectory() as folder:
        write_pruned(Checkpoint(engine.drafter_name), pruned := Path(folder, "pruned"))
        for name, drafter in {"pruned": pruned, "as published": engine.drafter_name}.items():
            frozen = None
            for adapt in ("off", "on"):
                # A frozen drafter accepts the same in a batch, which is quicker.
                batch_size = len(records) if adapt == "off" else 1
                results = engine.replace(drafter=drafter, adapt=adapt, batch_size=batch_size).generate(
                    [record.prompt for record in records],
                    temperature=temperature,
                    max_tokens=max_tokens,
                    seed=0,
                )
                tokens = sum(result.stats.tokens for result in results)
                length = tokens / sum(result.stats.rounds for result in results)
                frozen = frozen or length
                yield {
                    "drafter": name,
                    "adapt": adapt,
                    "tokens": tokens,
                    "acceptance length": length,
                    "over frozen": length / frozen,
                }


def write_pruned(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes a mismatched drafter: the checkpoint without the middle third of its layers."""
    layers = checkpoint.model.config.num_hidden_layers
    kept = [layer for layer in range(layers) if 3 * layer // layers != 1]
    tensors = jax.device_get(checkpoint.tensors(jnp.bfloat16))
    pruned = {name: tensor for name, tensor in tensors.items() if not name.startswith("model.layers.")}
    for place, layer in enumerate(kept):
        prefix = f"model.layers.{layer}."
        for name in filter(lambda name: name.startswith(prefix), tensors):
            pruned[f"model.layers.{place}.{name.removeprefix(prefix)}"] = tensors[name]
    config = {
        **checkpoint.source.read_json("config.json"),
        "num_hidden_layers": len(kept),
        "layer_types": None,
    }
    write_checkpoint(folder, config, pruned, [checkpoint.tokenizer_file()])
