"""Once a text has begun, nothing is compiled or measured until no answer is under way."""

import jax
import pytest
from tts_jax.serving.cost_table import CostTable

import tts_jax
from tests.support import reference, tiny
from tts_jax.loading import defaults
from tts_jax.planning.plan import Cost
from tts_jax.serving.batch import Batch

pytestmark = pytest.mark.measures

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def stalls(compilations, monkeypatch, tmp_path):
    """What was compiled or measured under an answer. Costs are measured, and then replaced by fixed ones."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.clear_caches()
    found, measure, opening = [], CostTable._measure, Batch._open

    def spy_on_measure(self, kind, work, worker):
        measure(self, kind, work, worker)
        compilations.append(work)
        return Cost(2.2 if work.shape else 1.0)

    def spy_on_opening(self, *arguments):
        assert not self.answers
        found.extend(compilations if seen else [])
        opening(self, *arguments)
        seen.extend(compilations)
        compilations.clear()

    def since_the_first_opening():
        assert any(isinstance(each, tuple) for each in seen), "nothing was measured"
        assert any(isinstance(each, dict) for each in seen), "nothing was compiled"
        return found + compilations

    seen = []
    monkeypatch.setattr(CostTable, "_measure", spy_on_measure)
    monkeypatch.setattr(Batch, "_open", spy_on_opening)
    return since_the_first_opening


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    return tiny.save(tiny.model(noise=0.2), tmp_path_factory.mktemp("poor"))


def test_a_poor_drafter_rests_and_trains_within_one_answer(target, poor, stalls):
    result = tts_jax.load(target, drafter=poor).generate("hi", raw=True, max_tokens=1100, **GREEDY)
    assert not stalls()
    assert 0 < result.stats.plain_rounds < result.stats.rounds
    assert result.stats.updates >= 16
    reference.assert_greedy(tiny.model(), list(b"hi"), result.token_ids)


@pytest.mark.parametrize(
    "options",
    [
        {"adapt": "on", "adapt_scope": "request", "drafts": 1},
        pytest.param({"adapt": "auto"}, marks=pytest.mark.full),
    ],
    ids=["on", "auto"],
)
@pytest.mark.parametrize("runs_ahead", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_batch_refills_its_rows(options, runs_ahead, target, poor, stalls, monkeypatch):
    device = defaults.DeviceDefaults(runs_ahead=runs_ahead)
    monkeypatch.setattr(defaults, "for_device", lambda *_, **__: device)
    engine, prompts = tts_jax.load(target, drafter=poor, batch_size=2, **options), ["a", "b" * 600, "c"]
    results = engine.generate(prompts, raw=True, max_tokens=300, **GREEDY)
    assert not stalls()
    assert any(result.stats.updates for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(tiny.model(), list(prompt.encode()), result.token_ids)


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
