import itertools

import jax
import numpy as np
import pytest

import tts_jax
from tests.support import reference, tiny

PROMPTS = [[1, 2, 3, 4, 5], [9]]


def spelled(tree, row, node):
    return [*spelled(tree, row, tree.parents[row, node]), tree.tokens[row, node]] if node else []


@pytest.mark.parametrize("shape", [{}, {"nodes": 6, "min_gain": 0.2}], ids=["fixed", "budgeted"])
def test_draft_and_replay_logits_are_those_of_transformers(shape):
    small = tiny.model(noise=0.15)
    decoder, weights = reference.speculating(
        tiny.model(), small, drafts=3, draft_length=4, learner=tts_jax.Learner(), **shape
    )
    state = decoder.init(
        weights, jax.random.key(0), *reference.padded(PROMPTS), tts_jax.Sampling(np.array([0.7, 0]))
    )
    draft, verify = decoder.draft, decoder.verify

    rounds, counts = [], set()
    for _ in range(5):
        state, proposal = draft(weights, state)
        rounds.append(jax.device_get((state.transcript, proposal)))
        state, info, _ = verify(weights, state, proposal)
        counts |= set(info.counts.tolist())
    assert len(counts) > 2, "the rounds should accept different amounts"

    records = jax.tree.map(lambda *x: np.stack(x, 1), *(proposal.record for _, proposal in rounds))
    replayed = jax.jit(decoder.drafter.replay)(weights, state.drafter, records)
    for index, (transcript, proposal) in enumerate(rounds):
        for row, node in np.argwhere(proposal.tree.children().any(-1)):
            text = [*transcript.tokens[row, : transcript.lengths[row]], *spelled(proposal.tree, row, node)]
            expected = reference.logits(small, text)[-1]
            np.testing.assert_allclose(proposal.logits[row, node], expected, atol=1e-4)
            np.testing.assert_allclose(replayed[row, index, node], expected, atol=1e-4)


def first_tree(logits, **shape):
    model = tiny.bigram(np.tile(logits, (len(logits), 1)))
    decoder, weights = reference.speculating(model, model, **shape)
    state = decoder.init(weights, jax.random.key(0), [[0]], [1], tts_jax.Sampling(0.0), capacity=64)
    tree = jax.device_get(decoder.draft(weights, state)[1].tree)
    return [spelled(tree, 0, node) for node in np.flatnonzero(tree.valid[0])]


def test_a_budget_goes_to_length_on_easy_text_and_to_width_on_hard_text():
    shape = {"drafts": 3, "draft_length": 6, "nodes": 6, "min_gain": 0.25}
    assert first_tree(np.log([0.997, 0.001, 0.001, 0.001]), **shape) == [[0] * n for n in range(7)]
    hard = first_tree(np.log([0.2, 0.45, 0.3, 0.05]), **shape)
    assert [path for path in hard if len(path) == 1] == [[1], [2], [0]]
    assert max(map(len, hard)) == 2


def test_a_ranked_tree_holds_the_most_likely_paths():
    model = tiny.bigram(np.zeros((4, 4)))
    decoder, weights = reference.speculating(model, model, drafts=9, draft_length=4, nodes=9)
    for seed in range(10):
        table = np.random.default_rng(seed).dirichlet(np.full(4, 0.5), 4)
        weights = weights._replace(drafter=reference.in_memory(tiny.bigram(np.log(table)))[1])
        state = decoder.init(weights, jax.random.key(0), [[0]], [1], tts_jax.Sampling(0.0), capacity=64)
        tree = jax.device_get(decoder.draft(weights, state)[1].tree)

        paths = [path for size in range(1, 5) for path in itertools.product(range(4), repeat=size)]
        chances = {path: table[(0, *path[:-1]), path].prod() for path in paths}
        ours = sorted(chances[tuple(spelled(tree, 0, node))] for node in range(1, 10))
        np.testing.assert_allclose(ours, sorted(chances.values())[-9:], rtol=1e-5)
