"""That the benchmarks run and count the right things. No test depends on a speed."""

import math

import pytest

import tts_jax
from tests.support import tiny
from tts_jax.bench import costs, decoding, features, large, ranking, rules, shapes, stand_ins, workloads
from tts_jax.bench.llama_cpp import LlamaCpp
from tts_jax.drafters.base import Shape
from tts_jax.options import GenerationOptions, MeshShape
from tts_jax.text.prompts import Record

RECORDS = [Record("one"), Record("two")]


@pytest.mark.full
def test_the_table_of_costs_is_filled():
    configs = {name: tiny.config(name, num_hidden_layers=8).to_dict() for name in ("qwen3", "qwen3_moe")}
    rows = list(costs.table(configs, contexts=[256], batches=[2], beside_peer=True))
    assert sum(bool(row["target"]) for row in rows) == 12
    assert all(math.isfinite(row["value"]) for row in rows)


@pytest.mark.full
def test_every_feature_is_timed_beside_something():
    configs = {name: tiny.config(name, num_hidden_layers=4).to_dict() for name in ("qwen3", "qwen3_moe")}
    parts = {"families": 8, "drafters": 5, "rules": 7, "interfaces": 4, "distillation": 4, "files": 3}
    rows = list(features.table(configs, 100, [*parts]))
    assert len({row["feature"] for row in rows}) == sum(parts.values())
    assert all(0 < row["ratio"] < math.inf for row in rows)


def test_the_shapes_have_the_published_sizes():
    counts = [tts_jax.LanguageModel.from_config(each).parameter_count for each in shapes.FOR_COSTS.values()]
    assert counts[:2] == [8_190_735_360, 30_532_122_624]
    assert 34e9 < counts[2] < 35e9


def test_every_engine_decodes_the_same_prompts(target, drafter, tmp_path):
    (program := tmp_path / "llama").write_text(
        '#!/bin/sh\necho "$@" "decoded   7 tokens in  0.5 seconds" >&2'
    )
    program.chmod(0o755)
    engine, programs = tts_jax.load(target, drafter=drafter), [LlamaCpp(program, "-m a")]
    rows = decoding.compare(engine, RECORDS, [0], 10, ["float32"], lookups=True, programs=programs)
    rows = {row["arm"].split(" (")[0]: row for row in rows}
    assert rows["tts-jax"]["tokens"] == rows["tts-jax, ngram"]["tokens"] == 20
    # The first token of each answer comes with prefill in transformers.
    assert rows["transformers, plain"]["tokens"] == rows["tts-jax, plain"]["tokens"] - 2
    assert rows["llama.cpp -m a"]["tts-jax over it"] == pytest.approx(rows["tts-jax"]["tokens/s"] / 14)


def test_a_pruned_drafter_lacks_its_middle_layer(tmp_path):
    folder = str(tiny.save(tiny.model(num_hidden_layers=3), tmp_path))
    pruned, whole = stand_ins.Pruned(folder).tensors("float32"), tts_jax.load_model(folder, "float32")[1]
    name = "model.layers.{}.mlp.up_proj.weight".format
    assert (name(2) in pruned, (pruned[name(1)] == whole[name(2)]).all()) == (False, True)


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
def test_longer_drafts_of_a_perfect_drafter_rank_higher(target):
    grid = [Shape(1, length, length) for length in (1, 2, 3)]
    rows = ranking.rank(tts_jax.load(target, drafter=target), RECORDS, 12, grid)
    assert [row["tokens/s, all"] for row in rows] == pytest.approx([2000, 3000, 4000], rel=0.01)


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
