"""SpecTr-GBV as its authors published it. It is NOT exact for K > 1, and is here only for comparison."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from tts_jax.core.tree import Tree
from tts_jax.verify.base import ratio
from tts_jax.verify.greedy_block import GreedyBlock


@dataclasses.dataclass(frozen=True)
class Published(GreedyBlock):
    """At K = 1 this is `gbv`. Give it a blank memory in each round to leave out the modification."""

    def unmatched(self, wanted: Array, drafted: Array, drafts: int) -> Array:
        return wanted * (1 - ratio(drafted, wanted)) ** drafts

    def pass_chances(
        self,
        tree: Tree,
        surplus: Float[Array, " N"],
        proposed: Float[Array, "N V"],
        wanted: Float[Array, "N V"],
    ) -> Float[Array, " N"]:
        steps = proposed[tree.parents, tree.tokens].at[0].set(1)
        q = jnp.where(tree.ancestry(), steps, 1).prod(-1)
        p = q * jnp.exp(-surplus)
        here = self.unmatched(p, q, tree.drafts)
        below = self.unmatched(p[:, None] * wanted, q[:, None] * proposed, tree.drafts).sum(-1)
        drafted = -jnp.expm1(tree.drafts * jnp.log1p(-q))
        room = drafted - p + below
        inner = jnp.where(room > 1e-6 * drafted, ratio(below - here, room), 1)
        return jnp.where(tree.depths() == tree.depth, ratio(p - here, drafted), inner)


published = Published()
