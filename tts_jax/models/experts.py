"""A mixture of experts that reads only the experts which its tokens chose."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax import ops
from tts_jax.models import sharding
from tts_jax.models.config import ClampedSwiGLU, ExpertsConfig
from tts_jax.models.layers import MLP, Linear, Weight, placeholder


class Experts(nnx.Module):
    def __init__(self, count: int, size: int, inner_size: int) -> None:
        self.gate_up_proj = Weight(placeholder(count, 2 * inner_size, size))
        self.down_proj = Weight(placeholder(count, size, inner_size))

    def __call__(self, rows: Float[Array, "R H"], chosen: Int[Array, "R k"]) -> Float[Array, "R k H"]:
        """Gives zeros for a choice that is not among these experts."""
        count = self.down_proj.get_value().shape[0]
        experts = jnp.where(chosen < 0, count, chosen).ravel()
        order, sizes = jnp.argsort(experts), (experts[:, None] == jnp.arange(count)).sum(0)
        return self._in_runs(rows[order // chosen.shape[1]], sizes)[jnp.argsort(order).reshape(chosen.shape)]

    def _in_runs(self, rows: Float[Array, "R H"], sizes: Int[Array, " E"]) -> Float[Array, "R H"]:
        inner = ops.gated_linear(rows, self.gate_up_proj.get_value(), sizes)
        return ops.grouped_linear(inner, self.down_proj.get_value(), sizes)


class ClampedExperts(Experts):
    """Those of gpt-oss, which have biases and a SwiGLU of their own."""

    def __init__(self, count: int, size: int, inner_size: int, swiglu: ClampedSwiGLU) -> None:
        super().__init__(count, size, inner_size)
        self.inner_size, self.swiglu = inner_size, swiglu
        self.gate_up_proj_bias = nnx.Param(placeholder(count, 2 * inner_size))
        self.down_proj_bias = nnx.Param(placeholder(count, size))

    def _in_runs(self, rows: Float[Array, "R H"], sizes: Int[Array, " E"]) -> Float[Array, "R H"]:
        # The rows that are left over lie past the last expert, and get zeros.
        experts = (jnp.arange(len(rows))[:, None] >= sizes.cumsum()).sum(-1)
        first_bias, last_bias = (
            jnp.take(bias[...], experts, axis=0, fill_value=0).astype(jnp.float32)
            for bias in (self.gate_up_proj_bias, self.down_proj_bias)
        )
        projected = ops.grouped_linear(rows, self.gate_up_proj.get_value(), sizes) + first_bias
        (gates, units), limit = ops.gates_and_units(projected), self.swiglu.limit
        gates = jnp.minimum(gates, limit)
        inner = gates * jax.nn.sigmoid(self.swiglu.alpha * gates) * (jnp.clip(units, -limit, limit) + 1)
        # A device that holds a part of each expert's units adds that part of the bias.
        share = inner.shape[-1] / self.inner_size
        return ops.grouped_linear(inner, self.down_proj.get_value(), sizes) + share * last_bias


class SparseMLP(nnx.Module):
    def __init__(self, size: int, own: ExpertsConfig, clamped: ClampedSwiGLU | None = None) -> None:
        self.own, shared = own, own.shared_expert_intermediate_size
        sizes = own.num_experts, size, own.moe_intermediate_size
        self.experts = ClampedExperts(*sizes, clamped) if clamped else Experts(*sizes)
        if clamped:
            self.router = Linear(size, own.num_experts, bias=True)
        else:
            self.gate = Linear(size, own.num_experts)
        self.shared_expert = MLP(size, shared, bias=False) if shared else None
        self.shared_expert_gate = Linear(size, 1) if shared else None

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return sharding.sum_of_shards(SparseMLP._share, self, inputs, like=self._router.weight.get_value())

    @property
    def _router(self) -> Linear:
        return self.router if isinstance(self.experts, ClampedExperts) else self.gate

    def _share(self, inputs: Float[Array, "B N H"], shard: sharding.Shard) -> Float[Array, "B N H"]:
        """One shard's part of the output. What several shards hold, each counts in part."""
        own, (count, size, width) = self.own, self.experts.down_proj.get_value().shape
        gates = jax.nn.softmax(self._router(inputs)).reshape(-1, own.num_experts)
        gates, chosen = ops.largest(gates, own.num_experts_per_tok)
        if own.norm_topk_prob:
            gates /= gates.sum(-1, keepdims=True)
        rows = inputs.reshape(-1, size)
        # Padding chooses no expert.
        chosen = jnp.where(rows.any(-1, keepdims=True), chosen - shard.expert * count % own.num_experts, -1)
        routed = self.experts(rows, chosen)
        copies = shard.devices * count * width / (own.num_experts * own.moe_intermediate_size)
        outputs = (routed * gates[..., None]).sum(1).reshape(inputs.shape) / copies
        if self.shared_expert and self.shared_expert_gate:
            width = self.shared_expert.down_proj.weight.get_value().shape[1]
            copies = shard.devices * width / own.shared_expert_intermediate_size
            outputs += jax.nn.sigmoid(self.shared_expert_gate(inputs)) * self.shared_expert(inputs) / copies
        return outputs
