"""Layers that treat each token alone. A tensor's name is the path of attributes that leads to it."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.models import sharding


class Weight(nnx.Param):
    """A tensor that goes straight to one of `ops`, in any form that it takes."""


def placeholder(*shape: int) -> jax.ShapeDtypeStruct:
    """Stands for a tensor until `Network.bind` gives it."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        self.weight = Weight(placeholder(outputs, inputs))
        self.bias = nnx.Param(placeholder(outputs)) if bias else None

    def __call__(self, inputs: Float[Array, "B N in"]) -> Float[Array, "B N out"]:
        outputs = ops.linear(inputs, self.weight.get_value())
        return outputs if self.bias is None else outputs + self.bias[...]


class Head(Linear):
    """Its outputs are gathered, since sampling goes over the whole vocabulary many times."""

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N V"]:
        return sharding.by_rows(super().__call__(inputs), like=self.weight.get_value())


class Embedding(Head):
    """A table of tokens, which also serves as the output head of a tied model."""

    def lookup(self, tokens: Int[Array, "B N"]) -> Float[Array, "B N H"]:
        table = self.weight.get_value()
        return sharding.by_rows(ops.lookup(table, tokens), like=table)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, *, zero_centred: bool = False) -> None:
        self.weight = nnx.Param(placeholder(size))
        self.epsilon, self.zero_centred = epsilon, zero_centred

    def __call__(self, inputs: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return ops.rms_norm(inputs, self.weight[...], self.epsilon, float(self.zero_centred))


class HeadNorm(nnx.Module):
    """The weight of an RMS norm that `ops.split_heads` applies."""

    def __init__(self, size: int) -> None:
        self.weight = Weight(placeholder(size))


class MLP(nnx.Module):
    def __init__(
        self, size: int, inner_size: int, *, bias: bool, activation: Literal["silu", "gelu"] = "silu"
    ) -> None:
        self.activation = activation
        self.gate_up_proj = Linear(size, 2 * inner_size, bias=bias)
        self.down_proj = Linear(inner_size, size, bias=bias)

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        if self.activation == "gelu":
            gates, units = ops.gates_and_units(self.gate_up_proj(inputs))
            return self.down_proj(jax.nn.gelu(gates, approximate=True) * units)
        if self.gate_up_proj.bias is None:
            return self.down_proj(ops.gated_linear(inputs, self.gate_up_proj.weight.get_value()))
        return self.down_proj(ops.swiglu(self.gate_up_proj(inputs)))


def in_target_vocabulary(
    logits: Float[Array, "... W"], offsets: Array | nnx.Param | None, size: int
) -> Array:
    """Column i of a reduced vocabulary is token i + offsets[i]. The other tokens are ruled out."""
    if offsets is None:
        return logits
    tokens = jnp.arange(logits.shape[-1]) + offsets[...]
    return jnp.full((*logits.shape[:-1], size), -jnp.inf).at[..., tokens].set(logits, mode="drop")
