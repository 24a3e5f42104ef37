"""Gated DeltaNet over a chain or a tree in one pass, with one triangular solve for each head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tts_jax.models.attention import Context
from tts_jax.models.cache import Steps
from tts_jax.models.config import DeltaNetConfig, ModelConfig
from tts_jax.models.layers import Linear, RMSNorm, placeholder
from tts_jax.ops import contract, solve_lower


class DeltaNet(nnx.Module):
    """Queries, keys and values have tensors of their own, so that each can be split by head."""

    def __init__(self, config: ModelConfig, own: DeltaNetConfig) -> None:
        self.own, size, heads = own, config.hidden_size, own.num_value_heads
        self.in_proj_q, self.in_proj_k, self.in_proj_v = (Linear(size, width) for width in own.widths)
        self.conv1d_q, self.conv1d_k, self.conv1d_v = (
            nnx.Param(placeholder(width, 1, own.conv_kernel_dim)) for width in own.widths
        )
        self.in_proj_z, self.out_proj = Linear(size, own.widths[2]), Linear(own.widths[2], size)
        self.in_proj_a, self.in_proj_b = Linear(size, heads), Linear(size, heads)
        self.A_log, self.dt_bias = nnx.Param(placeholder(heads)), nnx.Param(placeholder(heads))
        self.norm = RMSNorm(own.value_head_dim, config.rms_norm_eps)

    def __call__(
        self, inputs: Float[Array, "B N H"], context: Context
    ) -> tuple[Float[Array, "B N H"], Steps]:
        """Each token follows the cached state and then its ancestors, which come before it."""
        held, ancestry = jax.tree.map(lambda x: x[:, context.layer], context.cached), context.visible.dense
        parts = [part(inputs) for part in (self.in_proj_q, self.in_proj_k, self.in_proj_v)]
        projected = jnp.concatenate(
            [_split_heads(x, x.shape[-1] // self.own.num_key_heads) for x in parts], -1
        )
        queries, keys, values = self._convolve(jnp.concatenate([held.recent, projected], axis=2), ancestry)

        strengths = jax.nn.sigmoid(_split_heads(self.in_proj_b(inputs), 1))
        rates = jnp.exp(self.A_log[...].astype(jnp.float32))
        fading = _split_heads(-rates * jax.nn.softplus(self.in_proj_a(inputs) + self.dt_bias[...]), 1)
        # The coarse part sums exactly, so that two large sums still give their small difference.
        coarse = jnp.round(fading * 256) / 256
        decays = contract("bij,bhjx->bhix", ancestry, jnp.concatenate([coarse, fading - coarse], axis=-1))
        mixed, updates = _delta_rule(held.state, queries, keys, values, strengths, decays, ancestry)

        mixed = self.norm(mixed).swapaxes(1, 2).reshape(*inputs.shape[:2], -1)
        outputs = self.out_proj(mixed * jax.nn.silu(self.in_proj_z(inputs)))
        return outputs, Steps(keys, updates, decays, projected)

    def _convolve(
        self, history: Float[Array, "B G taps-1+N C"], ancestry: Bool[Array, "B N N"]
    ) -> tuple[Float[Array, "B heads N Dk"], Float[Array, "B heads N Dk"], Float[Array, "B heads N Dv"]]:
        own, (batch, size, _) = self.own, ancestry.shape
        groups, taps, width = own.num_key_heads, own.conv_kernel_dim, own.key_head_dim
        parts = (self.conv1d_q, self.conv1d_k, self.conv1d_v)
        kernel = jnp.concatenate([part[...].reshape(groups, 1, -1, taps).mT for part in parts], axis=-1)
        places, pick = _windows(ancestry, taps), jax.vmap(lambda row, places: row[:, places])
        # Tap by tap, so that no array holds them all.
        summed = sum(pick(history, places[..., tap]) * kernel[:, :, tap] for tap in range(taps))
        queries, keys, values = jnp.split(jax.nn.silu(summed), [width, 2 * width], axis=-1)

        shared_by = own.num_value_heads // groups
        values = values.reshape(batch, groups, size, shared_by, -1).swapaxes(2, 3)
        return (
            _unit(queries).repeat(shared_by, axis=1) * width**-0.5,
            _unit(keys).repeat(shared_by, axis=1),
            values.reshape(batch, own.num_value_heads, size, -1),
        )


def _delta_rule(
    state: Float[Array, "B heads Dk Dv"],
    queries: Float[Array, "B heads N Dk"],
    keys: Float[Array, "B heads N Dk"],
    values: Float[Array, "B heads N Dv"],
    strengths: Float[Array, "B heads N 1"],
    decays: Float[Array, "B heads N 2"],
    ancestry: Bool[Array, "B N N"],
) -> tuple[Float[Array, "B heads N Dv"], Float[Array, "B heads N Dv"]]:
    """Each token's output and update. An update is what the state before it fails to recall of its value."""
    coarse, fine = (part[..., None] - part[:, :, None] for part in jnp.unstack(decays, axis=-1))
    # Masked before the exponential, which would overflow between a token and its descendants.
    between = jnp.exp(jnp.where(ancestry[:, None], coarse + fine, -jnp.inf))
    probes = jnp.stack([keys, queries])
    recalled, read = jnp.exp(decays.sum(-1, keepdims=True)) * contract("xbhnk,bhkv->xbhnv", probes, state)
    interference, attention = between * contract("xbhnk,bhmk->xbhnm", probes, keys)
    updates = strengths * (values - recalled)
    if ancestry.shape[-1] > 1:
        updates = solve_lower(strengths * interference, updates)
    return read + contract("bhnm,bhmv->bhnv", attention, updates), updates


def _split_heads(values: Float[Array, "B N heads*D"], head_dim: int) -> Float[Array, "B heads N D"]:
    return values.reshape(*values.shape[:2], -1, head_dim).swapaxes(1, 2)


def _windows(ancestry: Bool[Array, "B N N"], taps: int) -> Int[Array, "B N taps"]:
    """Where each token's nearest ancestors and itself are, among the committed inputs and the block's."""
    depths = ancestry.sum(-1) - 1
    wanted = depths[..., None] + jnp.arange(1 - taps, 1)
    in_block = (ancestry[:, :, None] & (depths[:, None, None] == wanted[..., None])).argmax(-1)
    return jnp.where(wanted < 0, wanted, in_block) + taps - 1


def _unit(vectors: Float[Array, "... D"]) -> Float[Array, "... D"]:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-6)
