"""That the benchmarks run and count the right things. No test depends on a speed."""

import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax.bench import adaptation, costs, decoding, large, planner, rules, workloads
from tts_jax.drafters.base import Shape
from tts_jax.options import GenerationOptions, MeshShape
from tts_jax.text.prompts import Record

RECORDS = [Record("one"), Record("two")]


@pytest.mark.full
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


@pytest.mark.full
def test_a_pruned_drafter_is_accepted_less(tmp_path):
    folder = tiny.save(tiny.model(num_hidden_layers=3), tmp_path)
    engine = tts_jax.load(folder, drafter=folder, draft_length=4, stride=1)
    rows = {(row["drafter"], row["adapt"]): row for row in adaptation.compare(engine, RECORDS, 0, 20)}
    assert rows["as published", "off"]["acceptance length"] == pytest.approx(5)
    assert rows["pruned", "off"]["acceptance length"] < 4


def test_every_exact_rule_accepts_all_of_a_perfect_drafter(target):
    options = GenerationOptions(temperature=1, max_tokens=12, seed=0, ignore_eos=True)
    rows = rules.compare(tts_jax.load(target, drafter=target), RECORDS, options, drafts=2, length=2)
    plain, *exact, inexact = (row["block efficiency"] for row in rows)
    assert (plain, exact) == (1, pytest.approx([3] * 7, abs=1e-3))
    assert inexact < 2.9


@pytest.mark.full
def test_rules_are_timed_with_and_without_top_k():
    rows = rules.time_rules(vocabulary=50, drafts=2, length=1, top_k=4, repeats=1)
    assert {(row["top-k"], row["rule"]) for row in rows} >= {("off", "spectr"), (4, "spectr-gbv")}


@pytest.mark.full
def test_the_sweep_times_the_shapes_that_accept_most(target):
    grid = [Shape(1, length, length) for length in (1, 2, 3)]
    (row,) = planner.sweep(tts_jax.load(target, drafter=target), RECORDS, [0], 12, grid, strides=[2])
    assert [arm for arm in row if arm.startswith("K")] == ["K 1, L 2", "K 1, L 3", "K 1, L 3, S 2"]


@pytest.mark.full
def test_a_sharded_step_gathers_logits_alone():
    config = tiny.config("qwen3_5_moe_text", num_hidden_layers=8, layer_types=None, hidden_size=64).to_dict()
    figures = [
        row["figure"] for row in large.sharded_step(config, MeshShape(tensor=4, expert=2), context=300)
    ]
    gathered = [figure for figure in figures if figure.startswith("all-gather")]
    assert gathered
    assert all(figure.endswith(",256]") for figure in gathered)


@pytest.mark.full
def test_int8_moves_the_distribution_a_little(target):
    (row,) = large.int8_error(tts_jax.load(target, drafter="none"), RECORDS, max_tokens=20)
    assert 0 < float(row["mean KL"]) < 0.05


@pytest.mark.full
def test_a_long_answer_compiles_once_for_each_bucket():
    many, long = workloads.growth([3], [600])
    assert (many["work"], long["decoding programs"]) == ("3 prompts", 2)
