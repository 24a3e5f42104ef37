"""Drafters and rules that the caller wrote, in the pure functions and in an engine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tts_jax
from tests.decoding.test_law import FILTERED, PENALISED, PROMPT, law, sampled, small
from tests.support import reference, tiny
from tts_jax import api, verify
from tts_jax.core.sampling import Distribution
from tts_jax.drafters.base import Shape
from tts_jax.verify.certain import as_drafts

full = pytest.mark.full
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "raw": True}


def always_seven(key, tree, draft_probs, target_probs):
    return verify.Verdict(0, 7)


def exact(key, tree, draft_probs, target_probs):
    return verify.spectr_gbv(key, tree, draft_probs, target_probs)


@dataclasses.dataclass(frozen=True)
class Worst(verify.TreeRule):
    def __call__(self, key, tree, target_probs, target_logits):
        return verify.Verdict(0, target_logits[0].argmin())


@dataclasses.dataclass(frozen=True)
class Matching(verify.TreeRule):
    def __call__(self, key, tree, target_probs, target_logits):
        return verify.match(key, tree, target_probs)


@dataclasses.dataclass(frozen=True)
class Counting(verify.RuleWithMemory):
    def blank(self, length):
        return jnp.int32(65)

    def __call__(self, key, tree, draft_probs, target_probs, memory):
        return verify.Verdict(0, memory), memory + 1


@dataclasses.dataclass(frozen=True)
class Fixed(tts_jax.Drafter):
    """It gives routes and no distribution."""

    drafts: tuple[tuple[int, ...], ...] = ((2, 5), (5, 2))

    def propose(self, weights, state, transcript, request):
        drafts = jnp.array(self.drafts)
        build = functools.partial(
            tts_jax.Tree.from_drafts,
            drafts=drafts,
            lengths=jnp.full(len(drafts), drafts.shape[1]),
            size=1 + drafts.size,
        )
        return state, tts_jax.Proposal(jax.vmap(build)(transcript.last_token()))


@dataclasses.dataclass(frozen=True)
class Table(tts_jax.TrainableDrafter):
    def propose(self, weights, state, transcript, request):
        table = weights.drafter["table"]
        proposal = tts_jax.propose_from_logits(transcript, request, lambda paths, at: table[paths[:, :, at]])
        return state, proposal._replace(record=proposal.tree.tokens)

    def replay(self, weights, state, records):
        return weights.drafter["table"][records]


@dataclasses.dataclass(frozen=True)
class Attentive(tts_jax.Drafter):
    """It guesses the next letter, but only if it has been shown the features of every token."""

    taps = (0,)

    def empty(self, weights, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def observe(self, weights, state, transcript, seen):
        real = jnp.arange(seen.features.shape[1]) < seen.counts[:, None]
        return state + (real & seen.features.any(-1)).sum(-1)

    def propose(self, weights, state, transcript, request):
        guess = jnp.where(state == transcript.lengths - 1, transcript.last_token() + 1, 0)
        return state, tts_jax.propose_guesses(transcript, request, guess[:, None, None])


def texts(drafter, sampling, tensors=None, rows=1, length=3, **options):
    model, target = reference.in_memory(small())
    decoder = tts_jax.decoder(model, drafter, drafts=2, draft_length=2, stride=1, **options)
    prompts, weights = reference.padded([PROMPT] * rows), tts_jax.Weights(target, tensors)
    return np.array(
        tts_jax.rollout(decoder, weights, jax.random.key(0), *prompts, sampling, max_tokens=length).tokens
    )


TABLE = {"table": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)}


@pytest.mark.parametrize(
    "drafter", [pytest.param(Table(), marks=full), tts_jax.NgramDrafter()], ids=["sampled", "guessed"]
)
def test_a_rule_is_called_for_rows_that_are_greedy_or_coupled(drafter):
    sampling = tts_jax.Sampling(np.array([0.0, 1.0, 1.0]), coupled=np.array([False, True, False]))
    assert (texts(drafter, sampling, TABLE, rows=3, rule=always_seven) == 7).all()


@full
def test_a_tree_rule_sees_the_logits_of_a_greedy_row():
    first = texts(Fixed(), tts_jax.Sampling(0.0), rule=Worst())[0, 0]
    assert first == reference.logits(small(), PROMPT)[-1].argmin()


@full
@pytest.mark.parametrize(
    ("drafter", "rule", "settings"),
    [
        (Fixed(), "spectr-gbv", PENALISED),
        (Fixed(), exact, PENALISED),
        (Table(), "spectr-gbv", FILTERED),
        (Table(), exact, {**PENALISED, "coupled": True}),
    ],
)
def test_own_parts_keep_the_distribution(drafter, rule, settings):
    drawn = texts(drafter, tts_jax.Sampling(**settings), TABLE, rows=30_000, rule=rule)
    assert reference.fit(drawn, law(small(), settings)) > 1e-3


@full
def test_an_exact_rule_keeps_the_distribution_on_the_drafters_shortlist():
    settings = {**PENALISED, "coupled": True}
    drawn = sampled(small(), small(noise=0.5), settings, 30_000, rule=exact, drafts=2, shortlist=3)
    assert reference.fit(drawn, law(small(), settings)) > 1e-3


@full
@pytest.mark.parametrize(("drafter", "rule"), [("ngram", Matching()), ("model", exact)])
def test_an_exact_rule_is_greedy_and_accepts_drafts_on_the_targets_shortlist(drafter, rule):
    built, prompt = tiny.reciting([1, 2, 3, 1]), [1, 2, 3, 1, 2]
    decoder, weights = reference.speculating(
        built, built if drafter == "model" else drafter, rule=rule, drafts=2, draft_length=3
    )
    sampling = tts_jax.Sampling(0.0, top_k=5).shortlisted()
    out = tts_jax.rollout(decoder, weights, jax.random.key(0), [prompt], [5], sampling, max_tokens=8)
    assert (out.tokens[0].tolist(), out.rounds[0]) == ([3, 1, 2, 3, 1, 2, 3, 1], 2)


def test_a_ranked_tree_becomes_its_first_path():
    @jax.jit
    def run():
        tree = tts_jax.Tree.from_drafts(jnp.int32(0), jnp.array([[1, 2, 0], [3, 3, 3]]), jnp.array([2, 3]), 7)
        return as_drafts(dataclasses.replace(tree, routes=None), None, Distribution(jnp.ones((7, 4))), True)

    tree, proposed = jax.device_get(run())
    assert (tree.routes.tolist(), np.flatnonzero(tree.valid).tolist()) == ([[0, 1, 3, 0]], [0, 1, 3])
    assert np.argwhere(proposed.probs).tolist() == [[0, 1], [1, 2]]


def test_guesses_are_cut_to_the_shape_and_the_vocabulary():
    request = tts_jax.DraftRequest(Shape(drafts=3, length=3, nodes=5), 10, 0, np.ones(1, bool), None, None)
    transcript = tts_jax.Transcript(*map(jnp.array, ([[9]], [1], [1])))
    propose = functools.partial(tts_jax.propose_guesses, transcript, request)
    tree = jax.jit(propose)(np.array([[[1, 2, 3, 4], [5, 10, 5, 5], [6, 7, 8, 8], [0, 0, 0, 0]]])).tree
    assert (tree.depth, tree.tokens[tree.valid].tolist()) == (3, [9, 1, 5, 6, 2, 3])
    with pytest.raises(tts_jax.InputError, match=r"\[rows, K, L\]"):
        propose(np.ones((1, 3), int))


@pytest.mark.estimates
def test_an_engine_obeys_a_rule_where_it_would_decode_plainly(target):
    engine = tts_jax.load(target, drafter="ngram", verify=Worst(), batch_size=1)
    result = engine.generate("ab", **GREEDY)
    logits = reference.logits(tiny.model(), [*b"ab", *result.token_ids])[1:-1]
    assert (result.token_ids, result.stats.plain_rounds) == (logits.argmin(-1).tolist(), 0)
    assert (engine.pair.has_own_rule, result.settings["verify"]) == (True, "Worst (in memory)")
    assert engine.replace(drafts=1).decoder.rule == Worst()
    for built_in in ("token", verify.token):
        changed = engine.replace(verify=built_in)
        assert (changed.pair.has_own_rule, changed.options.verify) == (False, "token")


@full
def test_an_engine_carries_a_rules_memory(target):
    engine = tts_jax.load(target, drafter="ngram", verify=Counting(), batch_size=1)
    assert engine.generate("ab", **GREEDY).text == "ABCDEFGH"


@full
def test_an_engine_keeps_a_drafters_state_and_shows_it_features(tmp_path):
    folder = tiny.save(tiny.reciting([*b"abcdefghijk"]), tmp_path)
    result = tts_jax.load(folder, drafter=Attentive(), drafts=1, draft_length=2).generate("abc", **GREEDY)
    assert (result.text, result.stats.round_sizes) == ("defghijk", [2] * 4)


@full
def test_an_engine_trains_a_drafter_of_the_callers(tmp_path):
    folder = tiny.save(tiny.reciting([*b"abcdea"]), tmp_path)
    drafter = Table(), {"table": np.zeros((256, 256), np.float32)}
    engine = tts_jax.load(folder, drafter=drafter, adapt="on", learning_rate=1.0, drafts=1, draft_length=3)
    first, second = (engine.generate("a", **{**GREEDY, "max_tokens": 40}) for _ in range(2))
    assert first.text == second.text == "bcdea" * 8
    assert first.stats.acceptance_length < second.stats.acceptance_length == 4
    with pytest.raises(tts_jax.InputError, match="no files"):
        engine.save_adapter(tmp_path / "adapter")


@full
def test_a_network_in_memory_drafts_as_it_does_by_name(target, drafter):
    by_name = tts_jax.load(target, drafter=drafter, drafts=2, draft_length=2, adapt="off")
    for given in (
        tts_jax.load_model(drafter, "float32"),
        tts_jax.load_drafter(drafter, by_name.decoder.target, "float32"),
    ):
        engine = by_name.replace(drafter=given)
        assert engine.decoder == by_name.decoder
        jax.tree.map(np.testing.assert_allclose, engine.weights.drafter, by_name.weights.drafter)
    reference.assert_greedy(tiny.model(), b"ab", engine.generate("ab", **GREEDY).token_ids)


def test_no_program_with_the_callers_code_is_stored_under_our_key(target, monkeypatch):
    stores = []
    monkeypatch.setattr(api, "Executables", stores.append)
    engine = tts_jax.load(target, drafter="ngram")
    assert len(stores) == 1
    engine.replace(verify=exact)
    engine.replace(drafter=Fixed(), drafts=2, draft_length=2)
    engine.replace(model=(engine.decoder.target, engine.weights.target))
    monkeypatch.setitem(verify.RULES, "token", exact)
    engine.replace(verify="token")
    assert len(stores) == 1


class Duck:
    def propose(self, weights, state, transcript, request):
        return state, None


@dataclasses.dataclass
class Mutable(tts_jax.Drafter):
    propose = Duck.propose


@dataclasses.dataclass(frozen=True)
class Deep(Fixed):
    taps = (3,)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"drafter": Duck()}, "subclass of tts_jax.Drafter"),
        ({"drafter": Fixed}, "an instance"),
        ({"drafter": Mutable()}, "frozen dataclass"),
        ({"drafter": Table()}, r"as \(drafter, tensors\)"),
        ({"drafter": (Table(), TABLE), "lora_rank": 4}, "trains in full"),
        ({"drafter": Deep()}, "from 0 to 2"),
        ({"drafter": Fixed(), "adapt": "on"}, "'Fixed' has no weights"),
        ({"drafter": Fixed(), "drafter_window": 4}, "build it with them"),
        ({"drafter": Fixed(), "drafts": 4, "draft_length": 1}, "allows 4 to a depth of 1"),
        ({"drafter": Fixed(), "drafts": 1, "draft_length": 2}, "proposed 4 nodes"),
        ({"drafter": "none", "verify": exact}, "no drafts for your rule"),
        ({"verify": Worst}, "callable instance"),
    ],
)
def test_parts_that_cannot_work_are_refused(options, cause, target):
    with pytest.raises(tts_jax.InputError, match=cause):
        tts_jax.load(target, **options)


def test_a_rule_must_return_a_verdict():
    with pytest.raises(tts_jax.InputError, match="must return a Verdict"):
        texts(Fixed(), tts_jax.Sampling(), rule=lambda key, tree, q, p: (0, p.argmax(-1)))
