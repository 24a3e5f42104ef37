"""Files that 0.1.0 wrote for drafters which are now read otherwise. README.md says what the archive holds."""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import tts_jax
from tests.released.test_formats import invoke
from tts_jax.loading import adapters
from tts_jax.loading.checkpoint import Checkpoint

DRAFTERS = ["eagle3-true", "eagle3-false", "dflash-causal", "tied"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("0.1.0-readings.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_drafts_as_it_did(name, **options):
    engine = tts_jax.load(
        "target", drafts=1, draft_length=2, stride=1, adapt="off", dtype="float32", **options
    )
    greedy = tts_jax.Sampling(temperature=0.0)
    state = engine.decoder.init(engine.weights, jax.random.key(0), [[5, 6, 7, 8]], [4], greedy, capacity=32)
    logits = engine.decoder.draft(engine.weights, state)[1].logits[0, :2]
    np.testing.assert_allclose(logits, np.load("draft-logits.npz")[name], atol=1e-3)


@pytest.mark.parametrize(
    "name", [DRAFTERS[0], *(pytest.param(x, marks=pytest.mark.full) for x in DRAFTERS[1:])]
)
def test_an_adapter_drafts_with_the_network_that_it_was_trained_for(name):
    assert_drafts_as_it_did(name, drafter=name, adapter=f"{name}-adapter")


@pytest.mark.full
@pytest.mark.parametrize("name", DRAFTERS)
def test_its_export_drafts_the_same(name):
    tts_jax.export(name, f"{name}-adapter", "exported")
    assert_drafts_as_it_did(name, drafter="exported")


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_reading_is_kept_when_the_adapter_is_saved_again_or_exported(name):
    target, now = Checkpoint("target"), Checkpoint(name)
    saved = adapters.SavedAdapter.open(Path(f"{name}-adapter"), target, now)
    assert saved.drafter.files.model != now.files.model
    assert adapters.Manifest.describe(saved.manifest.trains, target, saved.drafter) == saved.manifest
    tts_jax.export(name, f"{name}-adapter", "exported")
    assert Checkpoint("exported").files.model == saved.drafter.files.model


def test_a_distilled_eagle3_opens_with_its_maps_of_the_whole_vocabulary():
    assert "d2t" in safetensors.numpy.load_file("eagle3-distilled/model.safetensors")
    assert "d2t" not in tts_jax.load("target", drafter="eagle3-distilled").weights.drafter


@pytest.mark.full
def test_its_run_resumes_with_the_heads_that_it_began_with():
    folder = Path("eagle3-distilled")
    config, tensors = (
        (folder / "config.json").read_text(),
        safetensors.numpy.load_file(folder / "model.safetensors"),
    )
    for name in ("config.json", "model.safetensors"):
        (folder / name).rename(name)
    invoke(f"distill --config distill.toml --output {folder} --resume")
    assert json.loads((folder / "config.json").read_text()) == json.loads(config)
    again = safetensors.numpy.load_file(folder / "model.safetensors")
    assert tensors.keys() - again.keys() == {"d2t", "t2d"}
    for name, tensor in again.items():
        np.testing.assert_allclose(tensor, tensors[name], atol=2e-5, err_msg=name)


def test_a_benchmark_resumes_with_its_records_and_generation_config_read_as_they_were():
    Path("target/generation_config.json").write_text('{"no_repeat_ngram_size": 3}')
    before = json.loads(Path("bench/measurements.json").read_text())["measurements"]
    invoke("bench --config bench.toml --resume")
    assert json.loads(Path("bench/measurements.json").read_text())["measurements"] == before
    assert Path("bench/report.html").exists()
