"""Stacking and fusing, in memory and from disk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch

import tts_jax
from tests.support import authors, qwen, reference, tiny
from tts_jax.drafters.kinds import recognise
from tts_jax.loading import reading
from tts_jax.models import layout
from tts_jax.models.network import quantise

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {},
    "qwen3_moe": {"decoder_sparse_step": 2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["full_attention", "linear_attention", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "phi3": {},
    "gpt_oss": {},
}


def three_layers(family):
    return tiny.model(family, num_hidden_layers=3, **FAMILIES[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_unpacking_gives_the_state_dict_back(family):
    built = three_layers(family)
    model = tts_jax.LanguageModel.from_config(built.config.to_dict())
    state_dict = {name: tensor.numpy() for name, tensor in built.state_dict().items()}
    tensors = jax.device_get(model.arrange(state_dict))
    assert {name: x.shape for name, x in tensors.items()} == model.shapes
    np.testing.assert_equal(layout.published(model.config, model.packing.unpack(tensors), True), state_dict)


@pytest.mark.parametrize("name", authors.DRAFTERS)
def test_unpacking_undoes_the_packing_of_a_drafter(name):
    model, rng = recognise(authors.DRAFTERS[name]().config), np.random.default_rng(0)
    unpacked = {name: rng.standard_normal(shape) for name, shape in model.unpacked_shapes.items()}
    packed = model.packing.pack(unpacked)
    assert {name: x.shape for name, x in packed.items()} == model.shapes
    np.testing.assert_equal(model.packing.unpack(packed), unpacked)


@pytest.mark.parametrize("piece", [pytest.param(1, marks=pytest.mark.full), 700, 2**22])
@pytest.mark.parametrize("family", FAMILIES)
def test_loading_in_pieces_of_any_size_is_arranging(family, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE", piece)
    folder = tiny.save(built := three_layers(family), tmp_path)
    loaded, arranged = tts_jax.load_model(folder)[1], reference.in_memory(built, jnp.bfloat16)[1]
    np.testing.assert_equal(jax.device_get(loaded), jax.device_get(arranged))


def test_int8_is_made_from_small_pieces_and_compiles_nothing(tmp_path, monkeypatch, compilations):
    folder, sizes = tiny.save(three_layers("qwen3_5_moe_text"), tmp_path), []

    def spy(matrix, *results, original=reading._quantise):
        sizes.append(matrix.size)
        original(matrix, *results)

    monkeypatch.setattr(reading, "_PIECE", 4000)
    monkeypatch.setattr(reading, "_BLOCK", 100)
    monkeypatch.setattr(reading, "_quantise", spy)
    loaded = tts_jax.load_model(folder, jnp.float32, int8=True)[1]
    assert max(sizes) <= 4000
    assert not compilations
    expected = quantise(tts_jax.load_model(folder, jnp.float32)[1])
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6), loaded, expected)


def test_a_bare_state_dict_is_told_to_be_arranged():
    built = tiny.model()
    decoder, _ = reference.speculating(built, "none")
    bare = tts_jax.Weights({name: tensor.numpy() for name, tensor in built.state_dict().items()})
    with pytest.raises(tts_jax.CheckpointError, match=r"model\.arrange"):
        decoder.init(bare, jax.random.key(0), [[1]], [1], tts_jax.Sampling())


def test_a_stack_that_is_only_partly_in_fp8_is_refused(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path / "fp8")
    qwen.round_to_fp8(folder, tmp_path / "dequantised")
    stored, name = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        "model.layers.1.mlp.down_proj.weight",
    )
    stored[name] = stored[name].float()
    del stored[f"{name}_scale_inv"]
    safetensors.torch.save_file(stored, tmp_path / "mixed")
    (tmp_path / "mixed").replace(folder / "model.safetensors")
    with pytest.raises(tts_jax.CheckpointError, match=r"only some .*down_proj"):
        tts_jax.load_model(folder)


@pytest.mark.parametrize("projections", [tts_jax.LoRA().projections, ("v_proj", "k_proj", "up_proj")])
def test_a_fused_lora_corrects_each_projection_by_its_own_factors(projections):
    model, tensors = reference.in_memory(three_layers("qwen3_moe"))
    lora, packing, rng = tts_jax.LoRA(2, 6.0, projections), model.packing, np.random.default_rng(0)
    parameters = {
        name: rng.standard_normal(x.shape, np.float32) for name, x in lora.fresh(tensors, packing).items()
    }
    merged = packing.unpack(jax.device_get({**tensors, **lora.merge(parameters, tensors, packing)}))

    factors, changed = packing.unpack(parameters), 0
    for name, expected in packing.unpack(jax.device_get(tensors)).items():
        if name.endswith(tuple(f".{projection}.weight" for projection in projections)):
            down, up = (factors[name.replace(".weight", f".lora_{letter}.weight")] for letter in "AB")
            expected, changed = expected + 3 * up @ down, changed + 1
        np.testing.assert_allclose(merged[name], expected, atol=1e-5, err_msg=name)
    assert 2 * changed == len(factors) > 0
