"""The host loop while plans change under it."""

import itertools
from unittest import mock

import numpy as np
import pytest
from tts_jax.serving.worker import Setup

import tts_jax
from tests.decoding.test_law import FILTERED, PROMPT, law, small
from tests.support import reference, tiny
from tts_jax.drafters.base import Shape
from tts_jax.loading import defaults
from tts_jax.options import GenerationOptions
from tts_jax.planning.plan import Menu, Plan, Work
from tts_jax.serving.answer import Answer
from tts_jax.serving.batch import Batch
from tts_jax.serving.programs import Programs
from tts_jax.serving.request import Request, Terms
from tts_jax.system.progress import silent

CPU = defaults.DeviceDefaults(prefill_chunk=4, runs_ahead=False)
PLAIN, WIDE, NARROW = (Plan(Work(shape, 1), 0.5) for shape in (None, Shape(3, 2, 4, 0.1), Shape(1, 1, 1)))


class Scripted:
    """A planner that picks each plan from the results so far."""

    adapted = False

    def __init__(self, choose):
        self.choose, self.counts = choose, []

    def open(self, tokens):
        return ()

    def plan(self):
        return self.choose(self.counts)

    def observe(self, plan, outcome):
        self.counts.append(outcome.counts.sum())


def decode(setup, choose, seeds, prompt, max_tokens, settings):
    planner, words = Scripted(choose), tiny.tokenizer().backend_tokenizer
    terms = [Terms(GenerationOptions(seed=seed), {**defaults.SAMPLING, **settings}, [], {}) for seed in seeds]
    answers = [
        Answer(Request(None, 0, each, np.array(prompt, np.int32), max_tokens, 0), words) for each in terms
    ]
    with mock.patch("tts_jax.serving.batch.Planner", return_value=planner):
        batch = Batch(setup, answers[0].request.sampling, len(seeds), 64)
    batch.start(dict(enumerate(answers)), max_tokens)
    while batch.answers:
        batch.step()
    return np.array([answer.token_ids for answer in answers]), planner.counts


def set_up(target, drafter, **options):
    decoder, weights = reference.speculating(target, drafter, **options)
    return Setup(decoder, Menu(()), weights, Programs(silent), CPU)


@pytest.mark.parametrize(
    "rule",
    ["spectr-gbv", "coupled", "token", "spectr", "balanced"],
)
@pytest.mark.full
def test_text_has_the_law_while_the_shape_changes(rule):
    def choose(counts):
        return [WIDE, PLAIN, NARROW][(counts[-1] if counts else next(firsts)) % 3]

    setup, firsts = set_up(small(), small(noise=0.5), rule=rule), itertools.count()
    seeds = np.arange(9000).reshape(9, -1).tolist()
    texts = np.concatenate([decode(setup, choose, each, PROMPT, 3, FILTERED)[0] for each in seeds])
    assert reference.fit(texts, law(small(), FILTERED)) > 1e-3


def test_a_drafter_catches_up_after_plain_rounds():
    def choose(counts):
        return PLAIN if len(counts) % 11 < 10 else NARROW

    setup = set_up(tiny.model(), tiny.model())
    (text,), counts = decode(setup, choose, [0], [1, 2, 3], 37, {"temperature": 0})
    reference.assert_greedy(tiny.model(), [1, 2, 3], text.tolist())
    assert counts[:-1] == ([1] * 10 + [2]) * 3


def test_auto_trains_a_mismatched_drafter_through_the_whole_engine(target, tmp_path):
    engine = tts_jax.load(
        target, drafter=tiny.save(tiny.model(noise=0.5), tmp_path), learning_rate=3e-3, batch_size=1
    )
    options = {"temperature": 0.5, "seed": 0, "max_tokens": 220, "ignore_eos": True}
    stats = [result.stats for result in engine.generate(["a"] * 6, **options)]
    frozen = [result.stats for result in engine.replace(adapt="off").generate(["a"] * 6, **options)]
    assert all(each.updates > 0 for each in stats)
    assert sum(each.rounds for each in frozen[2:]) > 1.1 * sum(each.rounds for each in stats[2:])
