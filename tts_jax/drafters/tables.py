"""What the target has said after each short run of tokens, in hash tables of a fixed size."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tts_jax import ops
from tts_jax.core.tree import NO_TOKEN

ORDERS = (1, 2, 3, 5)
"""Each table is keyed by so many of the latest tokens."""

SLOTS = 2**17
CHOICES = 8

# An entry is the mean of its first few distributions, and then a fading one.
_LEAST_WEIGHT = 0.2
# Writes to different slots that share a claim wait for another round, which is rare.
_CLAIMS = 2**15


class Guesses(NamedTuple):
    """A token may be listed more than once, and its probabilities then add up."""

    tokens: Int[Array, "... C"]
    probs: Float[Array, "... C"]

    def likeliest(self, count: int) -> Self:
        same = self.tokens[..., None] == self.tokens[..., None, :]
        is_repeat = (same & jnp.tri(same.shape[-1], k=-1, dtype=bool)).any(-1)
        totals = jnp.where(is_repeat, 0, jnp.where(same, self.probs[..., None, :], 0).sum(-1))
        probs, places = ops.largest(totals, count)
        return type(self)(jnp.take_along_axis(self.tokens, places, -1, mode="clip"), probs)


class Tables(NamedTuple):
    """One table for each order. A new key takes its slot from whichever had it.

    Attributes:
        slots: Each holds a key, a count, and then tokens and the bits of their probabilities.
        scopes: Rows share entries only with rows of the same scope. That of everyone is 0.
    """

    slots: UInt32[Array, "1 orders SLOTS 2+2*C"]
    scopes: UInt32[ArrayLike, " B"]

    @staticmethod
    def blank_slots() -> UInt32[Array, "1 orders SLOTS 2+2*C"]:
        return jnp.zeros((1, len(ORDERS), SLOTS, 2 + 2 * CHOICES), jnp.uint32)

    @staticmethod
    def shared[Slots](slots: Slots) -> Slots:
        """With no entry of any other scope than 0."""
        return slots * (slots[..., :1] % 2 == 0)  # type: ignore[index]

    def recall(self, contexts: Int[Array, "B N W"]) -> tuple[Guesses, Int[Array, "B N orders"]]:
        """For each context and order, the mean distribution after it, and how often it has been seen."""
        return self._read(*self._keys(contexts))

    def learn(
        self,
        contexts: Int[Array, "B N W"],
        said: Guesses,
        real: Bool[Array, "B N"],
        urgent: Bool[Array, "B N"],
    ) -> Self:
        """Of several `real` contexts with one key, one is learned from, and an `urgent` one if any is."""
        keys, places = self._keys(contexts)
        held, counts = self._read(keys, places)
        weight = jnp.maximum(1 / (counts + 1), _LEAST_WEIGHT)[..., None]
        tokens = jnp.broadcast_to(said.tokens[:, :, None], (*keys.shape, said.tokens.shape[-1]))
        mixed = Guesses(
            jnp.concatenate([held.tokens, tokens], -1),
            jnp.concatenate([held.probs * (1 - weight), said.probs[:, :, None] * weight], -1),
        ).likeliest(CHOICES)
        parts = (keys[..., None], jnp.minimum(counts + 1, 2**20)[..., None], *mixed)
        entries = jnp.concatenate([jax.lax.bitcast_convert_type(x, jnp.uint32) for x in parts], -1)

        # A GPU settles two writes to one slot by chance, and a seed would then not repeat.
        orders, numbers = jnp.arange(len(ORDERS)), jnp.arange(real.size).reshape(real.shape)
        ranks = jnp.where(real, 1 + numbers + urgent * real.size, 0)[..., None]
        claims = jnp.zeros((len(ORDERS), _CLAIMS), jnp.int32).at[orders, places % _CLAIMS].max(ranks)
        wins = real[..., None] & (claims[orders, places % _CLAIMS] == ranks)
        slots = self.slots.at[0, orders, jnp.where(wins, places, SLOTS)].set(entries, mode="drop")
        return self._replace(slots=slots)

    def _keys(
        self, contexts: Int[Array, "B N W"]
    ) -> tuple[UInt32[Array, "B N orders"], Int[Array, "B N orders"]]:
        """A key's lowest bit says whether its scope is not everyone's. Contexts end with the latest token."""
        scopes = jnp.asarray(self.scopes)[:, None]
        hashes = [_scrambled(scopes + 1)]
        for back in range(1, max(ORDERS) + 1):
            hashes.append(_scrambled(hashes[-1] + contexts[..., -back].astype(jnp.uint32)))
        own = jnp.stack([hashes[order] for order in ORDERS], -1)
        return own >> 1 << 1 | (scopes[..., None] > 0), (_scrambled(own) % SLOTS).astype(jnp.int32)

    def _read(self, keys: Array, places: Array) -> tuple[Guesses, Int[Array, "B N orders"]]:
        entries = self.slots[0, jnp.arange(len(ORDERS)), places]
        entries = jnp.where(entries[..., :1] == keys[..., None], entries, 0)
        probs = jax.lax.bitcast_convert_type(entries[..., 2 + CHOICES :], jnp.float32)
        tokens = jnp.where(probs > 0, entries[..., 2 : 2 + CHOICES].astype(jnp.int32), NO_TOKEN)
        return Guesses(tokens, probs), entries[..., 1].astype(jnp.int32)


def _scrambled(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which each bit depends on all, with the multipliers of MurmurHash3."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * jnp.uint32(multiplier)
    return bits ^ bits >> 16
