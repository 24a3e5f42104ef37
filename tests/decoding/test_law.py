"""Sampled text through the whole engine, against the target's enumerated law."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax
from tests.support import reference, tiny

PROMPT = [2, 5, 2]
FILTERED = {"temperature": 1.3, "top_k": 6, "top_p": 0.95, "min_p": 0.03, "repetition_penalty": 1.4}
PENALISED = {"temperature": 2.0, "repetition_penalty": 1.5, "presence_penalty": 1.0}
SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


def small(**options):
    return tiny.model(**SIZES, bos_token_id=None, eos_token_id=None, **options)


def sampled(target, drafter, settings, samples=100_000, length=3, **options):
    decoder, weights = reference.speculating(target, drafter, **{"stride": 1, "draft_length": 2, **options})
    tokens, lengths = reference.padded([PROMPT] * (samples // 10))
    texts, adapter = [], None
    for key in jax.random.split(jax.random.key(0), 10):
        result = tts_jax.rollout(
            decoder,
            weights,
            key,
            tokens,
            lengths,
            tts_jax.Sampling(**settings).shortlisted(),
            max_tokens=length,
            adapter=adapter,
        )
        texts.append(result.tokens)
        adapter = result.adapter
    return np.concatenate(texts)


def law(target, settings):
    def next_probs(output):
        return reference.processed(reference.logits(target, PROMPT + output)[-1], PROMPT, output, settings)

    return reference.enumerated_law(next_probs, target.config.vocab_size, 3)


SHAPES = {
    "one": {"drafts": 1},
    "three": {"drafts": 3},
    "budgeted": {"drafts": 3, "draft_length": 3, "nodes": 4, "min_gain": 0.6},
    "shortlisted": {"drafts": 3, "draft_length": 3, "nodes": 5, "min_gain": 0.3, "shortlist": 3},
}
RULES = ["spectr-gbv", "balanced", "coupled", "token", "spectr"]
QUICK = [
    ("spectr-gbv", "shortlisted", "penalised"),
    ("spectr-gbv", "budgeted", "filtered"),
    ("coupled", "three", "penalised"),
]


@pytest.mark.parametrize(
    ("rule", "shape", "settings"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.full)
        for case in itertools.product(RULES, SHAPES, ["filtered", "penalised"])
    ],
)
def test_each_rule_is_exact(rule, shape, settings):
    settings = {"filtered": FILTERED, "penalised": PENALISED}[settings]
    texts = sampled(small(), small(noise=0.5), settings, rule=rule, **SHAPES[shape])
    assert reference.fit(texts, law(small(), settings)) > 1e-3


def test_gbv_is_exact():
    texts = sampled(small(), small(noise=0.5), FILTERED, rule="gbv", draft_length=3)
    assert reference.fit(texts, law(small(), FILTERED)) > 1e-3


@pytest.mark.parametrize(
    ("rule", "drafts"),
    [("spectr-gbv", 3), ("coupled", 2), ("gbv", 1)],
)
@pytest.mark.full
def test_verifying_on_shortlists_is_exact(rule, drafts):
    # The drafter's four tokens often lie outside the target's, and now and then outside its shortlist.
    target, drafter = 2 * np.random.default_rng(0).standard_normal((2, 100, 100))
    drafter[:, :70] = target[:, :70]
    settings = {"temperature": 2.0, "top_k": 4}
    texts = sampled(tiny.bigram(target), tiny.bigram(drafter), settings, 20_000, rule=rule, drafts=drafts)
    table = np.array([reference.processed(row, [0], [], settings) for row in target])
    assert reference.fit(texts, np.einsum("a,ab,bc->abc", table[PROMPT[-1]], table, table)) > 1e-3


@pytest.mark.parametrize("drafter", ["ngram", "none"])
def test_weightless_drafters_are_exact(drafter):
    assert reference.fit(sampled(small(), drafter, PENALISED, drafts=2), law(small(), PENALISED)) > 1e-3


@pytest.mark.parametrize("learning_rate", [0.05, pytest.param(1000.0, marks=pytest.mark.full)])
def test_updating_every_round_is_exact(learning_rate):
    learner = tts_jax.Learner(tts_jax.clipped_adam(learning_rate), tts_jax.LoRA(rank=2))
    texts = sampled(small(), small(noise=0.5), FILTERED, drafts=2, learner=learner)
    assert reference.fit(texts, law(small(), FILTERED)) > 1e-3


@pytest.mark.full
def test_bfloat16_logits_near_30():
    # These are exact in bfloat16, whose spacing at 30 is 1/8.
    target, drafter = map(tiny.bigram, 30 + np.random.default_rng(0).integers(-12, 12, (2, 8, 8)) / 8)
    texts = sampled(target, drafter, {"temperature": 0.7}, drafts=2, dtype=jnp.bfloat16)
    assert reference.fit(texts, law(target, {"temperature": 0.7})) > 1e-3


@pytest.mark.full
def test_a_slightly_biased_rule_is_caught():
    def lenient(key, tree, draft_probs, target_probs):
        return tts_jax.verify.token(key, tree, 0.9 * draft_probs, target_probs)

    texts = sampled(small(), small(noise=0.5), PENALISED, rule=lenient)
    assert reference.fit(texts, law(small(), PENALISED)) < 1e-9


@pytest.mark.full
def test_filters_hold_at_every_position_of_a_block():
    target = tiny.bigram(np.log(np.tile([0.5, 0.3, 0.15, 0.05, 1e-30, 1e-30], (6, 1))))
    drafter = tiny.bigram(np.log(np.tile([0.3, 0.35, 0.3, 0.05, 1e-30, 1e-30], (6, 1))))
    texts = sampled(target, drafter, {"temperature": 0.5, "top_p": 0.9}, length=5, drafts=2, draft_length=4)
    assert set(np.unique(texts)) == {0, 1}
    np.testing.assert_allclose((texts == 0).mean(0), 0.735, atol=0.005)


@pytest.mark.parametrize("fault", ["disjoint", "nan"])
@pytest.mark.full
def test_a_broken_drafter_leaves_the_law(fault):
    logits = np.random.default_rng(0).standard_normal((8, 8)) - 1e4 * (np.arange(8) >= 4)
    target = tiny.bigram(logits)
    drafter = tiny.bigram(logits[:, ::-1].copy() * (np.nan if fault == "nan" else 1))
    texts = sampled(target, drafter, {"temperature": 1.0}, drafts=2)
    assert reference.fit(texts, law(target, {})) > 1e-3
