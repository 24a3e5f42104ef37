"""What sets each family apart, against transformers: alone, on a mesh and through the engine."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import transformers

import tts_jax
from tests.models.test_parity import assert_parity
from tests.support import quantised, reference, tiny
from tts_jax.loading import meshes, reading
from tts_jax.options import MeshShape

full = pytest.mark.full

SHORT, LONG = [1.0, 1.5, 2.5], [3.0, 7.0, 20.0]


def longrope(original, short=SHORT):
    rope = {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": LONG,
        "partial_rotary_factor": 0.75,
    }
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
SCALED = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0}
VARIANTS = {
    "qwen2": {},
    "mistral": {},
    # YaRN's amplitude must not reach a layer that has no RoPE.
    "smollm3": {"rope_parameters": YARN},
    "phi3": longrope(128),
    "qwen3_next": {},
    "gemma3_text": SCALED,
    "gpt_oss": {},
}


def saved(family, folder, **overrides):
    built = tiny.model(family, **json.loads(json.dumps(VARIANTS.get(family, {}) | overrides)))
    return built, tiny.save(built, folder)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in VARIANTS if family != "gpt_oss"),
        pytest.param("gpt_oss", {}, marks=full),
        # The window ends inside the tree.
        pytest.param("mistral", {"sliding_window": 2}, marks=full),
        pytest.param("mistral", {"sliding_window": None}, marks=full),
        pytest.param("qwen3", tiny.FAMILIES["qwen2"], marks=full),
        pytest.param("phi3", longrope(32, short=LONG), marks=full),
        pytest.param("gemma3_text", {"num_hidden_layers": 4, "sliding_window_pattern": 3}, marks=full),
    ],
)
def test_logits_past_the_window(family, overrides, tmp_path):
    assert_parity(*saved(family, tmp_path, **overrides), 1e-4)


@pytest.mark.parametrize("make", [quantised.gpt_oss, pytest.param(quantised.per_channel, marks=full)])
def test_a_quantised_checkpoint_agrees_with_its_dequantised_weights(make, tmp_path):
    assert_parity(make(tmp_path), tmp_path, 1e-4)


@pytest.mark.parametrize(
    ("make", "name", "dtype", "bits"),
    [
        (quantised.gpt_oss, "mlp.experts.gate_up_proj", jnp.uint8, 4.5),
        (quantised.per_channel, "self_attn.qkv_proj.weight", jnp.float8_e4m3fn, 8.5),
    ],
)
def test_it_stays_quantised_and_is_as_large_as_planned(make, name, dtype, bits, tmp_path, monkeypatch):
    built = make(tmp_path)
    monkeypatch.setattr(reading, "_PIECE", 700)
    model, tensors = tts_jax.load_model(tmp_path)
    matrix = tensors[name := f"model.layers.0.{name}"]
    assert matrix.values.dtype == dtype
    assert 8 * sum(x.nbytes for x in matrix) == bits * np.prod(matrix.shape)
    assert jax.eval_shape(lambda: tensors) == model.abstract_tensors(jnp.bfloat16)
    exact = tts_jax.load_model(tmp_path, jnp.float32)[1][name].dequantised()
    np.testing.assert_array_equal(exact, reference.in_memory(built)[1][name])


def test_damaged_mxfp4_is_refused(tmp_path):
    quantised.gpt_oss(tmp_path)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    name = "model.layers.0.mlp.experts.down_proj_scales"
    safetensors.torch.save_file(tensors | {name: tensors[name][..., :2].clone()}, path)
    with pytest.raises(tts_jax.CheckpointError, match=r"down_proj_blocks .* is not MXFP4"):
        tts_jax.load_model(tmp_path)


def test_gemma_is_read_from_beside_its_vision_tower(tmp_path):
    text = tiny.config("gemma3_text", **SCALED)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    whole = tiny.randomise(transformers.Gemma3ForConditionalGeneration(config), seed=0)
    alone = transformers.Gemma3ForCausalLM(text)
    alone.model.load_state_dict(whole.model.language_model.state_dict())
    expected_model, expected = reference.in_memory(alone, jnp.bfloat16)
    for as_published in (True, False):
        folder = tiny.save(whole, tmp_path / str(as_published), save_original_format=as_published)
        names = safetensors.torch.load_file(folder / "model.safetensors")
        assert ("language_model.model.norm.weight" in names) == as_published
        model, tensors = tts_jax.load_model(folder)
        assert model == expected_model
        np.testing.assert_equal(*jax.device_get((tensors, expected)))


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("gemma3_text", SCALED),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [*SHORT, 3], "long_factor": [*LONG, 30]}}),
    ],
)
def test_an_older_spelling_is_read_as_transformers_reads_it(family, older):
    keys = tiny.config(family).to_dict() | {"original_max_position_embeddings": 128} | older
    del keys["rope_parameters"]
    ours = tts_jax.LanguageModel.from_config(keys)
    theirs = transformers.CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(keys)))
    assert ours == tts_jax.LanguageModel.from_config(theirs.to_dict())
    assert ours.config.rope_parameters.rope_type != "default"


def test_the_context_of_longrope_ends_where_its_factors_would_change():
    def context(**overrides):
        keys = tiny.config("phi3", **longrope(32, **overrides)).to_dict()
        return tts_jax.LanguageModel.from_config(keys).config.context_length

    assert (context(), context(short=LONG)) == (32, 2048)


@full
def test_an_answer_stops_before_longrope_would_change_its_factors(tmp_path):
    built, folder = saved("phi3", tmp_path, **longrope(48))
    engine, prompt = tts_jax.load(folder), "abc" * 10
    result = engine.generate(prompt, raw=True, temperature=0, ignore_eos=True)
    assert (len(prompt) + len(result.token_ids), result.finish_reason) == (48, "length")
    reference.assert_greedy(built, list(prompt.encode()), result.token_ids)
    with pytest.raises(tts_jax.InputError, match="48"):
        engine.generate(prompt * 2, raw=True)


@full
@pytest.mark.usefixtures("eight_devices")
@pytest.mark.parametrize("family", [*VARIANTS, quantised.gpt_oss, quantised.per_channel])
def test_logits_on_a_mesh(family, tmp_path):
    built = family(tmp_path) if callable(family) else saved(family, tmp_path)[0]
    config = tts_jax.load_model(tmp_path)[0].config
    shape = MeshShape(tensor=4, expert=2) if config.experts else MeshShape(tensor=4)
    assert_parity(built, tmp_path, 1e-4, mesh=meshes.build(shape, config))


@full
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_greedy_text_with_a_drafter_that_adapts_and_a_prefix_that_is_reused(family, tmp_path):
    """The drafter is of the same family. Untied, a random model does not just repeat its last token."""
    built, folder = saved(family, tmp_path / "target", tie_word_embeddings=False)
    drafter = saved(family, tmp_path / "drafter", tie_word_embeddings=False, noise=0.05)[1]
    engine = tts_jax.load(folder, drafter=drafter, adapt="on", drafts=2, draft_length=3, stride=2)
    shared = "".join(map(str, range(45)))
    for prompt in (shared + "a", shared + "bc"):
        result = engine.generate(prompt, raw=True, temperature=0, max_tokens=40, ignore_eos=True)
        reference.assert_greedy(built, list(prompt.encode()), result.token_ids)
        assert result.stats.updates > 0
        assert result.stats.rounds < 35
    assert result.stats.cached_tokens > 11


def test_the_pure_functions_do_not_run_past_longrope_s_switch():
    decoder, weights = reference.speculating(tiny.model("phi3", **longrope(32)), "none")
    with pytest.raises(tts_jax.InputError, match="at most 32, not 33"):
        tts_jax.rollout(decoder, weights, jax.random.key(0), [[1]], [1], tts_jax.Sampling(), max_tokens=32)
