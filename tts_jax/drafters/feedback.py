"""Drafters of one layer that starts from the target's feature, and then feeds on its own output."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tts_jax.drafters import neural
from tts_jax.drafters.base import Observation, Order, Proposal, Weights
from tts_jax.drafters.growth import Growth
from tts_jax.drafters.neural import Memory, NeuralDrafter, Record
from tts_jax.models.block import Block
from tts_jax.models.cache import Cache, KeyValues
from tts_jax.rows import gather_rows
from tts_jax.transcript import Transcript


class FeedbackLayer(Protocol):
    """What the loop needs of a module, such as EAGLE-3's or a multi-token prediction head."""

    def from_features(self, features: Float[Array, "B N F"]) -> Float[Array, "B N H"]: ...

    def from_output(self, output: Float[Array, "B N H"]) -> Float[Array, "B N H"]: ...

    def step(
        self,
        hidden: Float[Array, "B N H"],
        cached: KeyValues,
        block: Block,
        *earlier: tuple[KeyValues, Bool[Array, "B N M"]],
    ) -> tuple[Float[Array, "B N H"], KeyValues]:
        """Pairs `hidden` with the block's tokens. It attends to `earlier` entries too."""

    def logits(self, output: Float[Array, "B N H"]) -> Float[Array, "B N V"]: ...


@dataclasses.dataclass(frozen=True)
class FeedbackDrafter(NeuralDrafter):
    """Entry j pairs the feature of position j with the token after it.

    Entries made while drafting are never kept: accepted tokens are read again with true features.
    """

    @property
    def depth_decay(self) -> float:
        return 0.8

    def observe(self, weights: Weights, state: Memory, transcript: Transcript, seen: Observation) -> Memory:
        module: FeedbackLayer = self._bind(weights)
        cache = state.cache
        block = Block.from_text(transcript.window(cache.lengths + 1, seen.features.shape[1]), cache)
        output, fresh = module.step(
            module.from_features(seen.features), *self._window(0).narrow(cache.layers[0], block)
        )
        hidden = neural.latest(output, seen.counts, state.hidden)
        return neural.with_feature(state, seen)._replace(
            cache=cache.append((fresh,), seen.counts), hidden=hidden
        )

    def propose(
        self, weights: Weights, state: Memory, transcript: Transcript, order: Order
    ) -> tuple[Memory, Proposal]:
        module: FeedbackLayer = self._bind(weights)
        window = self._window(order.shape.drafts * order.shape.length)

        def read(carry: tuple[Cache, Array], growth: Growth) -> tuple[tuple[Cache, Array], Array]:
            cache, outputs = carry
            block, slots = neural.newest_tokens(growth, cache)
            hidden = module.from_output(gather_rows(outputs, growth.levels.parents[:, growth.depth - 1]))
            outputs, fresh = module.step(hidden, *window.narrow(cache.layers[0], block))
            return (cache.write((fresh,), slots), outputs), module.logits(outputs)

        root = state.hidden[:, None]
        carry = (state.cache, root.repeat(order.shape.drafts, axis=1))
        (cache, _), growth = neural.grow_tree(module.logits(root)[:, 0], read, carry, order)
        return state._replace(cache=cache), neural.recorded(growth, state, transcript, order)

    def replay(self, weights: Weights, state: Memory, records: Record) -> Float[Array, "B S N V"]:
        """Runs all S trees a level at a time, since a node's input is its parent's output."""
        module: FeedbackLayer = self._bind(weights)
        tree, window = records.tree, self._replay_window(records)
        batch, count, size = tree.tokens.shape
        whole = neural.side_by_side(tree.tokens, records.root_position - 1, tree.ancestry(), state.cache)
        cached, whole = window.narrow(state.cache.layers[0], whole)
        first_nodes = size * jnp.arange(count)[:, None]
        parents = (tree.parents + first_nodes).reshape(batch, -1)
        from_features = module.from_features(records.feature).repeat(tree.width, axis=1)
        store = jax.vmap(lambda held, nodes, new: held.at[..., nodes, :].set(new, mode="drop"))

        def read_level(carry: tuple[Array, KeyValues], depth: Array) -> tuple[tuple[Array, KeyValues], None]:
            outputs, entries = carry
            nodes = (tree.level(depth, absent=count * size) + first_nodes).reshape(batch, -1)
            tokens, positions, sees_cache, sees_tree = (gather_rows(x, nodes) for x in whole)
            block = Block(tokens, positions, sees_cache, jnp.eye(nodes.shape[1], dtype=bool)[None])
            ancestors = sees_tree & (jnp.arange(count * size) != nodes[..., None])
            fed_back = module.from_output(gather_rows(outputs, gather_rows(parents, nodes)))
            output, fresh = module.step(
                jnp.where(depth == 0, from_features, fed_back), cached, block, (entries, ancestors)
            )
            return jax.tree.map(lambda held, new: store(held, nodes, new), carry, (output, fresh)), None

        outputs = jnp.zeros((batch, count * size, from_features.shape[-1]))
        entries = jax.tree.map(lambda x: jnp.zeros((*x.shape[:2], count * size, x.shape[3]), x.dtype), cached)
        (outputs, _), _ = jax.lax.scan(read_level, (outputs, entries), jnp.arange(tree.depth))
        return module.logits(outputs).reshape(batch, count, size, -1)
