"""That the benchmarks run and count the right things. No test depends on a speed."""

import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax.bench import adaptation, costs, decoding
from tts_jax.text.prompts import Record

RECORDS = [Record("one"), Record("two")]


def test_costs_cover_a_step_a_round_and_an_update():
    model = reference.in_memory(tiny.model("qwen3"))[0]
    rows = list(costs.measure(model, model, context=128, drafts=2, draft_length=2, stride=2, repeats=1))
    assert [row["work"].split()[0] for row in rows] == ["plain", "round", "update"]


def test_the_random_models_have_the_published_sizes():
    assert costs.QWEN3_8B.parameter_count == 8_190_735_360
    assert costs.QWEN3_600M.parameter_count == 596_049_920


def test_both_engines_decode_the_same_prompts(target, drafter):
    rows = list(
        decoding.compare(tts_jax.load(target, drafter=drafter), RECORDS, [0], max_tokens=10, lookups=True)
    )
    tokens = {row["arm"].split(" (")[0]: row["tokens"] for row in rows}
    assert tokens["tts-jax"] == tokens["tts-jax, ngram"] == 20
    # The first token of each answer comes with prefill in transformers.
    assert tokens["transformers, plain"] == tokens["tts-jax, plain"] - 2
    assert max(row["over best transformers"] for row in rows if "transformers" in row["arm"]) == 1


def test_a_pruned_drafter_is_accepted_less(tmp_path):
    folder = tiny.save(tiny.model(num_hidden_layers=3), tmp_path)
    engine = tts_jax.load(folder, drafter=folder, draft_length=4, stride=1)
    rows = {(row["drafter"], row["adapt"]): row for row in adaptation.compare(engine, RECORDS, 0, 20)}
    assert rows["as published", "off"]["acceptance length"] == pytest.approx(5)
    assert rows["pruned", "off"]["acceptance length"] < 4
