"""The config and the starting weights of each kind of new drafter."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tts_jax.drafters import dflash, eagle3
from tts_jax.errors import InputError
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.models.config import ModelConfig
from tts_jax.models.config_file import text_part
from tts_jax.models.network import HEAD, TABLE, Network, Tensors
from tts_jax.options import DistillOptions

_DFLASH_TAPS = 5
_ATTENTION = "midlayer.self_attn.qkv_proj.weight"


def student_config(
    options: DistillOptions, target: Checkpoint, base: Checkpoint, mask: int
) -> dict[str, Any]:
    """A `config.json` in the kind's published layout: z-lab's for DFlash, and SpecForge's for EAGLE-3."""
    if options.kind in ("model", "pard"):
        depth = len(_attention_layers(base.model.config))
        layers = options.layers or (depth if options.base else max(depth // 4, 1))
        if layers > depth:
            raise InputError(f"{base.name} has {depth} layers of attention, so {layers} cannot be kept")
        if base.model.config.weight_block_size:
            raise InputError(f"{base.name} is quantised, so it cannot be trained; give an unquantised --base")
        config = text_part(base.config) | {
            "architectures": [f"{base.model.config.family.architecture}ForCausalLM"],
            "num_hidden_layers": layers,
            "layer_types": ["full_attention"] * layers,
        }
        return config | ({"pard_token": mask, "spd_type": "pard"} if options.kind == "pard" else {})

    shape = target.model.config
    depth = shape.num_hidden_layers
    if depth < 4:
        raise InputError(f"{options.kind} reads features from a target of at least 4 layers, not {depth}")
    if options.kind == "dflash":
        layers = options.layers or min(max(depth // 7, 1), 5)
        taps = sorted(set(dflash.default_layer_ids(depth, _DFLASH_TAPS)))
        return _layers_like(shape, "qwen3", "DFlashDraftModel", layers) | {
            "num_target_layers": depth,
            "block_size": options.draft_length + 1,
            "layer_types": ["full_attention"] * layers,
            "dflash_config": {"mask_token_id": mask, "target_layer_ids": taps},
        }
    if options.layers not in (None, 1):
        raise InputError("an EAGLE-3 drafter has one layer")
    return _layers_like(shape, "llama", "LlamaForCausalLMEagle3", 1) | {
        "draft_vocab_size": min(options.draft_vocabulary, shape.vocab_size),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in eagle3.default_taps(depth)]},
    }


def fitted(config: dict[str, Any], base: Checkpoint) -> dict[str, Any]:
    """With the changes to a student's tensors that its base's files, or transformers, call for."""
    if "draft_vocab_size" in config:
        # transformers, and so vLLM, refuses a Llama whose heads do not divide its width.
        width, heads = config["hidden_size"], config["num_attention_heads"]
        groups = math.gcd(width, config["num_key_value_heads"])
        counts = [count for count in range(groups, width + 1, groups) if width % count == 0]
        nearest = min(counts, key=lambda count: abs(count - heads))
        return config | {"num_attention_heads": nearest, "num_key_value_heads": groups}
    return config | ({"tie_word_embeddings": False} if base.files.model != base.model else {})


def sliding(window: int, layers: int) -> dict[str, Any]:
    """The keys from which other engines read the window of a DFlash drafter."""
    return {
        "layer_types": ["sliding_attention"] * layers,
        "sliding_window": window,
        "use_sliding_window": True,
        "is_causal": False,
    }


def _layers_like(target: ModelConfig, model_type: str, architecture: str, layers: int) -> dict[str, Any]:
    sizes = {"vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"}
    return target.model_dump(include={*sizes, "head_dim", "rms_norm_eps", "max_position_embeddings"}) | {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "rope_theta": target.rope_parameters.rope_theta,
        "tie_word_embeddings": False,
    }


def starting_tensors(
    student: Network[Any],
    base_model: Network[Any],
    base: Tensors,
    texts: Sequence[Sequence[int]],
    feature_sizes: Float[np.ndarray, " F"],
    seed: int,
) -> Tensors:
    """`base` holds the tensors of the model that a plain or PARD drafter is cut from, else the target's."""
    dtype, layers = base[TABLE].dtype, _attention_layers(base_model.config)
    if TABLE in student.shapes:
        # The first and last layers matter most.
        count = student.config.num_hidden_layers
        kept = layers[: (count + 1) // 2] + layers[len(layers) - count // 2 :]
        return student.cut_from(base_model, base, kept)

    tensors = dict(student.random_tensors(jax.random.key(seed), dtype))
    for name, tensor in tensors.items():
        if name.endswith("norm.weight"):
            tensors[name] = jnp.ones_like(tensor)
    # The head is the target's, so the norm before it starts as the target's too.
    tensors["norm.weight"] = base["model.norm.weight"] + base_model.config.family.zero_centred_norms
    # A residual stream is far larger than one, and far larger in some channels than in others.
    tensors["fc.weight"] = (tensors["fc.weight"] / feature_sizes).astype(dtype)
    if isinstance(student, eagle3.Eagle3Model):
        tensors[_ATTENTION] = _attending_to_itself(tensors[_ATTENTION], student.config)
        counts = np.bincount(np.concatenate(texts), minlength=student.config.vocab_size)
        tokens = np.sort(np.argsort(-counts, kind="stable")[: len(tensors[HEAD])])
        tensors[HEAD] = base.get(HEAD, base[TABLE])[tokens]
        if "d2t" in tensors:
            tensors["d2t"] = jnp.asarray(tokens - np.arange(len(tokens)), jnp.int32)
    return tensors


def _attending_to_itself(qkv: Float[Array, "out in"], config: ModelConfig) -> Float[Array, "out in"]:
    """Makes each query its own key, since EAGLE-3 learns of the latest token only by attending to it."""
    heads = qkv.reshape(config.num_key_value_heads, -1, config.head_dim, qkv.shape[-1])
    return heads.at[:, :-2].set(heads[:, -2:-1]).reshape(qkv.shape)


def _attention_layers(config: ModelConfig) -> list[int]:
    return [layer for layer in range(config.num_hidden_layers) if layer not in config.recurrent_layers]
