"""A mixture of experts that reads only the experts which its tokens chose.

`lax.ragged_dot` multiplies by every expert on a CPU and on a GPU. Here the tokens are sorted by
expert and cut into tiles, and each tile is multiplied by its own expert alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tts_jax.models import sharding
from tts_jax.models.config import ExpertsConfig
from tts_jax.models.layers import MLP, Linear
from tts_jax.models.matmul import project
from tts_jax.sampling import largest

_Matrices = tuple[Any, Any, Any]
"""The gate, up and down projections, each with a leading axis of experts."""


class Experts(nnx.Module):
    def __init__(self, count: int, size: int, inner_size: int) -> None:
        self.gate_proj = nnx.Param(jnp.zeros((count, inner_size, size)))
        self.up_proj = nnx.Param(jnp.zeros((count, inner_size, size)))
        self.down_proj = nnx.Param(jnp.zeros((count, size, inner_size)))

    def __call__(self, rows: Float[Array, "R H"], chosen: Int[Array, "R k"]) -> Float[Array, "R k H"]:
        """Gives zeros for a choice that is not among these experts."""
        matrices = (self.gate_proj.get_value(), self.up_proj.get_value(), self.down_proj.get_value())
        load = -(-chosen.size // matrices[0].shape[0])
        # A GPU pays for each launch, and fuses the gathering of a matrix into its product with one row.
        together = functools.partial(_in_tiles, _together, 1 if load == 1 else 2 * load)
        # Elsewhere 16 rows cost little more than one, and a round's tokens often choose alike.
        in_turn = functools.partial(_in_tiles, _in_turn, min(max(2 * load, 16), len(rows)))
        return jax.lax.platform_dependent(matrices, rows, chosen, cuda=together, default=in_turn)


class SparseMLP(nnx.Module):
    def __init__(self, size: int, own: ExpertsConfig) -> None:
        self.own, shared = own, own.shared_expert_intermediate_size
        self.gate = Linear(size, own.num_experts)
        self.experts = Experts(own.num_experts, size, own.moe_intermediate_size)
        self.shared_expert = MLP(size, shared, bias=False) if shared else None
        self.shared_expert_gate = Linear(size, 1) if shared else None

    def __call__(self, inputs: Float[Array, "B N H"]) -> Float[Array, "B N H"]:
        return sharding.sum_of_shards(SparseMLP._share, self, inputs, like=self.gate.weight.get_value())

    def _share(self, inputs: Float[Array, "B N H"], shard: sharding.Shard) -> Float[Array, "B N H"]:
        """One shard's part of the output. What several shards hold, each counts in part."""
        own, (count, width, size) = self.own, self.experts.gate_proj.get_value().shape
        gates = jax.nn.softmax(self.gate(inputs)).reshape(-1, own.num_experts)
        gates, chosen = largest(gates, own.num_experts_per_tok)
        if own.norm_topk_prob:
            gates /= gates.sum(-1, keepdims=True)
        routed = self.experts(inputs.reshape(-1, size), chosen - shard.expert * count % own.num_experts)
        copies = shard.devices * count * width / (own.num_experts * own.moe_intermediate_size)
        outputs = (routed * gates[..., None]).sum(1).reshape(inputs.shape) / copies
        if self.shared_expert and self.shared_expert_gate:
            width = self.shared_expert.up_proj.weight.get_value().shape[0]
            copies = shard.devices * width / own.shared_expert_intermediate_size
            outputs += jax.nn.sigmoid(self.shared_expert_gate(inputs)) * self.shared_expert(inputs) / copies
        return outputs


def _in_tiles(
    run: Callable[[_Matrices, Array, Array], Array],
    size: int,
    matrices: _Matrices,
    rows: Float[Array, "R H"],
    chosen: Int[Array, "R k"],
) -> Float[Array, "R k H"]:
    count, places = matrices[0].shape[0], jnp.arange(chosen.size)
    is_here = (chosen >= 0) & (chosen < count)
    experts, order = jax.lax.sort_key_val(jnp.where(is_here, chosen, count).ravel(), places)
    in_tile = (places - jax.lax.cummax(jnp.where(experts != jnp.roll(experts, 1), places, 0))) % size
    opens_tile = (in_tile == 0) & (experts < count)

    most_tiles = min(chosen.size, count + chosen.size // size)
    starts = jnp.flatnonzero(opens_tile, size=most_tiles, fill_value=-1)
    members = jnp.take(order, starts[:, None] + jnp.arange(size), mode="clip") // chosen.shape[1]
    outputs = run(matrices, jnp.where(starts < 0, -1, experts[starts]), rows[members])

    sorted_places = jnp.argsort(order).reshape(chosen.shape)
    outputs = outputs[opens_tile.cumsum()[sorted_places] - 1, in_tile[sorted_places]]
    return jnp.where(is_here[..., None], outputs, 0)


def _in_turn(matrices: _Matrices, experts: Int[Array, " tiles"], tiles: Float[Array, "tiles R H"]) -> Array:
    """A spare tile, whose expert is -1, costs nothing."""

    @jax.checkpoint
    def one(tile: tuple[Array, Array]) -> Array:
        return jax.lax.cond(tile[0] < 0, lambda: tile[1], lambda: _expert(matrices, *tile))

    return jax.lax.map(one, (experts, tiles))


def _together(matrices: _Matrices, experts: Int[Array, " tiles"], tiles: Float[Array, "tiles R H"]) -> Array:
    """A spare tile reads the first tile's expert again."""
    experts = jnp.where(experts < 0, experts[0], experts)
    one = jax.checkpoint(lambda tile: _expert(matrices, *tile))
    return jax.lax.map(one, (experts, tiles), batch_size=128 if tiles.shape[1] == 1 else 32)


def _expert(matrices: _Matrices, expert: Int[Array, ""], rows: Float[Array, "R H"]) -> Float[Array, "R H"]:
    gate, up, down = jax.tree.map(lambda stacked: stacked[expert], matrices)
    return project(jax.nn.silu(project(rows[None], gate)) * project(rows[None], up), down)[0]
