"""Greedy block verification (Sun et al. 2024): the most that one round of one draft can accept.

It accepts too much to be exact within the round. It makes up for that by modifying the target's
distribution up to the end of the block, in later rounds.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tts_jax.core.tree import Tree
from tts_jax.errors import InputError
from tts_jax.verify.base import RuleWithMemory, Verdict, first_to_pass, or_else, ratio
from tts_jax.verify.transport import Odds


class Modifications(NamedTuple):
    """What each of the latest L rounds, oldest first, still does to the target's distribution.

    Attributes:
        surplus: log(q / p) of the text since that round's root, where p is the target's after all
            older modifications.
        remaining: How many more tokens it governs.
    """

    surplus: Float[Array, "... L"]
    remaining: Int[Array, "... L"]


class _Prefixes(NamedTuple):
    """For each node, the modifications in force after it, and the distribution that they leave."""

    memory: Modifications
    wanted: Float[Array, "N V"]


@dataclasses.dataclass(frozen=True)
class GreedyBlock(RuleWithMemory):
    """Exact only for one draft of a fixed length, from a drafter that is the same in every round."""

    def blank(self, length: int) -> Modifications:
        return Modifications(jnp.zeros(length), jnp.zeros(length, jnp.int32))

    def __call__(
        self,
        key: PRNGKeyArray,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
        memory: Modifications,
    ) -> tuple[Verdict, Modifications]:
        prefixes = self._follow(tree, draft_probs, target_probs, memory)
        node, token = verdict = self._odds(tree, draft_probs, prefixes).draw(key)
        before = jax.tree.map(lambda x: x[node], prefixes.memory)
        return verdict, self._after(token, before, draft_probs[node], target_probs[node], tree)

    def odds(
        self,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
        memory: Modifications,
    ) -> Odds:
        return self._odds(tree, draft_probs, self._follow(tree, draft_probs, target_probs, memory))

    def unmatched(self, wanted: Array, drafted: Array, drafts: int) -> Array:
        """The part of a text's probability that the drafts cannot supply."""
        if drafts != 1:
            raise InputError(f"gbv is exact only with one draft, not {drafts}")
        return jnp.maximum(wanted - drafted, 0)

    def pass_chances(
        self,
        tree: Tree,
        surplus: Float[Array, " N"],
        proposed: Float[Array, "N V"],
        wanted: Float[Array, "N V"],
    ) -> Float[Array, " N"]:
        """The chance that each node passes its own test."""
        wanted, proposed = _joint(wanted, proposed, surplus[:, None])
        short = jnp.maximum(wanted - proposed, 0).sum(-1)
        spare = jnp.maximum(proposed - wanted, 0).sum(-1)
        chances = jnp.where(tree.depths() == tree.depth, jnp.exp(-surplus), ratio(short, spare))
        return jnp.where(surplus > 0, chances, 1)

    def _odds(self, tree: Tree, draft_probs: Float[Array, "N V"], prefixes: _Prefixes) -> Odds:
        surplus, depths, nodes = prefixes.memory.surplus[:, -1], tree.depths(), jnp.arange(len(draft_probs))
        passes = jnp.where(tree.valid, self.pass_chances(tree, surplus, draft_probs, prefixes.wanted), 0)
        rank = depths * len(nodes) - nodes

        def next_mass(node: Array) -> Float[Array, " V"]:
            newest = jax.tree.map(lambda x: x[node, -1], prefixes.memory)
            return self._modify(prefixes.wanted[node], newest, draft_probs[node], tree)

        return Odds(first_to_pass(passes.at[0].set(1), rank > rank[:, None]), next_mass)

    def _follow(
        self,
        tree: Tree,
        draft_probs: Float[Array, "N V"],
        target_probs: Float[Array, "N V"],
        memory: Modifications,
    ) -> _Prefixes:
        """Opens this round's modification, and carries all of them to each node."""
        opened = Modifications(
            jnp.append(memory.surplus[1:], 0), jnp.append(memory.remaining[1:], tree.depth)
        )

        def reach(node: Array, memories: Modifications) -> Modifications:
            parent = tree.parents[node]
            before = jax.tree.map(lambda x: x[parent], memories)
            after = self._after(tree.tokens[node], before, draft_probs[parent], target_probs[parent], tree)
            return jax.tree.map(lambda held, new: held.at[node].set(new), memories, after)

        size = len(draft_probs)
        memories = jax.lax.fori_loop(1, size, reach, jax.tree.map(lambda x: jnp.tile(x, (size, 1)), opened))
        stages = jax.vmap(self._stages, (0, 0, 0, None))(memories, draft_probs, target_probs, tree)
        return _Prefixes(memories, stages[:, -1])

    def _after(
        self, token: Array, memory: Modifications, proposed: Array, wanted: Array, tree: Tree
    ) -> Modifications:
        targets = self._stages(memory, proposed, wanted, tree)[:, token]
        surplus = memory.surplus + jnp.log(proposed[token]) - jnp.log(targets)
        # Nothing that follows a token which the target rules out can be accepted.
        surplus = jnp.where((targets > 0) & (memory.surplus < jnp.inf), surplus, jnp.inf)
        return Modifications(surplus, jnp.maximum(memory.remaining - 1, 0))

    def _stages(
        self, memory: Modifications, proposed: Array, wanted: Array, tree: Tree
    ) -> Float[Array, "L V"]:
        """The distribution that each modification starts from."""
        return jax.lax.scan(lambda p, each: (self._modify(p, each, proposed, tree), p), wanted, memory)[1]

    def _modify(self, wanted: Array, by: Modifications, proposed: Array, tree: Tree) -> Float[Array, " V"]:
        mass = or_else(self.unmatched(*_joint(wanted, proposed, by.surplus), tree.drafts), wanted)
        return jnp.where(by.remaining > 0, mass / mass.sum(), wanted)


def _joint(wanted: Array, proposed: Array, surplus: Array) -> tuple[Array, Array]:
    """The probabilities of the text with each next token, on a scale at which neither overflows."""
    return wanted * jnp.exp(-jnp.maximum(surplus, 0)), proposed * jnp.exp(jnp.minimum(surplus, 0))


gbv = GreedyBlock()
