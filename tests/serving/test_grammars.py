"""Under a grammar, speculation gives the text of constrained plain decoding."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pydantic
import pytest

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import assert_greedy, finish, submit
from tests.support.tools import PLACE
from tts_jax.loading import defaults
from tts_jax.serving.device import Device

PATTERN = "[ab]--[abc]{1,2}(xy)?"
TEXTS = [
    [*f"{first}--{''.join(middle)}{last}".encode(), tiny.END]
    for first in "ab"
    for middle in [*"abc", *itertools.product("abc", repeat=2)]
    for last in ("", "xy")
]
SHAPE = {"drafts": 2, "draft_length": 4}


@pytest.fixture(scope="module")
def engine(target, drafter):
    return tts_jax.load(target, drafter=drafter, adapt="off", batch_size=16, **SHAPE)


def constrained_law(built, prompt, settings):
    """Each text's probability, with the masks found by listing the language."""
    law = np.ones(len(TEXTS))
    for place, text in enumerate(TEXTS):
        for depth, scores in enumerate(reference.logits(built, prompt + text)[len(prompt) - 1 : -1]):
            allowed = np.isin(range(len(scores)), [x[depth] for x in TEXTS if x[:depth] == text[:depth]])
            masked = np.where(allowed, scores, -np.inf)
            law[place] *= reference.processed(masked, prompt, text[:depth], settings)[text[depth]]
    return law


def assert_exact(engine, samples, built=None, **settings):
    results = engine.generate("Q", raw=True, regex=PATTERN, samples=samples, **settings)
    drawn = [[TEXTS.index(each.token_ids)] for each in results]
    assert reference.fit(drawn, constrained_law(built or tiny.model(), [*b"Q"], settings)) > 1e-3
    return drawn, results


def test_samples_have_the_distribution_of_constrained_plain_decoding(engine):
    drawn, results = assert_exact(engine, 1200, temperature=2.0, top_k=3, seed=0)
    assert (
        reference.fit(drawn, constrained_law(tiny.model(), [*b"Q"], {"temperature": 2.6, "top_k": 3})) < 1e-3
    )
    assert np.mean([each.stats.acceptance_length for each in results]) > 2.5


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"drafter": "none"},
        {"drafter": "ngram"},
        {"drafter": "memory"},
        {"adapt": "on", "stride": 1, **SHAPE},
        {"verify": "gbv"},
    ],
    ids=str,
)
def test_so_they_do_with_any_drafter(options, target, drafter):
    engine = tts_jax.load(target, **{"drafter": drafter, "batch_size": 16} | options)
    _, results = assert_exact(engine, 2000, temperature=2.5, top_p=0.9, repetition_penalty=1.2, seed=1)
    assert any(each.stats.updates for each in results) == ("adapt" in options)


@pytest.mark.full
def test_a_row_beside_a_grammar_keeps_its_distribution(engine):
    settings, prompts = (
        {"temperature": 2.0, "top_k": 3},
        [{"prompt": "Q", "regex": PATTERN}, {"prompt": "Q", "max_tokens": 3}],
    )
    results = engine.generate(prompts * 1500, raw=True, seed=0, **settings)[1::2]
    texts, law = [[]], [1.0]
    for _ in range(3):
        scores = (reference.logits(tiny.model(), [*b"Q", *text])[-1] for text in texts)
        probs = [
            reference.processed(row, b"Q", text, settings) for row, text in zip(scores, texts, strict=True)
        ]
        law = [mass * p for mass, row in zip(law, probs, strict=True) for p in row[row > 0]]
        texts = [
            [*text, token]
            for text, row in zip(texts, probs, strict=True)
            for token in np.flatnonzero(row).tolist()
        ]
    assert reference.fit([[texts.index(each.token_ids)] for each in results], np.array(law)) > 1e-3


@pytest.mark.full
def test_a_perfect_drafter_goes_on_from_the_forced_tokens(target):
    engine = tts_jax.load(target, drafter=target, adapt="off", drafts=1, draft_length=1)
    result = engine.generate("Q", regex="(---[a-z]){6}", temperature=0, raw=True)
    # A round has six nodes, and stops short of that only if the draft is refused or is not there.
    assert result.stats.round_sizes[:2] == [6, 6]
    assert re.fullmatch("(---[a-z]){6}", result.text)


def assert_constrained_greedy(result, built):
    law = constrained_law(built, [*b"Q"], {"temperature": 1e-4})
    assert result.token_ids == TEXTS[law.argmax()]


@pytest.mark.full
def test_a_recurrent_target_and_a_drafter_with_taps(hybrid):
    result = tts_jax.load(hybrid.folder, **SHAPE).generate("Q", raw=True, regex=PATTERN, temperature=0)
    assert_constrained_greedy(result, hybrid.built)


@pytest.mark.full
@pytest.mark.parametrize("mesh", ["tensor=1", "data=2,tensor=4"])
def test_other_rows_are_unchanged_as_grammars_come_and_go(mesh, target, drafter, eight_devices, monkeypatch):
    device = defaults.DeviceDefaults(runs_ahead=True, shapes=defaults.DeviceDefaults().shapes[2:3])
    monkeypatch.setattr(defaults, "for_device", lambda *_, **__: device)
    engine = tts_jax.load(target, drafter=drafter, adapt="off", batch_size=2, mesh=mesh)
    free = submit(engine, "free", max_tokens=120)
    for _ in range(3):
        engine.scheduler.step()
        (result,) = finish(engine, submit(engine, "Q", regex=PATTERN, ignore_eos=False, max_tokens=20))
        assert_constrained_greedy(result, tiny.model())
        assert not free.done
    assert_greedy(["free"], finish(engine, free))


def test_forced_tokens_are_not_drafted(engine, monkeypatch):
    shapes, decode = [], Device.decode_guided

    def spy(self, rows, seats, adapter, work, *rest):
        shapes.append(work.shape)
        return decode(self, rows, seats, adapter, work, *rest)

    monkeypatch.setattr(Device, "decode_guided", spy)
    text = "All of this text is forced here"
    results = engine.generate(["a"] * 16, regex=text, temperature=2.0, top_k=3, logprobs=True)
    assert {(each.text, each.finish_reason, each.stats.rounds) for each in results} == {(text, "stop", 4)}
    assert set(shapes) == {None}
    prompt = [tiny.START, *b"user:a\nassistant:"]
    scores = reference.logits(tiny.model(), prompt + results[0].token_ids)[len(prompt) - 1 : -1]
    own = scores[range(len(scores)), results[0].token_ids] - np.logaddexp.reduce(scores, -1)
    np.testing.assert_allclose(results[0].logprobs, own, atol=1e-3)


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)
    legs: int = pydantic.Field(ge=0, le=8)


def test_each_prompt_has_its_own_grammar(engine):
    as_openai = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    records = [{"json_schema": Pet}, {"response_format": as_openai}, {"regex": r"\d{3}/é"}, {"max_tokens": 5}]
    prompts = [{"prompt": "a", **each} for each in records * 4]
    results = engine.generate(prompts, temperature=2.0, top_k=3, seed=0)
    for pet, place, number, free in itertools.batched(results, 4, strict=True):
        Pet.model_validate_json(pet.text)
        jsonschema.validate(json.loads(place.text), PLACE)
        assert re.fullmatch(r"\d{3}/é", number.text)
        assert (free.finish_reason, len(free.token_ids)) == ("length", 5)


def test_a_rule_of_the_caller_s_is_not_passed_over(target):
    engine = tts_jax.load(target, drafter="ngram", verify=lambda *given: tts_jax.verify.token(*given))
    with pytest.raises(tts_jax.InputError, match="your own rule"):
        engine.generate("a", regex="a")


@pytest.mark.full
def test_a_grammar_that_needs_a_suppressed_token_is_an_error(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path)
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=[ord("b")])
    engine = tts_jax.load(folder, drafter="none")
    with pytest.raises(tts_jax.InputError, match="the grammar cannot go on after 1 tokens"):
        engine.generate("a", regex="ab")
    assert engine.generate("a", regex="a[bc]").text == "ac"
