import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import transformers
from typer.testing import CliRunner

import tts_jax
from tests.cli.test_resume import COMMAND
from tests.support import authors, reference, tiny
from tts_jax.cli.main import app
from tts_jax.distill import students
from tts_jax.distill.workspace import Workspace
from tts_jax.drafters.kinds import recognise
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.export import as_published
from tts_jax.loading.tensors import TensorFiles
from tts_jax.options import DistillOptions

SMALL = (
    "length = 48\nanswers = 256\nroots = 8\ndraft-length = 2\ndraft-vocabulary = 200\nlearning-rate = 5e-3\n"
)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its next token depends mostly on the last one, which a few steps can learn."""
    built = tiny.model(num_hidden_layers=4)
    built.model.embed_tokens.weight.mul_(10)
    built.lm_head.weight.mul_(3)
    return tiny.save(built, tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def distill(teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "bc"}')

    def invoke(*arguments, steps=1200):
        Path("run.toml").write_text(f"{SMALL}steps = {steps}")
        command = ["distill", "--model", teacher, "--config", "run.toml", "--output", "out", *arguments]
        return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)

    return invoke


def held_out(done):
    return [float(x) for x in re.findall(r"held-out acceptance length ([\d.]+)", done.stderr)]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("eagle3", []),
        pytest.param("dflash", ["--prompts", "prompts.jsonl"], marks=pytest.mark.full),
        pytest.param("pard", ["--prompts", "prompts.jsonl"], marks=pytest.mark.full),
        pytest.param("model", [], marks=pytest.mark.full),
    ],
)
def test_a_distilled_drafter_is_accepted_and_loads_in_its_authors_code(kind, source, distill, teacher):
    done = distill("--kind", kind, *source, steps=150 if kind == "eagle3" else 1200)
    assert done.exit_code == 0
    assert held_out(done)[-1] > held_out(done)[0] + 0.03
    engine = tts_jax.load(teacher, drafter="out", drafts=1, draft_length=2, adapt="off")
    assert engine.generate("hi", seed=0, max_tokens=100, ignore_eos=True).stats.acceptance_length > 1.3

    config = transformers.AutoConfig.from_pretrained("out")
    builders = {"eagle3": authors.specforge.LlamaForCausalLMEagle3, "dflash": authors.zlab.DFlashDraftModel}
    built = builders.get(kind, transformers.AutoModelForCausalLM.from_config)(config)
    missing, unexpected = built.load_state_dict(
        safetensors.torch.load_file("out/model.safetensors"), strict=False
    )
    assert (missing, unexpected) == (["embed_tokens.weight"] * (kind == "eagle3"), [])


@pytest.mark.parametrize(
    ("width", "heads", "expected"), [(5120, (24, 4), (20, 4)), (32, (6, 3), (4, 1)), (32, (8, 2), (8, 2))]
)
def test_transformers_reads_the_config_of_an_eagle3_for_any_target(width, heads, expected, tmp_path):
    sizes = {"hidden_size": width, "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    tiny.config("qwen3", num_hidden_layers=4, **sizes).save_pretrained(tmp_path)
    target, options = Checkpoint(str(tmp_path)), DistillOptions(kind="eagle3", output="out")
    config = students.fitted(students.student_config(options, target, target, mask=0), target)
    read = transformers.AutoConfig.for_model(**config)
    assert (read.num_attention_heads, read.num_key_value_heads, read.head_dim) == (*expected, 16)


@pytest.mark.parametrize(("kept", "maps"), [(256, set()), (200, {"d2t", "t2d"})])
def test_an_eagle3_has_maps_only_for_a_reduced_vocabulary(kept, maps, teacher):
    target, options = (
        Checkpoint(str(teacher)),
        DistillOptions(kind="eagle3", output="out", draft_vocabulary=kept),
    )
    student = recognise(students.student_config(options, target, target, mask=0))
    zeros = {name: np.zeros(shape) for name, shape in student.shapes.items()}
    assert as_published(student, zeros).keys() & {"d2t", "t2d"} == maps


@pytest.mark.full
def test_prompts_that_are_too_long_are_left_out_and_counted(distill):
    """One fills the length, and one the model's context."""
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": "a" * size}) for size in (40, 1, 3000)))
    done = distill("--kind", "model", "--prompts", "prompts.jsonl", steps=1)
    assert done.exit_code == 0
    assert "Left out 2 of 3 prompts" in done.stderr


@pytest.mark.full
def test_a_killed_run_resumes_to_the_same_weights(distill, teacher, monkeypatch):
    Path("texts.jsonl").write_text(json.dumps({"text": "the cat sat on the mat. " * 10}))
    arguments = ("--kind", "dflash", "--texts", "texts.jsonl", "--minutes", 1e6)
    assert distill(*arguments, steps=20).exit_code == 0
    shutil.move("out", "whole")

    def save_and_die(self, state, packing, save=Workspace.save):
        save(self, state, packing)
        if state.steps > 5:
            raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "save", save_and_die)
        assert distill(*arguments, steps=20).exit_code == 9
    assert not Path("out/config.json").exists()
    assert "add --resume" in distill(*arguments, steps=20).stderr
    assert "seed 0, not 1" in distill(*arguments, "--resume", "--seed", 1, steps=20).stderr

    other = shutil.copytree(teacher, "other")
    tiny.edit_json(
        Path("out/training/settings.json"), model=other, identities={other: Checkpoint(other).identity}
    )
    tiny.save(tiny.model(num_hidden_layers=4), other)
    assert "other have changed" in distill(*arguments, "--resume", "--model", other, steps=20).stderr
    shutil.copy("whole/training/settings.json", "out/training")

    resumed = distill(*arguments, "--resume", steps=20)
    assert "step 1:" not in resumed.stderr
    assert tts_jax.load(teacher, drafter="out").decoder.drafter.window == 36
    for layer in authors.zlab.DFlashDraftModel(transformers.AutoConfig.from_pretrained("out")).layers:
        assert (layer.self_attn.sliding_window, layer.self_attn.is_causal) == (36, False)
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.full
def test_a_run_resumes_after_a_real_kill(distill, teacher):
    Path("run.toml").write_text(f"{SMALL}steps = 1200")
    command = [
        *COMMAND,
        "distill",
        "--model",
        teacher,
        "--config",
        "run.toml",
        "--output",
        "out",
        "--kind",
        "model",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("20%"))
        process.kill()
    resumed = distill("--kind", "model", "--resume")
    assert (resumed.exit_code, "step 1:" in resumed.stderr, "step 1200:" in resumed.stderr) == (
        0,
        False,
        True,
    )


@pytest.mark.full
@pytest.mark.parametrize("kind", ["pard", "dflash"])
def test_a_target_with_experts_and_recurrent_layers(kind, distill):
    built = tiny.model(
        "qwen3_5_moe_text", num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2
    )
    assert distill("--kind", kind, "--model", tiny.save(built, Path("hybrid")), steps=5).exit_code == 0
    result = tts_jax.load("hybrid", drafter="out").generate("hi", raw=True, temperature=0, max_tokens=9)
    reference.assert_greedy(built, list(b"hi"), result.token_ids)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--kind", "dflash", "--prompts", "empty.jsonl"], "empty.jsonl holds no prompts"),
        (["--kind", "dflash", "--texts", "empty.jsonl"], "empty.jsonl holds no"),
        (["--kind", "dflash", "--texts", "."], "did not write"),
        (["--kind", "medusa"], "kind cannot be 'medusa'"),
        ([], "kind is missing"),
        (["--kind", "model", "--layers", 9], "has 4 layers"),
        (["--kind", "eagle3", "--base", "x"], "base is for"),
        (
            ["--kind", "pard", "--prompts", "prompts.jsonl", "--length", 8],
            "every prompt in prompts.jsonl fills",
        ),
        (["--kind", "pard", "--output", ".", "--resume"], "was not written by distill"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused_before_anything_is_read_or_written(arguments, cause, distill, monkeypatch):
    Path("empty.jsonl").write_text("\n")
    monkeypatch.delattr(TensorFiles, "read")
    done = distill(*arguments)
    assert done.exit_code == 2
    assert cause in done.stderr
    assert not Path("out").exists()
