"""Drafts with no weights, from what the target has said before and from long matches in the text."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from tts_jax import ops
from tts_jax.core.rows import gather_rows
from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import NO_TOKEN, Tree
from tts_jax.drafters import ngram
from tts_jax.drafters.base import Drafter, DraftRequest, Drawn, Proposal, Weights
from tts_jax.drafters.growth import Sources, TreeBuilder
from tts_jax.drafters.tables import CHOICES, ORDERS, Guesses, Tables

_CONTEXT = max(ORDERS)
_LONGEST_MATCH, _MATCHES, _LANES = 16, 8, 6

# These were fitted to SmolLM2-360M at temperature 0.7. A table that has seen a key n times takes
# trust * n / (n + doubt) of the probability that longer keys have left. A copy comes before them all, and
# its odds are a power of the length of its match.
_TRUST, _DOUBT = (0.59, 0.52, 0.45, 0.42), (1.5, 0.6, 2.1, 6.0)
_ODDS_OF_A_COPY, _POWER = 0.15, 1.4
# Even a greedy row teaches the runners-up, since they win in contexts that are nearly the same.
_COLDEST = 0.4


@dataclasses.dataclass(frozen=True)
class MemoryDrafter(Drafter):
    """Drafts the likeliest tree. It draws nothing, so a row's text depends on it only as on `ngram`."""

    @property
    def free_length(self) -> int:
        return 8

    def propose(
        self, weights: Weights, state: None, transcript: Transcript, request: DraftRequest
    ) -> tuple[None, Proposal]:
        return state, Proposal(recall(transcript, request)[0])


@dataclasses.dataclass(frozen=True)
class Memoriser:
    """Keeps the target's distribution at every node that it reads, rejected or not.

    Attributes:
        scope: "run" shares the tables' entries between all rows; "request" keeps each row's apart.
        learns: Whether it adds to the tables that it starts from.
    """

    scope: Literal["run", "request"] = "run"
    learns: bool = True

    def scopes(self, keys: Key[Array, " B"]) -> Array:
        """Of rows that begin with these keys."""
        own = jax.vmap(jax.random.bits)(keys) | 1
        return own if self.scope == "request" else jnp.zeros_like(own)

    def learn(
        self,
        tables: Tables,
        transcript: Transcript,
        tree: Tree,
        logits: Float[Array, "B N V"],
        path: Int[Array, "B L+1"],
        temperature: Float[Array, " B"],
        live: Bool[Array, " B"],
    ) -> Tables:
        """The `transcript` ends at the root of the `tree`."""
        best, tokens = ops.largest(logits, CHOICES)
        probs = jax.nn.softmax(best / jnp.maximum(temperature, _COLDEST)[:, None, None])
        nodes, latest = jnp.arange(tree.tokens.shape[1]), _latest(transcript)
        ancestors, depths = jnp.broadcast_to(nodes, tree.tokens.shape), tree.depths()
        contexts: list[Array] = []
        for back in range(_CONTEXT):
            in_text = gather_rows(latest, jnp.minimum(depths - back, 0) + _CONTEXT - 1)
            contexts.insert(0, jnp.where(back < depths, gather_rows(tree.tokens, ancestors), in_text))
            ancestors = gather_rows(tree.parents, ancestors)
        real = tree.valid & live[:, None] & jnp.isfinite(probs).all(-1)
        on_path = (path[..., None] == nodes).any(1)
        return tables.learn(jnp.stack(contexts, -1), Guesses(tokens, probs), real, on_path)


class _Copies(NamedTuple):
    """What followed the best earlier occurrences of a row's suffix, and how long each match is."""

    tokens: Int[Array, "B R L"]
    lengths: Int[Array, "B R"]

    @classmethod
    def of(cls, transcript: Transcript, length: int) -> Self:
        transcript = ngram.searched(transcript)
        matched, merit = jax.vmap(lambda row: ngram.matches(row, _LONGEST_MATCH))(transcript)
        starts = ops.largest(merit, _MATCHES)[1]
        copies = jax.vmap(jax.vmap(ngram.copied, (None, 0, None)), (0, 0, None))
        return cls(copies(transcript, starts, jnp.arange(length)), gather_rows(matched, starts))

    def after(self, paths: Int[Array, "B K L"], depth: Array) -> Guesses:
        """The next token of the best copy that each path has followed."""
        same = (self.tokens[:, None] == paths[:, :, None]) | (jnp.arange(paths.shape[-1]) >= depth)
        followed = same.all(-1) & (self.lengths[:, None] > 0)
        best = followed.argmax(-1)
        odds = _ODDS_OF_A_COPY * (gather_rows(self.lengths, best) + depth) ** _POWER * followed.any(-1)
        return Guesses(gather_rows(self.tokens[:, :, depth], best)[..., None], (odds / (1 + odds))[..., None])


def recall(transcript: Transcript, request: DraftRequest) -> tuple[Tree, Float[Array, " B"]]:
    """The likeliest tree of the shape's nodes and length, and how many of its tokens it expects accepted.

    A lane costs next to nothing, so it takes more than the shape has.
    """
    shape = request.shape._replace(
        drafts=max(request.shape.drafts, min(request.shape.nodes, _LANES)), min_gain=0
    )
    request = request._replace(shape=shape, sampled=None)
    copies, latest = _Copies.of(transcript, shape.length), _latest(transcript)

    def level(growth: TreeBuilder, _: Any) -> tuple[TreeBuilder, None]:
        paths, depth = growth.lanes.tokens, growth.depth
        guesses = copies.after(paths, depth)
        if request.tables:
            texts = jnp.concatenate([latest[:, None].repeat(shape.drafts, axis=1), paths], -1)
            contexts = jax.lax.dynamic_slice_in_dim(texts, depth, _CONTEXT, axis=2)
            guesses = _blended(guesses, *request.tables.recall(contexts))
        best = guesses.likeliest(shape.drafts)
        return growth.extend(Drawn(jnp.zeros(0), *best, samples=None), request), None

    growth, _ = ops.scan(level, TreeBuilder.blank(request), jnp.arange(shape.length))
    nothing: Any = None
    tree = growth.proposal(transcript.last_token(), Sources(nothing, None), request).tree
    promise = growth.levels.promise.reshape(len(latest), -1)
    return tree, jnp.maximum(ops.largest(promise, shape.nodes)[0], 0).sum(-1)


def _blended(copy: Guesses, recalled: Guesses, counts: Int[Array, "B K orders"]) -> Guesses:
    shares = jnp.array(_TRUST) * counts / (counts + jnp.array(_DOUBT))
    is_longer = jnp.tri(len(ORDERS), k=-1, dtype=bool).T
    left = (1 - copy.probs) * jnp.where(is_longer, 1 - shares[..., None, :], 1).prod(-1)
    weighted = Guesses(recalled.tokens, recalled.probs * (shares * left)[..., None])
    return jax.tree.map(lambda x, y: jnp.concatenate([x, y.reshape(*y.shape[:2], -1)], -1), copy, weighted)


def _latest(transcript: Transcript) -> Int[Array, "B W"]:
    """The tokens that a key may take from the text, with `NO_TOKEN` before its start."""
    places = transcript.lengths[:, None] + jnp.arange(-_CONTEXT, 0)
    return jnp.where(places < 0, NO_TOKEN, gather_rows(transcript.tokens, jnp.maximum(places, 0)))
