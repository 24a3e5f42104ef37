"""The memory's tables against a dictionary, and its trees against a search of all paths."""

import collections
import heapq

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import GREEDY, assert_greedy, finish, submit
from tts_jax.core.transcript import Transcript
from tts_jax.drafters import memory
from tts_jax.drafters.base import DraftRequest, Shape
from tts_jax.drafters.tables import ORDERS, Guesses, Tables

VOCABULARY, CAPACITY = 6, 64


class Dictionary:
    """With so few tokens, an entry never has to drop one."""

    def __init__(self):
        self.means, self.counts = collections.defaultdict(float), collections.Counter()

    def learn(self, text, probs):
        for key in (tuple(([-1] * 5 + text)[-order:]) for order in ORDERS):
            self.counts[key] += 1
            weight = max(1 / self.counts[key], 0.2)
            self.means[key] = (1 - weight) * self.means[key] + weight * probs

    def after(self, text, path):
        """The blend that the manual describes, from the shortest key up."""
        probs = np.zeros(VOCABULARY)
        for order, trust, doubt in zip(ORDERS, memory._TRUST, memory._DOUBT, strict=True):
            key = tuple(([-1] * 5 + text + path)[-order:])
            share = trust * self.counts[key] / (self.counts[key] + doubt)
            probs = (1 - share) * probs + share * self.means[key]
        matches = [
            (length, start)
            for start in range(1, len(text))
            if (
                length := max(
                    n for n in range(min(start, 16) + 1) if text[start - n : start] == text[len(text) - n :]
                )
            )
        ]
        for length, start in sorted(matches, reverse=True)[:8]:
            *copy, token = (text[start:] * 9)[: len(path) + 1]
            if copy == path:
                odds = 0.15 * (length + len(path)) ** 1.4
                return (probs + odds * (np.arange(VOCABULARY) == token)) / (1 + odds)
        return probs


def transcript_of(text):
    return Transcript(
        jnp.array([text + [0] * (CAPACITY - len(text))]), jnp.array([len(text)]), jnp.array([1])
    )


def blank(scope=0):
    return Tables(Tables.blank_slots(), jnp.array([scope], jnp.uint32))


@jax.jit
def recalled(transcript, tables):
    request = DraftRequest(Shape(1, 4, 5), VOCABULARY, 0.0, jnp.array([True]), None, None, tables)
    return memory.recall(transcript, request)


@jax.jit(donate_argnums=0)
def learned(tables, transcript, tree, logits):
    one = jnp.ones(1)
    return memory.Memoriser().learn(tables, transcript, tree, logits, jnp.zeros((1, 1), int), one, one > 0)


def paths_of(tree):
    tokens, parents, valid = (x[0].tolist() for x in (tree.tokens, tree.parents, tree.valid))
    paths = [[]]
    for node in range(1, sum(valid)):
        paths.append([*paths[parents[node]], tokens[node]])
    return paths


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 10_000))
def test_its_tree_is_the_likeliest_under_what_it_learned_at_every_node(seed):
    rng, tables, known = np.random.default_rng(seed), blank(), Dictionary()
    text = rng.integers(VOCABULARY, size=2).tolist()
    for _ in range(25):
        # The nodes have different tokens, so that no two have one key.
        tokens = [text[-1], *rng.permutation([x for x in range(VOCABULARY) if x != text[-1]])[:3].tolist()]
        tree = tts_jax.Tree(
            jnp.array([tokens]), jnp.array([[0, 0, 0, 2]]), jnp.ones((1, 4), bool), None, 2, 2
        )
        logits = 2 * rng.normal(size=(1, 4, VOCABULARY)).astype(np.float32)
        tables = learned(tables, transcript_of(text), tree, logits)
        for path, probs in zip(paths_of(tree), np.array(jax.nn.softmax(logits[0])), strict=True):
            known.learn(text + path, probs)
        text += rng.integers(3, size=2).tolist()

    frontier, best = [(-1.0, [])], []
    while len(best) < 6:
        best.append(heapq.heappop(frontier))
        mass, path = best[-1]
        for token, prob in enumerate(known.after(text, path) if len(path) < 4 else ()):
            heapq.heappush(frontier, (mass * prob, [*path, token]))
    tree, expected = recalled(transcript_of(text), tables)
    assert sorted(paths_of(tree)) == sorted(path for _, path in best)
    assert expected[0] == pytest.approx(-sum(mass for mass, _ in best[1:]), rel=1e-3)


def test_a_scope_has_its_own_entries_and_the_accepted_node_wins_a_key():
    contexts, said = jnp.ones((1, 2, 5), int), Guesses(jnp.array([[[3], [4]]]), jnp.ones((1, 2, 1)))
    tables = jax.jit(Tables.learn)(
        blank(7), contexts, said, jnp.ones((1, 2), bool), jnp.array([[True, False]])
    )
    guesses, counts = jax.jit(Tables.recall)(tables, contexts)
    assert (np.unique(guesses.tokens[..., 0]).tolist(), np.unique(counts).tolist()) == ([3], [1])
    for other in (0, 8):
        assert not jax.jit(Tables.recall)(tables._replace(scopes=blank(other).scopes), contexts)[1].any()
    assert not Tables.shared(np.array(tables.slots)).any()


@pytest.fixture(scope="module")
def engine(target):
    return tts_jax.load(target, drafts=1, draft_length=5, batch_size=1)


def rounds(engine, **options):
    (result,) = finish(engine, submit(engine, "hi", max_tokens=60, **options))
    assert_greedy(["hi"], [result])
    return result.stats.rounds


def test_auto_takes_it_and_it_lasts_until_the_engine_forgets(engine):
    engine.forget()
    first, second = rounds(engine), rounds(engine)
    assert (engine.drafter_name, second < first / 2) == ("memory", True)
    assert engine.generate("hi", raw=True, max_tokens=60, seed=0, **GREEDY).stats.rounds == first
    engine.forget()
    assert rounds(engine) == first


def test_a_salted_request_neither_teaches_nor_uses_it_and_is_not_saved(engine, tmp_path):
    engine.forget()
    alone = rounds(engine, salt="s")
    engine.save_adapter(tmp_path / "nothing")
    assert (tmp_path / "nothing" / "memory.safetensors").stat().st_size < 500
    assert [rounds(engine), rounds(engine, salt="s")] == [alone, alone]


@pytest.mark.full
def test_it_is_saved_and_loaded_and_can_stay_as_it_was(engine, drafter, tmp_path):
    engine.forget()
    first = rounds(engine)
    engine.save_adapter(folder := tmp_path / "saved")
    assert rounds(engine.replace(adapter=folder)) == rounds(engine) < first / 2
    frozen = engine.replace(adapter=folder, adapt="off")
    assert rounds(frozen) == rounds(frozen) < first / 2
    with pytest.raises(tts_jax.CheckpointError, match="File exists"):
        engine.save_adapter(folder)
    with pytest.raises(tts_jax.CheckpointError, match="give --drafter memory"):
        engine.replace(adapter=folder, drafter=drafter)
    (file := folder / "memory.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(tts_jax.CheckpointError, match="damaged"):
        engine.replace(adapter=folder)


@pytest.mark.full
def test_under_the_scope_request_it_lasts_for_a_conversation(engine):
    apart = engine.replace(adapt_scope="request")
    assert rounds(apart) == rounds(apart)
    chat = apart.chat(max_tokens=5, **GREEDY)
    scopes = [chat.send("a") and chat._legacy.scope for _ in range(2)]
    assert scopes[0] == scopes[1] > 0


@pytest.mark.full
@pytest.mark.parametrize("joined", [False, True])
def test_samples_keep_the_target_s_distribution_as_it_learns(joined):
    logits = 2.5 * np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    target, options = (
        tiny.bigram(logits),
        {"memoriser": tts_jax.Memoriser(), "drafts": 2, "draft_length": 2, "stride": 1},
    )
    decoder, weights = reference.speculating(target, tiny.bigram(logits.T), **options)
    if not joined:
        decoder = tts_jax.decoder(decoder.target, tts_jax.MemoryDrafter(), **options)
    # Prompts that repeat themselves to different degrees make the memory confident in some rows only.
    prompts = np.where(np.arange(12) < np.arange(3000)[:, None] % 12, 3, 0)
    prompts[:, -1], lengths = 0, np.full(len(prompts), 12)
    out = tts_jax.rollout(
        decoder, weights, jax.random.key(0), prompts, lengths, tts_jax.Sampling(), max_tokens=4
    )
    probs = np.array(jax.nn.softmax(logits), np.float64)
    law = reference.enumerated_law(lambda prefix: probs[[0, *prefix][-1]], 4, 4)
    assert reference.fit(out.tokens, law) > 1e-3
    assert out.rounds.mean() < 3.5


def decisive():
    built = tiny.model()
    built.lm_head.weight.mul_(10)
    return built


@pytest.mark.full
def test_a_drafter_keeps_up_with_the_tokens_that_the_memory_drafted():
    """It equals the target, so it is refused only if its cache has gone wrong."""
    options = {"memoriser": tts_jax.Memoriser(), "draft_length": 3, "stride": 1}
    (decoder, weights), tables, sizes = reference.speculating(decisive(), decisive(), **options), None, set()
    start = (jax.random.key(0), np.array([[104, 105]]), np.array([2]), tts_jax.Sampling(temperature=0.0))
    for _ in range(8):
        state = decoder.init(weights, *start, capacity=64, tables=tables)
        for _ in range(6):
            state, info = decoder.step(weights, state)
            sizes.add(info.rounds.counts.item())
            assert decoder.verify(weights, *decoder.draft(weights, state))[1].counts.item() == 4
        tables = state.tables
    assert sizes >= {4, 6}


@pytest.mark.full
def test_an_engine_joins_it_to_a_drafter_that_is_learning(drafter, tmp_path):
    options = {"drafter": drafter, "drafts": 1, "draft_length": 3, "adapt": "on"}
    engine = tts_jax.load(tiny.save(decisive(), tmp_path), join_memory=True, **options)
    results = [engine.generate("hi", raw=True, max_tokens=30, **GREEDY) for _ in range(8)]
    assert_greedy(["hi"] * 8, results, decisive())
    assert results[0].stats.updates > 0
    assert max(results[-1].stats.round_sizes) == 6
