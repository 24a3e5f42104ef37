"""The two short ways in which a drafter can build its `Proposal`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tts_jax.core.transcript import Transcript
from tts_jax.core.tree import Tree
from tts_jax.drafters.base import DraftRequest, Proposal
from tts_jax.drafters.growth import TreeBuilder
from tts_jax.drafters.neural import grow_tree
from tts_jax.errors import InputError


def propose_guesses(
    transcript: Transcript,
    request: DraftRequest,
    drafts: Int[Array, "B K L"],
    lengths: Int[Array, "B K"] | None = None,
) -> Proposal:
    """Proposes drafts that were chosen in any way at all, the best first.

    A draft ends at its length, or before an id outside the vocabulary. What the shape has no room for is cut.
    """
    shape, rows = request.shape, len(request.live)
    if drafts.ndim != 3 or len(drafts) != rows or 0 in drafts.shape:
        raise InputError(f"drafts must have the shape [rows, K, L] with {rows} rows, not {drafts.shape}")
    drafts = drafts[:, : shape.drafts, : shape.length]
    known = ((drafts >= 0) & (drafts < request.vocabulary)).cumprod(-1).sum(-1)
    lengths = known if lengths is None else jnp.clip(lengths[:, : shape.drafts], 0, known)
    lengths = jnp.clip(shape.nodes - (lengths.cumsum(-1) - lengths), 0, lengths)
    build = functools.partial(Tree.from_drafts, size=1 + min(shape.nodes, drafts[0].size))
    return Proposal(
        dataclasses.replace(jax.vmap(build)(transcript.last_token(), drafts, lengths), routes=None)
    )


def propose_from_logits(
    transcript: Transcript,
    request: DraftRequest,
    next_logits: Callable[[Int[Array, "B K 1+L"], Int[Array, ""]], Float[Array, "B K V"]],
) -> Proposal:
    """Grows a tree a level at a time, under each row's sampling settings.

    `next_logits(paths, depth)` gives the logits after each of K paths. A path begins with the root, so
    `paths[:, :, depth]` is its last token. After its end it holds -1.
    """
    root = transcript.last_token()

    def after(_: None, growth: TreeBuilder) -> tuple[None, Array]:
        roots = jnp.broadcast_to(root[:, None, None], (len(root), request.shape.drafts, 1))
        logits = next_logits(jnp.concatenate([roots, growth.lanes.tokens], axis=-1), growth.depth)
        if logits.shape[:-1] != roots.shape[:2]:
            raise InputError(f"logits must have the shape {(*roots.shape[:2], 'V')}, not {logits.shape}")
        return None, logits.astype(jnp.float32)

    _, growth, sources = grow_tree(after(None, TreeBuilder.blank(request))[1][:, 0], after, None, request)
    return growth.proposal(root, sources, request)
