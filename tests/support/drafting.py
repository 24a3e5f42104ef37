"""Compares a drafter with a reference whose `logits(text, path)` follow a text and a drafted path."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import tts_jax
from tests.drafters.test_model import spelled
from tests.support import reference
from tts_jax.verify import Verdict

PROMPTS = [list(range(10, 21)), [9, 8]]


def in_part(key, tree, draft_probs, target_probs):
    """Accepts any number of tokens, as a rule would seldom do for a random drafter."""
    return Verdict(tree.routes[-1, jax.random.randint(key, (), 1, tree.depth + 1)], jnp.int32(77))


def assert_same_logits(theirs, decoder, weights):
    """Over three rounds, as drafted and as replayed, in a row that samples and a row that ranks."""
    sampling = tts_jax.Sampling(np.array([1.0, 0]))
    state = decoder.init(weights, jax.random.key(1), *reference.padded(PROMPTS), sampling, capacity=64)
    rounds = []
    for _ in range(3):
        state, proposal = decoder.draft(weights, state)
        rounds.append(jax.device_get((state.transcript, proposal)))
        state, _, _ = decoder.verify(weights, state, proposal)
    assert len(PROMPTS[0]) + 6 < state.transcript.lengths[0] < len(PROMPTS[0]) + 15

    records = jax.tree.map(lambda *x: np.stack(x, 1), *(proposal.record for _, proposal in rounds))
    adapted = decoder.learner.attach(weights, state.adapter.served) if decoder.learner else weights
    replayed = jax.jit(decoder.drafter.replay)(adapted, state.drafter, records)
    for index, (transcript, proposal) in enumerate(rounds):
        for row, node in np.argwhere(proposal.tree.children().any(-1)):
            text = transcript.tokens[row, : transcript.lengths[row]].tolist()
            with torch.no_grad():
                expected = theirs.logits(text, [int(x) for x in spelled(proposal.tree, row, node)]).numpy()
            np.testing.assert_allclose(proposal.logits[row, node], expected, atol=1e-4)
            np.testing.assert_allclose(replayed[row, index, node], expected, atol=1e-4)
            if row == 0:
                drawn_from = proposal.distribution.probs[row, node]
                among = torch.tensor(np.where(drawn_from > 0, expected, -np.inf)).softmax(-1)
                np.testing.assert_allclose(drawn_from, among, atol=1e-4)
