"""Layers that treat each token alone. Attribute names are those of the checkpoints' tensors."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax.models import sharding
from tts_jax.models.matmul import Quantised, project


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, inputs: Float[Array, "B N in"]) -> Float[Array, "B N out"]:
        outputs = project(inputs, self.weight.get_value())
        return outputs if self.bias is None else outputs + self.bias[...]


class Head(Linear):
    """Its outputs are gathered, since sampling goes over the whole vocabulary many times."""

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return sharding.by_rows(super().__call__(inputs), like=self.weight.get_value())


class Embedding(Head):
    """A table of tokens, which also serves as the output head of a tied model."""

    def lookup(self, tokens: Int[Array, "B N"]) -> Float[Array, "B N H"]:
        # Unless the tokens pass it too, XLA on a CPU widens the whole table ahead of any loop around this.
        table, tokens = jax.lax.optimization_barrier((self.weight.get_value(), tokens))
        # Clipping lets a drafter read ids that only its target has rows for.
        rows = jax.tree.map(lambda part: jnp.take(part, tokens, axis=0, mode="clip"), table)
        rows = rows.values * rows.scales if isinstance(rows, Quantised) else rows.astype(jnp.float32)
        return sharding.by_rows(rows, like=self.weight.get_value())


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, *, zero_centred: bool = False) -> None:
        self.weight = nnx.Param(jnp.ones(size))
        self.epsilon, self.zero_centred = epsilon, zero_centred

    def __call__(self, inputs: Float[Array, "... H"]) -> Float[Array, "... H"]:
        mean_square = jnp.square(inputs).mean(-1, keepdims=True)
        scale = 1 + self.weight[...].astype(jnp.float32) if self.zero_centred else self.weight[...]
        return inputs * jax.lax.rsqrt(mean_square + self.epsilon) * scale


class MLP(nnx.Module):
    def __init__(self, size: int, inner_size: int, *, bias: bool) -> None:
        self.gate_proj = Linear(size, inner_size, bias=bias)
        self.up_proj = Linear(size, inner_size, bias=bias)
        self.down_proj = Linear(inner_size, size, bias=bias)

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return self.down_proj(jax.nn.silu(self.gate_proj(inputs)) * self.up_proj(inputs))


def split_heads(values: Float[Array, "B N heads*D"], head_dim: int) -> Float[Array, "B heads N D"]:
    return values.reshape(*values.shape[:2], -1, head_dim).swapaxes(1, 2)


def join_heads(values: Float[Array, "B heads N D"]) -> Float[Array, "B N heads*D"]:
    return values.swapaxes(1, 2).reshape(len(values), values.shape[2], -1)


def in_target_vocabulary(
    logits: Float[Array, "... W"], offsets: Array | nnx.Param | None, size: int
) -> Array:
    """Column i of a reduced vocabulary is token i + offsets[i]. The other tokens are ruled out."""
    if offsets is None:
        return logits
    tokens = jnp.arange(logits.shape[-1]) + offsets[...]
    return jnp.full((*logits.shape[:-1], size), -jnp.inf).at[..., tokens].set(logits, mode="drop")
