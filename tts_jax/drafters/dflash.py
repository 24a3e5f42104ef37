"""DFlash and its successors DFlash2 and DSpark: a block of masks that attends to the target's features."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import pydantic
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeInt, PositiveInt

from tts_jax import ops
from tts_jax.core.transcript import Transcript
from tts_jax.drafters import draft_config
from tts_jax.drafters.base import Observation, Weights
from tts_jax.drafters.network import DraftNetwork
from tts_jax.drafters.neural import Memory
from tts_jax.drafters.parallel import ParallelDrafter, masked
from tts_jax.errors import CheckpointError, validated
from tts_jax.models.attention import Context
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, Entries
from tts_jax.models.config import ModelConfig
from tts_jax.models.layers import Embedding, Head, Linear, RMSNorm, in_target_vocabulary, placeholder
from tts_jax.models.spec import LayerSpec
from tts_jax.models.stacks import scan_stacks, stacked
from tts_jax.models.transformer import Layer, run_layers


class DFlashConfig(pydantic.BaseModel, frozen=True):
    """A size of 0 leaves a part out.

    Attributes:
        taps: After how many of the target's layers each feature is taken.
        windows: Each layer's sliding window.
        causal: Whether each layer is causal inside the block.
        window_from_root: Whether a block's rows share the window before the root, as in speculators.
        sample_from_anchor: Whether each row predicts the token after its own position.
    """

    taps: tuple[NonNegativeInt, ...] = pydantic.Field(min_length=1)
    windows: tuple[PositiveInt | None, ...]
    causal: tuple[bool, ...]
    window_from_root: bool
    sample_from_anchor: bool
    draft_vocab_size: PositiveInt
    mask_token_id: NonNegativeInt
    num_target_layers: PositiveInt | None = None
    block_size: int = pydantic.Field(default=16, ge=2)
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    conv_kernel_size: NonNegativeInt = 0
    conv_group_size: PositiveInt = 16
    selector_rank: NonNegativeInt = 0
    selector_top_k: PositiveInt = 16
    markov_rank: NonNegativeInt = 0

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(
            LayerSpec(window=window, window_from_root=self.window_from_root, causal=causal)
            for window, causal in zip(self.windows, self.causal, strict=True)
        )


class Convolution(nnx.Module):
    """Two causal convolutions within a block, before and after a sublayer, with kernels from its input."""

    def __init__(self, size: int, own: DFlashConfig) -> None:
        self.own = own
        self.base_kernel = nnx.Param(placeholder(2, own.conv_kernel_size, size))
        self.kernel_projection = Linear(size, 2 * own.conv_kernel_size * size // own.conv_group_size)

    def kernels(self, inputs: Float[Array, "B N H"]) -> Float[Array, "2 B N taps H"]:
        changes = self.kernel_projection(inputs).reshape(*inputs.shape[:2], 2, self.own.conv_kernel_size, -1)
        return jnp.moveaxis(self.base_kernel[...] + changes.repeat(self.own.conv_group_size, axis=-1), 2, 0)

    def __call__(self, inputs: Float[Array, "B N H"], kernel: Float[Array, "B N taps H"]) -> Array:
        places = jnp.arange(inputs.shape[1])[:, None] % self.own.block_size
        earlier = [jnp.where(places >= back, jnp.roll(inputs, back, 1), 0) for back in range(kernel.shape[2])]
        return (kernel * jnp.stack(earlier, axis=2)).sum(2)


class ConvolvedLayer(Layer):
    def __init__(self, config: ModelConfig, own: DFlashConfig, spec: LayerSpec) -> None:
        super().__init__(config, spec)
        self.attention_conv = Convolution(config.hidden_size, own)
        self.mlp_conv = Convolution(config.hidden_size, own)

    def __call__(
        self, stream: Float[Array, "B N H"], context: Context
    ) -> tuple[Float[Array, "B N H"], ops.KeyValues]:
        before, after = self.attention_conv.kernels(inputs := self.input_layernorm(stream))
        attended, fresh = self.self_attn(self.attention_conv(inputs, before), context)
        stream += self.attention_conv(attended, after)
        before, after = self.mlp_conv.kernels(inputs := self.post_attention_layernorm(stream))
        return stream + self.mlp_conv(self.mlp(self.mlp_conv(inputs, before)), after), fresh


class Selector(nnx.Module):
    """DFlash2 rescores a row's best tokens by the token before them."""

    def __init__(self, config: ModelConfig, own: DFlashConfig) -> None:
        self.top_k = own.selector_top_k
        self.predecessor_codebook = Embedding(own.selector_rank, config.vocab_size)
        self.successor_codebook = Embedding(own.selector_rank, own.draft_vocab_size)
        self.hidden_projection = Linear(config.hidden_size, own.selector_rank)

    def __call__(
        self,
        logits: Float[Array, "B N V"],
        hidden: Float[Array, "B N H"],
        previous: Int[Array, "B N"],
        only: bool,
    ) -> Float[Array, "B N V"]:
        """`only` rules the other tokens out. Training keeps them, so that they can become candidates."""
        scores, candidates = ops.largest(logits, self.top_k)
        query = self.predecessor_codebook.lookup(previous) * self.hidden_projection(hidden)
        scores += (self.successor_codebook.lookup(candidates) * query[:, :, None]).sum(-1)
        others = jnp.full_like(logits, -jnp.inf) if only else logits
        return jnp.put_along_axis(others, candidates, scores, axis=-1, inplace=False)


class MarkovHead(nnx.Module):
    """DSpark adds a low-rank bias from the token before."""

    def __init__(self, config: ModelConfig, own: DFlashConfig) -> None:
        self.markov_w1 = Embedding(own.markov_rank, config.vocab_size)
        self.markov_w2 = Linear(own.markov_rank, own.draft_vocab_size)


class DFlash(nnx.Module):
    def __init__(self, config: ModelConfig, own: DFlashConfig) -> None:
        self.config, self.own, size = config, own, config.hidden_size
        self.embed_tokens = Embedding(size, config.vocab_size)
        self.fc = Linear(len(own.taps) * size, size)
        self.hidden_norm = RMSNorm(size, config.rms_norm_eps)
        self.layers = stacked(
            lambda spec: ConvolvedLayer(config, own, spec) if own.conv_kernel_size else Layer(config, spec),
            own.layer_specs,
        )
        self.norm = RMSNorm(size, config.rms_norm_eps)
        self.lm_head = Head(size, own.draft_vocab_size)
        reduced = own.draft_vocab_size < config.vocab_size
        self.d2t = nnx.Param(placeholder(own.draft_vocab_size)) if reduced else None
        self.candidate_selector = Selector(config, own) if own.selector_rank else None
        self.markov_head = MarkovHead(config, own) if own.markov_rank else None

    def context(self, features: Float[Array, "B W F"], cache: Cache) -> Entries:
        """Every layer's entries for the positions that follow the cache, with no input norm."""
        inputs = self.hidden_norm(self.fc(features))
        rotate = self.config.rotation(cache.lengths[:, None] + jnp.arange(features.shape[1]))

        def project(_: None, layer: Layer, *place: Any) -> tuple[None, ops.KeyValues]:
            return None, layer.self_attn.project(inputs, rotate)[1]

        return scan_stacks(project, None, self.layers)[1]

    def read(self, block: Block, cache: Cache) -> Float[Array, "B N H"]:
        """`block` holds whole blocks of masks, and is causal."""
        stream = self.embed_tokens.lookup(block.tokens) * self.own.input_embedding_scale
        return run_layers(self.config, self.layers, self.norm, stream, block, cache).hidden

    def logits(self, hidden: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        logits, cap = self.lm_head(hidden) * self.own.output_multiplier, self.own.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap > 0 else logits

    def given_previous(
        self,
        logits: Float[Array, "B N V"],
        hidden: Float[Array, "B N H"],
        previous: Int[Array, "B N"],
        drawing: bool,
    ) -> Float[Array, "B N V"]:
        if self.markov_head:
            logits += self.markov_head.markov_w2(self.markov_head.markov_w1.lookup(previous))
        if self.candidate_selector:
            logits = self.candidate_selector(logits, hidden, previous, only=drawing)
        return in_target_vocabulary(logits, self.d2t, self.config.vocab_size)


@dataclasses.dataclass(frozen=True)
class DFlashModel(DraftNetwork[DFlash]):
    own: DFlashConfig

    @classmethod
    def recognise(cls, config: Mapping[str, Any]) -> Self | None:
        """Reads the layouts of z-lab, SpecForge, DeepSpec and speculators."""
        names = draft_config.names(config)
        if not ("dflash" in names or "dspark" in names or "dflash_config" in config):
            return None
        keys = draft_config.flatten(config)
        # The layers are Qwen3's, whatever the target is.
        layers, windows = draft_config.layers_of({**keys, "model_type": "qwen3", "head_dim": _head_dim(keys)})
        is_dspark = "dspark" in f"{config.get('architectures')} {keys.get('speculators_model_type')}".lower()
        sliding_is_causal = not keys.get("sliding_window_non_causal")
        own = {
            "sample_from_anchor": is_dspark or keys.get("projector_type") == "dspark",
            "draft_vocab_size": layers.vocab_size,
            **keys,
            "taps": keys.get("aux_hidden_state_layer_ids") or _taps(keys, len(windows)),
            "windows": windows,
            "window_from_root": "speculators_model_type" in config,
            "causal": [keys.get("is_causal", bool(size) and sliding_is_causal) for size in windows],
        }
        return cls(layers, validated(DFlashConfig, own, CheckpointError))

    def build(self) -> DFlash:
        return DFlash(self.config, self.own)

    def taps(self, target_layers: int) -> tuple[int, ...]:
        return self.own.taps

    @property
    def target_sizes(self) -> dict[str, int | None]:
        return super().target_sizes | {"num_hidden_layers": self.own.num_target_layers}

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return self.own.layer_specs

    @property
    def borrowable(self) -> frozenset[str]:
        return frozenset({"embed_tokens.weight", *([] if self._reduced else ["lm_head.weight"])})

    def own_name(self, stored: str) -> str | None:
        # Drafts end by the promise of their tokens, as those of every other drafter do.
        if stored.startswith("confidence_head.") or draft_config.is_unused(stored, self._reduced):
            return None
        return f"{stored}.weight" if stored.endswith("_codebook") else stored

    @property
    def _reduced(self) -> bool:
        return self.own.draft_vocab_size < self.config.vocab_size


@dataclasses.dataclass(frozen=True)
class DFlashDrafter(ParallelDrafter):
    """It always reads its whole block, as it was trained to, however few tokens are drafted."""

    model: DFlashModel

    @property
    def depth_decay(self) -> float:
        return math.exp(-1 / 7)

    @property
    def longest_draft(self) -> int:
        return self.model.own.block_size - (not self.model.own.sample_from_anchor)

    @property
    def free_length(self) -> int:
        return self.longest_draft

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        real = jnp.arange(seen.features.shape[1])[:, None] < seen.counts[:, None, None]
        entries = self._bind(weights).context(jnp.where(real, seen.features, 0), state.cache)
        return state._replace(cache=state.cache.append(entries, seen.counts))

    def _guess(
        self,
        module: Any,
        cache: Cache,
        roots: Array,
        positions: Array,
        features: Array,
        length: int,
        real: Array,
    ) -> Float[Array, "B S L H"]:
        own = self.model.own
        block = masked(roots, positions, own.mask_token_id, own.block_size, real)
        hidden = module.read(block.within(self.window, own.window_from_root), cache)
        return hidden.reshape(*roots.shape, own.block_size, -1)[:, :, -self.longest_draft :][:, :, :length]

    def _reads_previous(self, module: Any) -> bool:
        return bool(module.markov_head or module.candidate_selector)

    def _given_previous(self, module: Any, *rows: Array, previous: Int[Array, "B N"], drawing: bool) -> Array:
        return module.given_previous(*rows, previous, drawing)


def _head_dim(keys: Mapping[str, Any]) -> int | None:
    is_llama = keys.get("model_type") == "llama" and {"hidden_size", "num_attention_heads"} <= keys.keys()
    return keys.get("head_dim", keys["hidden_size"] // keys["num_attention_heads"] if is_llama else None)


def _taps(keys: Mapping[str, Any], layers: int) -> list[int]:
    """The id of a target's layer stands for that layer's output."""
    if "target_layer_ids" in keys:
        return [layer + 1 for layer in keys["target_layer_ids"]]
    if "num_target_layers" not in keys:
        raise CheckpointError("the config has neither target_layer_ids nor num_target_layers")
    return [layer + 1 for layer in default_layer_ids(keys["num_target_layers"], layers)]


def default_layer_ids(target_layers: int, count: int) -> list[int]:
    if count == 1:
        return [target_layers // 2]
    return [round(1 + place * (target_layers - 4) / (count - 1)) for place in range(count)]
