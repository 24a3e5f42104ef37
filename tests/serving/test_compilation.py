"""Once a text has begun nothing is compiled for it, and after `warm_up` nothing is compiled at all."""

import random

import jax
import pytest

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import GREEDY, assert_greedy, finish, submit
from tts_jax.loading import defaults
from tts_jax.planning.costs import Estimates
from tts_jax.planning.plan import Cost
from tts_jax.serving.batch import Batch
from tts_jax.serving.programs import Programs

pytestmark = pytest.mark.estimates


@pytest.fixture(autouse=True)
def _dear_drafts(monkeypatch):
    monkeypatch.setattr(Estimates, "round", lambda self, work: Cost(2.2 if work.shape else 1.0))
    monkeypatch.setattr(Estimates, "update", lambda self, work: 2.2)


@pytest.fixture
def stalls(compilations, monkeypatch):
    """What was compiled while a batch had rows."""
    jax.clear_caches()
    found, seen, opening = [], [], Batch.open

    def spy(self, forms):
        assert not self.rows
        found.extend(compilations if seen else [])
        opening(self, forms)
        seen.extend(compilations)
        compilations.clear()

    def since_the_first_opening():
        assert seen, "nothing was compiled"
        return found + compilations

    monkeypatch.setattr(Batch, "open", spy)
    return since_the_first_opening


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    return tiny.save(tiny.model(noise=0.2), tmp_path_factory.mktemp("poor"))


def test_a_poor_drafter_rests_and_trains_within_one_answer(target, poor, stalls):
    result = tts_jax.load(target, drafter=poor).generate("hi", raw=True, max_tokens=1100, **GREEDY)
    assert not stalls()
    assert 0 < result.stats.plain_rounds < result.stats.rounds
    assert result.stats.updates >= 16
    assert_greedy(["hi"], [result])


@pytest.mark.parametrize(
    "options",
    [
        {"adapt": "on", "adapt_scope": "request", "drafts": 1},
        {"adapt": "auto"},
    ],
    ids=["on", "auto"],
)
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.full
def test_a_batch_refills_its_rows(options, runs_ahead, target, poor, stalls, monkeypatch):
    device = defaults.DeviceDefaults(runs_ahead=runs_ahead, shapes=defaults.DeviceDefaults().shapes[3:4])
    monkeypatch.setattr(defaults, "for_device", lambda *_, **__: device)
    engine, prompts = tts_jax.load(target, drafter=poor, batch_size=2, **options), ["a", "b" * 600, "c"]
    results = engine.generate(prompts, raw=True, max_tokens=300, **GREEDY)
    assert not stalls()
    assert any(result.stats.updates for result in results)
    assert_greedy(prompts, results)


@pytest.mark.full
def test_a_partner_s_trial_waits_for_the_next_turn(target, poor, stalls, monkeypatch):
    monkeypatch.setitem(defaults.PARTNERS, str(target).lower(), str(poor))
    chat = tts_jax.load(target).chat(max_tokens=150, **GREEDY)
    first, second = chat.send("one"), chat.send("two")
    assert not stalls()
    assert first.stats.updates == 0 < second.stats.updates
    prompt = f"user:one\nassistant:{first.text}\nuser:two\nassistant:"
    reference.assert_greedy(tiny.model(), [tiny.START, *prompt.encode()], second.token_ids)


@pytest.mark.full
def test_a_recurrent_target_s_turns(hybrid, stalls):
    chat = tts_jax.load(hybrid.folder, adapt="off").chat(max_tokens=20, **GREEDY)
    for text in ("one", "two", "three"):
        chat.send(text)
    assert not stalls()


SETTINGS = {"top_k": [0, 5, 50, 999], "top_p": [1, 0.8], "min_p": [0, 0.1], "repetition_penalty": [1, 1.3]}


@pytest.mark.parametrize(
    "options",
    [
        {"drafter": "none"},
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (
                {},
                {"adapt": "on"},
                {"drafter": "memory", "mesh": "data=8", "batch_size": 8},
                {"adapt_scope": "request"},
                {"mesh": "data=8", "batch_size": 16, "adapt": "off"},
            )
        ),
    ],
    ids=str,
)
def test_a_warm_engine_compiles_nothing(options, target, poor, compilations, eight_devices, monkeypatch):
    engine = tts_jax.load(target, **{"drafter": poor, "batch_size": 4, "mesh": "tensor=1"} | options)
    engine.generate("before", max_tokens=3)
    engine.warm_up()
    compilations.clear()
    # JAX would not report a program that it had kept from another test.
    monkeypatch.setattr(Programs, "preparing", None)
    rng = random.Random(0)
    for call in range(30):
        settings = {name: rng.choice(values) for name, values in SETTINGS.items()}
        settings |= {"temperature": rng.choice([0, 0.7]), "max_tokens": rng.randint(1, 60)}
        prompts = ["ab" * rng.randint(1, 200) for _ in range(rng.randint(1, 9))]
        beside = submit(
            engine, "c", salt=rng.choice([None, "s"]), coupled=call % 2, temperature=1, max_tokens=9
        )
        engine.generate(prompts, seed=rng.choice([None, 1]), **settings)
        finish(engine, beside)
        if call % 20 == 19:
            engine.forget()
    assert not compilations


def test_a_cold_engine_s_programs_are_bounded(target, compilations):
    engine = tts_jax.load(target, drafter="none", batch_size=4)
    for count in (1, 2):
        engine.generate(["a"] * count, max_tokens=2, top_p=0.9)
    compilations.clear()
    for count, settings in enumerate([{"min_p": 0.1}, {"presence_penalty": 1}, {"top_k": 999}] * 3, 1):
        engine.generate(["a"] * count, max_tokens=count, **settings)
    assert not compilations
