"""That the benchmarks run and count the right things. No test depends on a speed."""

import json
import math
import sys

import huggingface_hub
import pytest
from typer.testing import CliRunner

import tts_jax
from benchmarks import (
    bandwidth,
    costs,
    decoding,
    features,
    grammars,
    growth,
    int8,
    kernels,
    processes,
    rules,
    shapes,
    sharded,
    start,
    tables,
    workload,
)
from tests.support import tiny
from tts_jax.bench import stand_ins
from tts_jax.options import MeshShape

LLAMA_CPP = {
    "llama-speculative-simple": "encoded   30 tokens in  9.0 seconds\ndecoded   7 tokens in  0.5 seconds",
    "llama-completion": "prompt eval time =  900.00 ms /  30 tokens\n  eval time =  250.00 ms /   5 runs",
}


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr(bandwidth, "_BYTES", 2**24)


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    return path


@pytest.mark.full
def test_the_table_of_costs_is_filled():
    configs = {name: tiny.config(name, num_hidden_layers=8).to_dict() for name in ("qwen3", "qwen3_moe")}
    rows = list(costs.table(configs, contexts=[256], batches=[2], beside_peer=True))
    assert sum(bool(row["target"]) for row in rows) == 12
    assert all(math.isfinite(row["value"]) for row in rows)


@pytest.mark.full
def test_every_feature_is_timed_beside_something():
    configs = {name: tiny.config(name, num_hidden_layers=4).to_dict() for name in ("qwen3", "qwen3_moe")}
    parts = {"families": 8, "drafters": 5, "rules": 7, "interfaces": 4, "files": 3}
    rows = list(features.table(configs, 100, [*parts]))
    assert len({row["feature"] for row in rows}) == sum(parts.values())
    assert all(0 < row["ratio"] < math.inf for row in rows)


def test_the_shapes_have_the_published_sizes():
    counts = [tts_jax.LanguageModel.from_config(each).parameter_count for each in shapes.FOR_COSTS.values()]
    assert counts[:2] == [8_190_735_360, 30_532_122_624]
    assert 34e9 < counts[2] < 35e9


@pytest.mark.full
def test_every_engine_decodes_the_same_prompts(target, drafter, prompts, tmp_path):
    for name, log in LLAMA_CPP.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{log}" >&2')
        (tmp_path / name).chmod(0o755)
    rows = decoding.measure(
        str(target),
        str(drafter),
        int8=True,
        prompts=prompts,
        temperature=[0],
        max_tokens=10,
        plain_tokens=4,
        llama_cpp=tmp_path,
        llama_arm=["-m /models/a", "-m b --spec-type c"],
    )
    rows = {row["arm"].split(" (")[0]: row for row in rows}
    ours = {"tts-jax": 20, "tts-jax, plain": 8, "tts-jax int8": 20, "tts-jax int8, plain": 8}
    assert {name: rows[name]["tokens"] for name in ours} == ours
    # The first token of each answer comes with prefill in transformers.
    assert rows["transformers, plain"]["tokens"] == 6
    assert [name for name, row in rows.items() if row["share of bandwidth"]] == [*ours][1::2]
    for name, speed in {"llama.cpp -m a": 20, "llama.cpp -m b --spec-type c": 14}.items():
        assert rows[name]["tts-jax int8 over it"] == pytest.approx(rows["tts-jax int8"]["tokens/s"] / speed)


def test_a_command_is_measured_from_outside():
    script = "import json; held = bytearray(b'x') * 2**28; print(json.dumps({'tokens': 3}), flush=True)"
    done = processes.run([sys.executable, "-c", f"{script}; {script}"])
    assert (done.tokens, done.peak_bytes > 2**29) == (6, True)
    endless = processes.run([sys.executable, "-c", "while True: print(1)"], until_output=True)
    assert len(endless.arrivals) == 1
    with pytest.raises(tts_jax.Error, match="failed: no luck"):
        processes.run([sys.executable, "-c", "raise SystemExit('no luck')"], until_output=True)


def test_an_empty_cache_keeps_only_the_weights():
    script = (
        "import json, jax, huggingface_hub.constants as hub, tts_jax.system.storage as ours;"
        "programs = jax.config.jax_compilation_cache_dir;"
        "print(json.dumps([hub.HF_HUB_CACHE, ours.cache_folder().exists(), programs]))"
    )
    with processes.empty_cache() as environment:
        found = json.loads(processes.run([sys.executable, "-c", script], environment).output)
    assert found == [huggingface_hub.constants.HF_HUB_CACHE, False, None]


def test_prefill_is_printed_beside_transformers(target):
    arguments = ["--model", str(target), "--part", "prefill", "--prompt-tokens", "20", "--repeats", "1"]
    done = CliRunner().invoke(tables.command(start.measure), arguments, catch_exceptions=False)
    assert (
        "| seconds to | tts-jax | transformers | ratio |\n|---|---|---|---|\n| prefill of 20 " in done.stdout
    )
    done = CliRunner().invoke(tables.command(start.measure), ["--part", "none"])
    assert (done.exit_code, "there is no part 'none'" in done.stderr) == (2, True)


@pytest.mark.full
def test_starts_pauses_and_memory_are_measured(target):
    cold, later, pauses, *peaks = start.measure(str(target), ["first-token", "pause"], 1, answer_tokens=200)
    assert cold["transformers"] == later["transformers"]
    assert 1 < pauses["pieces"] <= 201
    assert [row["weights"] * 2**30 for row in peaks] == [4 * tiny.model().num_parameters()] * 2


@pytest.mark.full
def test_both_commands_answer_the_whole_file(target, prompts):
    assert [row["tokens"] for row in workload.measure(str(target), prompts, max_tokens=5)] == [10] * 3


def test_a_pruned_drafter_lacks_its_middle_layer(tmp_path):
    folder = str(tiny.save(tiny.model(num_hidden_layers=3), tmp_path))
    pruned, whole = stand_ins.Pruned(folder).tensors("float32"), tts_jax.load_model(folder, "float32")[1]
    name = "model.layers.0.mlp.gate_up_proj.weight"
    assert pruned[name].tolist() == whole[name][::2].tolist()


@pytest.mark.full
def test_every_exact_rule_accepts_all_of_a_perfect_drafter(target, prompts):
    rows = rules.measure(str(target), str(target), prompts, 1, max_tokens=12, drafts=2, draft_length=2)
    plain, *exact, inexact = (row["block efficiency"] for row in rows)
    assert (plain, exact) == (1, pytest.approx([3] * 7, abs=1e-3))
    assert inexact < 2.9


@pytest.mark.full
def test_a_sharded_step_gathers_logits_alone():
    config = tiny.config("qwen3_5_moe_text", num_hidden_layers=8, layer_types=None, hidden_size=64).to_dict()
    figures = [
        row["figure"] for row in sharded.sharded_step(config, MeshShape(tensor=4, expert=2), context=300)
    ]
    gathered = [figure for figure in figures if figure.startswith("all-gather")]
    assert gathered
    assert all(figure.endswith(",256]") for figure in gathered)


def test_int8_moves_the_distribution_a_little(target, prompts):
    (row,) = int8.measure(str(target), prompts, max_tokens=20)
    assert 0 < float(row["mean KL"]) < 0.05


@pytest.mark.full
def test_growth_counts_every_token():
    assert [row["tokens"] for row in growth.measure([3], [600])] == [48, 600]


@pytest.mark.full
def test_each_kernel_is_timed():
    rows = list(kernels.measure(layers=2, width=32, context=40))
    assert len(rows) == 15
    assert all(row["multiply-adds"] > 0 < row["bytes"] for row in rows)


@pytest.mark.full
def test_only_answers_with_a_schema_are_valid(target, monkeypatch):
    monkeypatch.setattr(grammars, "TASKS", {"Pick": grammars._object(a={"enum": ["a", 12]})})
    rows = list(grammars.measure(str(target), "ngram", temperature=[0], max_tokens=16))
    assert [row["valid of finished"][0] for row in rows] == ["0", "1", "1"]
    assert rows[0]["over unconstrained"] == 1
