import json

import jax
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tts_jax
from benchmarks import shapes
from tests.support import qwen, tiny
from tts_jax.bench import stand_ins
from tts_jax.loading import hardware, meshes
from tts_jax.loading.checkpoint import Checkpoint
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.options import EngineOptions, MeshShape
from tts_jax.system.progress import silent


def pair_of(model, **options):
    return Pair(EngineOptions(model=model, **options), {}, on_cpu=False, fetches=False)


def described(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return pair_of(folder, **options)


def size(arrays):
    return sum(x.nbytes for x in jax.tree.leaves(arrays))


@pytest.mark.parametrize("int8", [False, True])
def test_a_drafter_s_own_embedding_is_counted(int8, target, tmp_path):
    config = tiny.config("llama", num_hidden_layers=8).to_dict()
    drafter = stand_ins.write_random(
        tmp_path / "drafter", shapes.dflash_for(config) | {"num_hidden_layers": 1}
    )
    model = stand_ins.describe(tmp_path / "model", config)

    def counted():
        pair = pair_of(model, drafter=drafter, int8_drafter=int8)
        return Budget(pair, MeshShape(), 0).footprint(1, 256).drafter

    borrowing, file = counted(), tmp_path / "drafter" / "model.safetensors"
    table = safetensors.numpy.load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | {"embed_tokens.weight": table}, file)
    assert counted() - borrowing == (table.size + 4 * len(table) if int8 else 2 * table.size)


def test_a_speculator_s_embedding_is_counted_before_it_is_downloaded(tmp_path):
    layer = shapes.tiny(shapes.QWEN3_8B) | {"model_type": "llama", "num_hidden_layers": 1}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": 64}
    drafter = Checkpoint(stand_ins.describe(tmp_path, config | {"architectures": ["Eagle3Speculator"]}))
    assert "embed_tokens.weight" in drafter.model.borrowable
    assert "embed_tokens.weight" in drafter.abstract_tensors("bfloat16", int8=False)


def test_modules_that_fp8_leaves_alone_are_counted_in_full(tmp_path):
    folder = tiny.save(tiny.model("qwen3_5_text"), tmp_path / "fp8")
    whole = safetensors.numpy.load_file(folder / "model.safetensors")
    qwen.round_to_fp8(folder, tmp_path / "dequantised")
    kept = {name: x for name, x in whole.items() if "in_proj_qkv" in name or "self_attn" in name}
    rounded = safetensors.torch.load_file(folder / "model.safetensors")
    stored = {name: x for name, x in rounded.items() if name.removesuffix("_scale_inv") not in kept}
    safetensors.torch.save_file(
        stored | {name: torch.tensor(x) for name, x in kept.items()}, folder / "model.safetensors"
    )
    modules = [
        name.removesuffix(".weight").replace("model.layers", "model.language_model.layers") for name in kept
    ]
    quantisation = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": modules}
    tiny.edit_json(folder / "config.json", quantization_config=quantisation)
    pair = pair_of(folder, drafter="none")
    assert Budget(pair, MeshShape(), 0).footprint(1, 256).weights == size(pair.load(None, silent))


@pytest.mark.parametrize(
    ("memory", "mesh"), [(80e9, "tensor=4,expert=2,data=2"), (24e9, "tensor=4,expert=4")]
)
def test_a_model_spans_nodes_only_if_it_must(memory, mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "device_count", lambda: 16)
    monkeypatch.setattr(hardware, "memory_bytes", lambda devices: memory)
    monkeypatch.setattr(meshes, "node_count", lambda devices: 2)
    assert str(Budget.at_hand(described(tmp_path, shapes.QWEN35_122B), None).shape) == mesh


def test_the_35b_fits_the_share_of_an_h100_that_is_offered(tmp_path, monkeypatch):
    pair, card = described(tmp_path, shapes.QWEN35_35B), 81_559 * 2**20
    monkeypatch.setattr(hardware, "gpu_bytes", lambda: card)
    monkeypatch.setattr(hardware, "memory_bytes", lambda devices: 0.75 * card)
    with pytest.raises(tts_jax.DeviceMemoryError, match=r"XLA_PYTHON_CLIENT_MEM_FRACTION=0\.9,"):
        Budget.at_hand(pair, None).require(1, 36_864)
    monkeypatch.setattr(hardware, "memory_bytes", lambda devices: 0.9 * card)
    assert Budget.at_hand(pair, None).fits(1, 36_864)


@pytest.mark.parametrize(("config", "compiled"), [(shapes.QWEN3_8B, 1016), (shapes.QWEN35_35B, 2233)])
def test_the_working_memory_covers_a_prefill_compiled_for_an_h100(config, compiled, tmp_path):
    """`benchmarks.h100` gives those MiB."""
    working = Budget(described(tmp_path, config), MeshShape(), 0).footprint(1, 32_768).working
    assert compiled <= working / 2**20 < 1.25 * compiled


def test_other_arrays_take_from_the_budget_but_shared_weights_do_not(target, monkeypatch):
    engine, limit = tts_jax.load(target, drafter="none"), hardware.memory_bytes()
    monkeypatch.setattr(hardware, "bytes_in_use", lambda: size(engine.weights) + 1000)
    assert Budget.at_hand(engine.pair, None).memory == limit - 1000
    monkeypatch.setattr(hardware, "bytes_in_use", lambda: limit)
    with pytest.raises(tts_jax.DeviceMemoryError, match=r"in use; what would fit: dropping the engines"):
        Budget.at_hand(pair_of(target), None).require(1, 256)


def test_a_narrower_dtype_and_a_drafter_without_weights_are_offered(target, drafter):
    pair = pair_of(target, drafter=drafter, dtype="float32")
    short = Budget(pair, MeshShape(), 0).footprint(1, 256).total - 1
    assert {"--drafter ngram", "--dtype bfloat16"} < set(Budget(pair, MeshShape(), short).remedies(1, 256))
