"""What the drafter learns, who shares it, and for how long."""

import itertools

import jax
import numpy as np
import pytest

import tts_jax
from tests.support import tiny
from tests.support.serving import GREEDY, assert_greedy, finish, run, submit
from tts_jax.jobs.prompts import Record

ASKED = {"raw": True, "max_tokens": 120, **GREEDY}
TRAINED = {"drafts": 1, "draft_length": 3, "stride": 2, "learning_rate": 3e-3, "batch_size": 1}


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    return tiny.save(tiny.model(noise=0.5), tmp_path_factory.mktemp("poor"))


@pytest.fixture(scope="module")
def loaded(target, poor):
    return tts_jax.load(target, drafter=poor, adapt="on", **TRAINED)


@pytest.fixture
def engine(loaded):
    loaded.forget()
    return loaded


def rounds(engine, times=1, **options):
    """A prompt of one token has no prefix to reuse, whose other rounding the training would magnify."""
    return [engine.generate("a", **ASKED, **options).stats.rounds for _ in range(times)]


def masters(engine):
    return jax.device_get(engine.scheduler.shared.adapter.parameters)


def test_it_lasts_until_the_engine_forgets(engine, tmp_path):
    first, *_, last = rounds(engine, 4)
    assert first > 1.2 * last
    engine.forget()
    with pytest.raises(tts_jax.InputError, match="no adapter"):
        engine.save_adapter(tmp_path / "none")
    assert rounds(engine) == [first]


def test_a_seed_starts_afresh_and_leaves_what_was_learned(engine):
    first, *_ = rounds(engine, 3)
    learned, sampled = masters(engine), {"seed": 3, "max_tokens": 60, "ignore_eos": True}
    assert rounds(engine, 2, seed=0) == [first] * 2
    text = engine.generate("a long prompt " * 9, **sampled).token_ids
    assert jax.tree.all(jax.tree.map(np.array_equal, learned, masters(engine)))

    beside = submit(engine, "a long prompt " * 9, max_tokens=20)
    assert engine.generate("a long prompt " * 9, **sampled).token_ids == text
    finish(engine, beside)


def test_a_salt_neither_uses_nor_teaches_it(engine):
    def salted():
        return finish(engine, submit(engine, "a", salt="mine", max_tokens=120))[0].stats

    before = salted()
    *_, taught = rounds(engine, 3)
    learned, after = masters(engine), salted()
    assert (after.rounds, after.updates) == (before.rounds, 0)
    assert after.rounds > 1.2 * taught
    assert jax.tree.all(jax.tree.map(np.array_equal, learned, masters(engine)))


def test_a_bad_stretch_is_rolled_back(target, poor):
    engine = tts_jax.load(target, drafter=poor, **TRAINED)
    first, *_, good = rounds(engine, 5)
    assert first > 1.2 * good
    shared = engine.scheduler.shared
    spoiled = jax.tree.map(lambda x: x + 1, (shared.adapter.parameters, shared.adapter.served))
    shared.adapter, before = (
        shared.adapter._replace(parameters=spoiled[0], served=spoiled[1]),
        engine.scheduler.totals.rollbacks,
    )
    assert_greedy("a", [engine.generate("a", **ASKED)])
    assert engine.scheduler.totals.rollbacks > before
    assert rounds(engine)[0] < 1.1 * good


@pytest.mark.full
def test_under_scope_request_each_starts_afresh_and_a_chat_keeps_its_own(target, poor):
    options = TRAINED | {"batch_size": 2, "stride": 1}
    engine = tts_jax.load(target, drafter=poor, adapt="on", adapt_scope="request", **options)
    results = run(engine, [Record("a")] * 6, **ASKED)[1]
    assert len({result.stats.rounds for result in results}) == 1
    assert results[0].stats.rounds != rounds(engine.replace(adapt="off"))[0]

    chat, steps = engine.chat(max_tokens=20, **GREEDY), []
    for text in ("a", "b"):
        updates = chat.send(text).stats.updates
        (count,) = (x for x in jax.tree.leaves(chat._legacy.adapter.optimizer) if x.dtype == np.int32)
        steps.append((updates, count.item()))
    assert [count for _, count in steps] == [*itertools.accumulate(updates for updates, _ in steps)]


@pytest.mark.full
def test_auto_trains_a_mismatched_drafter_through_the_whole_engine(target, poor):
    engine = tts_jax.load(target, drafter=poor, learning_rate=3e-3, batch_size=1)
    options = {"temperature": 0.5, "seed": 0, "max_tokens": 220, "ignore_eos": True}
    stats = [result.stats for result in engine.generate(["a"] * 6, **options)]
    frozen = [result.stats for result in engine.replace(adapt="off").generate(["a"] * 6, **options)]
    assert all(each.updates > 0 for each in stats)
    assert sum(each.rounds for each in frozen[2:]) > 1.1 * sum(each.rounds for each in stats[2:])
