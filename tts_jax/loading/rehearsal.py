"""Tries a caller's drafter on shapes alone, before an engine depends on it."""

import dataclasses
import functools

import jax

from tts_jax.core.sampling import Sampling
from tts_jax.decoding.decoder import Decoder
from tts_jax.drafters.base import Proposal, Weights
from tts_jax.errors import InputError
from tts_jax.loading.pair import Pair
from tts_jax.models.cache import PAGE_SIZE

_ROWS = 2


def require_fitting_trees(pair: Pair) -> None:
    """A row has pages only for the tokens that a shape allows, so a deeper tree would corrupt the cache."""
    drafter = pair.objects.drafter_tensors
    if pair.drafter:
        drafter = pair.drafter.abstract_tensors(pair.dtype, pair.int8_drafter)
    weights = Weights(pair.target.abstract_tensors(pair.dtype, pair.int8_target), drafter)
    # Larger batches choose among the shapes of one row.
    for shape in pair.menu(rows=1).shapes:
        decoder = dataclasses.replace(pair.decoder, shape=shape, learner=None)
        proposal = jax.eval_shape(functools.partial(_first_proposal, decoder), weights)
        if not isinstance(proposal, Proposal):
            raise InputError(f"{pair.drafter_name} must return its state and a Proposal")
        tree = proposal.tree
        if tree.tokens.shape[:-1] != (_ROWS,):
            raise InputError(f"{pair.drafter_name} must propose one tree for each row")
        if tree.depth > shape.length or tree.tokens.shape[-1] > 1 + shape.nodes:
            raise InputError(
                f"{pair.drafter_name} proposed {tree.tokens.shape[-1] - 1} nodes to a depth of {tree.depth}, "
                f"where request.shape allows {shape.nodes} to a depth of {shape.length}"
            )


def _first_proposal(decoder: Decoder, weights: Weights) -> Proposal:
    state = decoder.empty(weights, jax.random.split(jax.random.key(0), _ROWS), Sampling(), PAGE_SIZE)
    return decoder.draft(weights, state)[1]
