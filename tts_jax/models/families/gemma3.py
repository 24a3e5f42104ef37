"""Gemma 3's text model: windows in most layers, a norm after each sublayer, and GELU."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tts_jax.errors import CheckpointError
from tts_jax.models.config import Family, ModelConfig
from tts_jax.models.rope import rope_keys
from tts_jax.models.spec import LayerSpec
from tts_jax.models.windows import FULL, SLIDING, WindowKeys


class Gemma3(Family):
    architecture = "Gemma3"
    # Its published configs leave out whatever has these values.
    defaults: ClassVar = {
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        **{"sliding_window": 4096, "sliding_window_pattern": 6, "tie_word_embeddings": True},
    }
    fixed: ClassVar = {
        **Family.fixed,
        **dict.fromkeys(("hidden_act", "hidden_activation"), "gelu_pytorch_tanh"),
        **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
        "use_bidirectional_attention": False,
        "use_sliding_window": True,
    }
    layer_types = (FULL, SLIDING)
    activation = "gelu"
    normalises_heads = zero_centred_norms = norms_after_sublayers = scales_embedding = True
    text_prefix = "language_model."
    other_networks = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_")

    def respell(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """It has a RoPE for each type of layer, and `rope_scaling` changes only that of full attention."""
        ropes = keys.get("rope_parameters") or {}
        if not all(kind in self.layer_types and isinstance(x or {}, Mapping) for kind, x in ropes.items()):
            raise CheckpointError(f"rope_parameters may hold only a JSON object for {FULL} and for {SLIDING}")
        full = {"rope_type": "default", **(ropes.get(FULL) or {}), **(keys.get("rope_scaling") or {})}
        return {**keys, "rope_scaling": None, "rope_parameters": full, "local_rope": ropes.get(SLIDING)}

    def derive(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        local = {**keys, "rope_theta": keys["rope_local_base_freq"], "rope_parameters": keys["local_rope"]}
        own = {"local_rope": rope_keys(local), "query_pre_attn_scalar": keys["query_pre_attn_scalar"]}
        return super().derive(keys) | own

    def window(self, keys: WindowKeys, layer: int) -> int | None:
        return keys.window(layer, by_default=(layer + 1) % keys.sliding_window_pattern > 0)

    def layer_spec(self, config: ModelConfig, layer: int) -> LayerSpec:
        spec = super().layer_spec(config, layer)
        return spec._replace(rope="local") if spec.window else spec
