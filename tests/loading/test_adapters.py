import hashlib
import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import tts_jax
from tests.support import tiny

OPTIONS = {"temperature": 0.5, "seed": 0, "max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def poor_drafter(tmp_path_factory):
    return tiny.save(tiny.model(noise=0.5), tmp_path_factory.mktemp("poor"))


@pytest.fixture(scope="module", params=["lora", pytest.param("full", marks=pytest.mark.full)])
def trained(request, target, poor_drafter, tmp_path_factory):
    engine = tts_jax.load(
        target,
        drafter=poor_drafter,
        adapt="on",
        adapt_weights=request.param,
        learning_rate=3e-3,
        stride=1,
        draft_length=4,
    )
    engine.generate(["a", "b", "c"], **OPTIONS)
    folder = tmp_path_factory.mktemp("saved") / "adapter"
    engine.save_adapter(folder)
    return engine, folder


@pytest.mark.full
def test_a_saved_adapter_serves_what_was_learned(trained):
    engine, folder = trained
    frozen, adapted = (engine.replace(adapt="off", adapter=adapter) for adapter in (None, folder))
    before, after = (each.generate("d", **OPTIONS).stats for each in (frozen, adapted))
    assert after.updates == 0
    assert after.acceptance_length > 1.15 * before.acceptance_length


def test_restoring_and_saving_again_changes_nothing(trained, tmp_path):
    engine, folder = trained
    first = engine.replace(adapt="off", adapter=folder)
    first.generate("d", max_tokens=1)
    first.save_adapter(tmp_path / "again")
    np.testing.assert_equal(*(
        {name: np.asarray(x) for name, x in engine.replace(adapter=each).weights.adapter.items()}
        for each in (folder, tmp_path / "again")
    ))  # fmt: skip


def test_format_2_is_what_is_written(trained):
    """Users keep adapters, so changing anything here needs a new version and a migration."""
    engine, folder = trained
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.metadata(folder)
    is_lora = engine.options.adapt_weights == "lora"
    projections = ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    tensors = sorted(safetensors.numpy.load_file(f"{engine.options.drafter}/model.safetensors").items())
    digests = b"".join(name.encode() + hashlib.sha256(x.astype("<f4")).digest() for name, x in tensors)
    assert stored.custom_metadata == {
        "format_version": 2,
        "lora": {"rank": 16, "alpha": 32.0, "projections": projections} if is_lora else None,
        "drafter": engine.options.drafter,
        "drafter_fingerprint": hashlib.sha256(digests).hexdigest(),
        "target": engine.options.model,
        "target_shape": {
            "vocab_size": 256,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
        },
    }
    shapes = {"lora_A.weight": (16, 32), "lora_B.weight": (48, 16)} if is_lora else {"weight": (48, 32)}
    for ending, shape in shapes.items():
        assert stored.item_metadata[f"model.layers.1.mlp.up_proj.{ending}"].shape == shape


def test_an_adapter_is_never_overwritten(trained):
    engine, folder = trained
    with pytest.raises(tts_jax.CheckpointError, match="exists"):
        engine.save_adapter(folder)


def test_an_adapter_is_tied_to_its_drafter_and_to_its_targets_shapes(
    trained, drafter, poor_drafter, tmp_path
):
    engine, folder = trained
    with pytest.raises(tts_jax.CheckpointError, match=f"{poor_drafter}.*{drafter} has other weights"):
        engine.replace(adapter=folder, drafter=drafter)
    deeper = tiny.save(tiny.model(num_hidden_layers=3), tmp_path / "deeper")
    with pytest.raises(tts_jax.CheckpointError, match=f"made for {engine.options.model}.*not for {deeper}"):
        engine.replace(adapter=folder, model=deeper)

    fine_tune, moved = drafter, shutil.copytree(poor_drafter, tmp_path / "moved")
    assert engine.replace(adapter=folder, model=fine_tune, drafter=moved, dtype="bfloat16").weights.adapter
    tensors = {name: x.copy() for name, x in safetensors.numpy.load_file(moved / "model.safetensors").items()}
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1e-3
    safetensors.numpy.save_file(tensors, moved / "model.safetensors")
    with pytest.raises(tts_jax.CheckpointError, match="has other weights"):
        engine.replace(adapter=folder, drafter=moved)


def test_a_newer_damaged_or_foreign_folder_is_refused(trained, tmp_path):
    engine, folder = trained
    newer, damaged, cut = (shutil.copytree(folder, tmp_path / name) for name in ("newer", "damaged", "cut"))
    (cut / "_CHECKPOINT_METADATA").write_bytes((cut / "_CHECKPOINT_METADATA").read_bytes()[:50])
    manifest = json.loads((newer / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    tiny.edit_json(newer / "_CHECKPOINT_METADATA", custom_metadata={**manifest, "format_version": 3})
    for path in damaged.glob("**/d/*"):
        path.write_bytes(path.read_bytes()[:100])

    causes = {
        newer: "format 3",
        cut: "_CHECKPOINT_METADATA is damaged",
        damaged: "damaged",
        engine.options.model: "not saved by",
        tmp_path / "x": "no such",
    }
    for adapter, cause in causes.items():
        with pytest.raises(tts_jax.CheckpointError, match=cause):
            tts_jax.load(engine.options.model, drafter=engine.options.drafter, adapter=adapter)
