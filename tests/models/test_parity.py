"""Our logits against those of transformers, through prefill, a branching tree and a commit."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import tts_jax
from tests.support import qwen, reference, tiny
from tts_jax.models.block import Block
from tts_jax.models.network import quantise

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

ORIGINAL = {"original_max_position_embeddings": 64, "factor": 8.0}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {**ORIGINAL, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL,
}


def logits_and_texts(model, tensors, prompt, cache=None):
    """Logits at every node of a tree and after committing one path, with the text behind each."""
    drafts, tail = [[5, 6, 7], [5, 9, 10], [11, 12, 13]], [20, 21]
    tree = jax.tree.map(
        lambda x: x[None], tts_jax.Tree.from_drafts(prompt[-1], jnp.array(drafts), jnp.full(3, 3), 9)
    )

    @jax.jit
    def run(tensors, cache):
        module, cache = model.bind(tensors), cache or model.empty_cache(tensors, 1, 128)
        prefill = module.read(Block.from_text(jnp.array([prompt]), cache), cache)
        cache = cache.append(prefill.entries, jnp.array([len(prompt) - 1]))
        scored = module.read(Block.from_tree(tree, cache), cache)
        cache = cache.commit(scored.entries, jnp.array([[0, 1, 4, 7]]), jnp.array([3]))
        after = module.read(Block.from_text(jnp.array([tail]), cache), cache)
        return module.logits(jnp.concatenate([prefill.hidden, scored.hidden, after.hidden], 1))[0]

    nodes = [[], [5], [11], [5, 6], [5, 9], [11, 12], [5, 6, 7], [5, 9, 10], [11, 12, 13]]
    return run(tensors, cache), [*nodes, [5, 9, 20], [5, 9, 20, 21]]


def expected_logits(built, prompt, endings):
    later = [reference.logits(built, prompt + ending)[-1] for ending in endings]
    return np.concatenate([reference.logits(built, prompt), later])


def assert_parity(built, folder, tolerance, mesh=None):
    prompt = np.random.default_rng(0).integers(0, 250, 90).tolist()
    ours, endings = logits_and_texts(*tts_jax.load_model(folder, jnp.float32, mesh=mesh), prompt)
    np.testing.assert_allclose(ours, expected_logits(built, prompt, endings), atol=tolerance, rtol=0)


def in_full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


# The quick cases of test_families.py have linear scaling and YaRN.
@pytest.mark.parametrize(
    ("family", "rope"),
    [
        case if case in [("llama", "llama3"), ("qwen3", "default")] else in_full(*case)
        for case in itertools.product(["llama", "qwen3"], ROPES)
    ],
)
def test_each_family_and_rope(family, rope, tmp_path):
    parameters = {"rope_type": rope, "rope_theta": 1000.0, **ROPES[rope]}
    built = tiny.model(family, rope_parameters=parameters, max_position_embeddings=512)
    assert_parity(built, tiny.save(built, tmp_path), 1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        in_full({"tie_word_embeddings": True}),
        {"attention_bias": True, "mlp_bias": True},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                **ORIGINAL,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 1.0,
            }
        },
    ],
    ids=["tied", "biases", "yarn-options"],
)
def test_variants_in_shards(overrides, tmp_path):
    built = tiny.model(**overrides)
    assert_parity(built, tiny.save(built, tmp_path, max_shard_size="20KB"), 1e-4)
    assert (tmp_path / "model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    ("family", "fused", "overrides"),
    [
        in_full("qwen3_moe", False, {}),
        ("qwen3_moe", True, {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        in_full("qwen3_5_text", False, {"tie_word_embeddings": True}),
        ("qwen3_5_moe_text", False, {}),
    ],
)
def test_experts_and_recurrent_layers(family, fused, overrides, tmp_path):
    built = tiny.model(family, **overrides)
    assert_parity(built, tiny.save(built, tmp_path, save_original_format=not fused), 1e-4)
    names = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in names) == fused


@pytest.mark.parametrize(
    ("family", "overrides", "stacks"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2}, [3, 2]),
        in_full(
            "qwen3_5_text",
            {"layer_types": [f"{kind}_attention" for kind in ("linear", "full", "full", "linear", "full")]},
            [2, 2, 1],
        ),
    ],
)
def test_layers_past_the_last_whole_period(family, overrides, stacks, tmp_path, monkeypatch):
    built = tiny.model(family, num_hidden_layers=5, **overrides)
    folder = tiny.save(built, tmp_path)
    if family == "qwen3_5_text":
        # This deep, transformers' own rounding is 1.2e-4. Its DeltaNet asks for float32 by name.
        built = built.double()
        monkeypatch.setattr(torch, "float32", torch.float64)
        monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    assert_parity(built, folder, 1e-4)
    shapes = tts_jax.LanguageModel.from_config(built.config.to_dict()).shapes
    assert [shape[0] for name, shape in shapes.items() if "input_layernorm" in name] == stacks


def test_a_vision_language_checkpoint(hybrid):
    assert_parity(hybrid.built, hybrid.folder, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_moe"])
def test_fp8_agrees_with_its_dequantised_weights(family, tmp_path):
    folder = tiny.save(tiny.model(family), tmp_path / "fp8")
    built = qwen.round_to_fp8(folder, tmp_path / "dequantised")
    assert_parity(built, folder, 1e-4)
    stored = tts_jax.load_model(folder)[1]["model.layers.0.mlp.experts.gate_up_proj"]
    assert stored.values.dtype == jnp.float8_e4m3fn


def test_older_spelling_of_a_config(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
    built = tiny.model(rope_parameters=rope, num_key_value_heads=4, head_dim=8)
    path = tiny.save(built, tmp_path) / "config.json"
    config = json.loads(path.read_text())
    for key in ("rope_parameters", "num_key_value_heads", "head_dim"):
        del config[key]
    path.write_text(
        json.dumps({**config, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}})
    )
    assert_parity(built, tmp_path, 1e-4)


@pytest.mark.real
@pytest.mark.parametrize("name", [SMALL, in_full(MEDIUM)])
def test_real_weights(name):
    assert_parity(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), name, 1e-3)


@pytest.mark.real
def test_bfloat16_is_no_less_accurate_than_in_transformers():
    prompt = transformers.AutoTokenizer.from_pretrained(SMALL).encode("The tide rises twice a day because")
    ours, endings = logits_and_texts(*tts_jax.load_model(SMALL, jnp.bfloat16), prompt)
    exact, theirs = (
        expected_logits(
            transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype), prompt, endings
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices round the inputs to bfloat16")
@pytest.mark.parametrize("tied", [False, True])
def test_int8_computes_with_the_rounded_weights(tied):
    built, prompt = tiny.model(tie_word_embeddings=tied), [1, 2, 3, 4]
    model, tensors = reference.in_memory(built)
    for weight in built.parameters():
        if weight.ndim == 2:
            scales = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / scales).round() * scales)
    ours, endings = logits_and_texts(model, quantise(tensors), prompt)
    # Activations keep 16 bits.
    np.testing.assert_allclose(ours, expected_logits(built, prompt, endings), atol=3e-3)


@pytest.mark.parametrize("family", ["llama", in_full("qwen3_5_text")])
def test_a_bfloat16_cache_holds_what_was_committed(family):
    """With float32 weights, its rounding is the only error."""
    built, prompt = tiny.model(family), np.random.default_rng(0).integers(0, 250, 90).tolist()
    model, tensors = reference.in_memory(built)
    cache = model.empty_cache(reference.in_memory(built, jnp.bfloat16)[1], 1, 128)
    assert cache.layers[-1].keys.dtype == jnp.bfloat16
    ours, endings = logits_and_texts(model, tensors, prompt, cache)
    errors = np.abs(ours - expected_logits(built, prompt, endings)).mean(-1)
    assert 1e-4 < errors.max() < 0.03


def test_taps_are_the_residual_stream():
    built, prompt = tiny.model("qwen3_moe", num_hidden_layers=5, decoder_sparse_step=2), [1, 2, 3]
    model, tensors = reference.in_memory(built)
    cache, taps = model.empty_cache(tensors, 1, 8), (2, 0, 5, 3, 2)
    features = model.bind(tensors).read(Block.from_text(jnp.array([prompt]), cache), cache, taps).features
    states = built(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(features, torch.cat([states[tap] for tap in taps], -1), atol=1e-4)
