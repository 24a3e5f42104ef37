"""A batch while its plans, its size and its mix of settings change under it."""

import itertools

import numpy as np
import pytest

import tts_jax
from tests.decoding.test_law import FILTERED, PROMPT, law, small
from tests.support import reference, tiny
from tests.support.serving import GREEDY, assert_greedy, finish
from tts_jax.drafters.base import Shape
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions
from tts_jax.planning.plan import Plan, Work
from tts_jax.planning.planner import Planner

PLAIN, WIDE, NARROW = (Plan(Work(shape), 0.5) for shape in (None, Shape(3, 2, 4, 0.1), Shape(1, 1, 1)))


def script(monkeypatch, choose):
    """Each plan is picked from the tokens of the rounds so far."""
    counts = []
    monkeypatch.setattr(Planner, "plan", lambda *_: choose(counts))
    monkeypatch.setattr(Planner, "observe", lambda self, plan, outcome: counts.append(outcome.counts.sum()))
    return counts


@pytest.fixture(scope="module")
def small_pair(tmp_path_factory):
    return [tiny.save(built, tmp_path_factory.mktemp("small")) for built in (small(), small(noise=0.5))]


def requests_for(engine, count, **settings):
    options = GenerationOptions(raw=True, ignore_eos=True, max_tokens=3, seed=0, **settings)
    (request,) = engine.prepare([Record("\x01")], options)
    return [request._replace(tokens=np.array(PROMPT, np.int32), sample=n) for n in range(count)]


@pytest.mark.parametrize("rule", ["spectr-gbv", "coupled", "token", "spectr", "balanced"])
@pytest.mark.full
def test_text_has_the_distribution_while_the_shape_changes(rule, small_pair, monkeypatch):
    """Every other row is coupled, and a third kind of row has no filter."""
    firsts = itertools.count()
    script(monkeypatch, lambda counts: [WIDE, PLAIN, NARROW][(sum(counts[-1:]) + next(firsts)) % 3])
    engine = tts_jax.load(small_pair[0], drafter=small_pair[1], verify=rule, adapt="off", batch_size=16)
    filtered = [x._replace(coupled=bool(x.sample % 2)) for x in requests_for(engine, 9000, **FILTERED)]
    bare = [x._replace(place=1) for x in requests_for(engine, 3000, temperature=1)]
    submissions = [engine.scheduler.submit(each) for each in (filtered, bare)]
    texts, others = (np.array([x.token_ids for x in finish(engine, each)]) for each in submissions)
    for part in (texts, texts[::2], texts[1::2]):
        assert reference.fit(part, law(small(), FILTERED)) > 1e-3
    assert reference.fit(others, law(small(), {"temperature": 1.0})) > 1e-3


def test_a_drafter_catches_up_after_plain_rounds(target, monkeypatch):
    counts = script(monkeypatch, lambda counts: PLAIN if len(counts) % 11 < 10 else NARROW)
    engine = tts_jax.load(target, drafter=target, adapt="off")
    assert_greedy(["abc"], [engine.generate("abc", raw=True, max_tokens=37, **GREEDY)])
    assert counts[:-1] == ([1] * 10 + [2]) * 3


def test_a_drafter_catches_up_on_a_prefix_that_it_never_read(target, monkeypatch):
    engine, prompt = tts_jax.load(target, drafter=target, adapt="off"), "".join(map(str, range(90)))
    script(monkeypatch, lambda _: PLAIN)
    monkeypatch.setattr(Planner, "would_draft", lambda *_: False)
    engine.generate(prompt, raw=True, max_tokens=2, **GREEDY)
    script(monkeypatch, lambda _: NARROW)
    stats = engine.generate(prompt[:150] + "xy", raw=True, max_tokens=30, **GREEDY).stats
    assert (stats.cached_tokens, stats.rounds) == (149, 15)
