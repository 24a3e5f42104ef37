"""SmolLM3: a Llama with no RoPE in every few layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic

from tts_jax.errors import CheckpointError, validated
from tts_jax.models.config import Family


class _RopeLayers(pydantic.BaseModel):
    """In spite of its name, `no_rope_layers` is true for a layer that has RoPE."""

    num_hidden_layers: pydantic.PositiveInt
    no_rope_layers: tuple[bool, ...] | None = None
    no_rope_layer_interval: pydantic.PositiveInt = 4


class SmolLM3(Family):
    architecture = "SmolLM3"
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar = {**Family.fixed, "use_sliding_window": False}

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        own = validated(_RopeLayers, keys, CheckpointError)
        layers = range(own.num_hidden_layers)
        rotates = own.no_rope_layers or [(layer + 1) % own.no_rope_layer_interval > 0 for layer in layers]
        if len(rotates) < len(layers):
            raise CheckpointError(f"no_rope_layers has {len(rotates)} entries for {len(layers)} layers")
        return super().derive(keys) | {"layers_without_rope": [n for n in layers if not rotates[n]]}
