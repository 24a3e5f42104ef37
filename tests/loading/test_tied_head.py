"""Checkpoints whose config ties the head to the embedding, and whose files hold a head all the same."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

import tts_jax
from tests.support import reference, tiny
from tts_jax.loading import adapters, tensors
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.models.network import HEAD, TABLE


def stored_twice(folder, change):
    """`change` is added to the last row of the head. None leaves out the embedding."""
    file = tiny.save(tiny.model(tie_word_embeddings=True), folder) / "model.safetensors"
    stored = {name: x.copy() for name, x in safetensors.numpy.load_file(file).items()}
    stored[HEAD] = stored.pop(TABLE) if change is None else stored[TABLE].copy()
    stored[HEAD][-1] += 0 if change is None else change
    safetensors.numpy.save_file(stored, file, {"format": "pt"})
    return stored


@pytest.mark.parametrize("change", [None, 0, 1e-4])
def test_a_head_is_kept_only_if_any_value_differs(change, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE", 1000)
    stored = stored_twice(tmp_path, change)
    model, loaded = tts_jax.load_model(tmp_path, "float32")
    assert loaded.keys() == model.shapes.keys()
    assert (HEAD in loaded) == bool(change)
    assert Checkpoint(str(tmp_path)).shapes_to_load("float32", int8=False).keys() == loaded.keys()
    np.testing.assert_array_equal(loaded.get(HEAD, loaded[TABLE]), stored[HEAD])
    if change is not None:
        assert Checkpoint(str(tmp_path)).model.arrange(stored).keys() == loaded.keys()


def test_the_text_is_that_of_transformers(tmp_path):
    stored_twice(tmp_path, -3 * np.random.default_rng(0).normal(size=32))
    result = tts_jax.load(tmp_path, drafter="none").generate(
        "hello", raw=True, temperature=0, max_tokens=20, ignore_eos=True
    )
    assert 255 in result.token_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    reference.assert_greedy(theirs, list(b"hello"), result.token_ids)


@pytest.mark.parametrize("change", [None, 0, 1])
def test_an_export_of_full_weights_opens_with_what_was_trained(change, tmp_path):
    stored_twice(folder := tmp_path / "drafter", change)
    drafter = Checkpoint(str(folder))
    trained = {name: 2 * x for name, x in jax.device_get(drafter.tensors("float32")).items()}
    manifest = adapters.Manifest.describe(tts_jax.FullWeights(), drafter, drafter)
    adapters.save(tmp_path / "adapter", trained, manifest, drafter.model.packing)
    tts_jax.export(folder, tmp_path / "adapter", new := tmp_path / "new")

    np.testing.assert_equal(jax.device_get(tts_jax.load_model(new, "float32")[1]), trained)
    assert json.loads((new / "config.json").read_text())["tie_word_embeddings"] == (not change)
    assert (new / "model.safetensors").stat().st_mode == (new / "config.json").stat().st_mode
