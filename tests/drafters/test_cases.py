"""The faults that break speculative decoders, for each kind of published drafter.

At a high temperature, `coupled` accepts most of even a random drafter's tokens, so that the ends of
a text fall inside blocks. Its text must still be that of plain decoding.
"""

import jax
import numpy as np
import pytest

import tts_jax
from tests.support import authors, reference, tiny

HOT = {"raw": True, "temperature": 40, "seed": 1, "ignore_eos": True, "repetition_penalty": 5.0}
KINDS = ["pard", *(pytest.param(name, marks=pytest.mark.full) for name in ("dflash", "eagle3-specforge"))]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tiny.save(authors.TARGET, tmp_path_factory.mktemp("target"))
    tiny.edit_json(folder / "config.json", max_position_embeddings=200, eos_token_id=list(range(20, 27)))
    return tts_jax.load(folder, drafter="none", verify="coupled", batch_size=2)


@pytest.fixture(scope="module", params=KINDS)
def engine(request, plain, tmp_path_factory):
    folder = authors.DRAFTERS[request.param]().save(tmp_path_factory.mktemp("drafter"))
    tiny.edit_json(folder / "config.json", max_position_embeddings=32)
    return plain.replace(drafter=folder, drafts=2, draft_length=4, adapt="on", stride=1)


def outcomes(engine, prompts, **options):
    results = engine.generate(prompts, **HOT | options)
    return [(each.text, each.token_ids, each.finish_reason, each.stats.tokens) for each in results]


@pytest.mark.parametrize("cap", [1, 2, 4, 5, 128])
@pytest.mark.full
def test_caps_and_text_far_past_the_drafters_positions(cap, engine, plain):
    prompts = ["a", "long " * 12, "abc"]
    assert outcomes(engine, prompts, max_tokens=cap) == outcomes(plain, prompts, max_tokens=cap)
    assert cap < 128 or engine.generate(prompts, **HOT, max_tokens=cap)[0].stats.acceptance_length > 1.7


def test_end_tokens_stop_strings_and_the_end_of_the_context(engine, plain, compilations):
    prompts = ["a", "b", "c", "d" * 196]
    whole = outcomes(plain, prompts, max_tokens=60)
    assert outcomes(engine, prompts, max_tokens=60) == whole
    assert whole[-1][2:] == ("length", 4)
    compilations.clear()
    for options in [{"ignore_eos": False}, {"stop": [text[9:12] for text, *_ in whole[:3]]}]:
        expected = outcomes(plain, prompts, max_tokens=60, **options)
        assert outcomes(engine, prompts, max_tokens=60, **options) == expected
        assert "stop" in [each[2] for each in expected]
    assert not compilations


def test_nan_in_the_drafter_leaves_the_text(engine, plain):
    spoiled = engine.replace()
    spoiled.scheduler.device.weights = engine.weights._replace(
        drafter=jax.tree.map(lambda x: (x * np.nan).astype(x.dtype), engine.weights.drafter)
    )
    assert outcomes(spoiled, ["a", "b"], max_tokens=30) == outcomes(plain, ["a", "b"], max_tokens=30)


@pytest.mark.full
@pytest.mark.parametrize(
    ("length", "options"), [(1, {"adapt": "off"}), (2, {"learning_rate": 1000}), (15, {})]
)
def test_greedy_text_is_that_of_transformers(length, options, engine):
    length = min(length, engine.decoder.drafter.longest_draft or length)
    chosen = engine.replace(verify="spectr-gbv", draft_length=length, **options)
    result = chosen.generate("hi", raw=True, temperature=0, max_tokens=64, ignore_eos=True)
    reference.assert_greedy(authors.TARGET, list(b"hi"), result.token_ids)
