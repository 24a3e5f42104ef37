import shutil

import numpy as np
import pytest
import safetensors.numpy

import tts_jax
from tests.support import tiny


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = {**safetensors.numpy.load_file(folder / "model.safetensors"), **changes}
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_parameters": {"rope_type": "linear"}}, "no factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"sliding_window": 16, "use_sliding_window": True}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"intermediate_size": 64}, r"mlp.* has shape .*48.* config says .*64"),
        ({"rope_scaling": "yarn"}, "rope_scaling is not a JSON object"),
    ],
)
def test_a_config_is_refused_by_name(changes, cause, folder):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(tts_jax.CheckpointError, match=cause):
        tts_jax.load(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.norm.weight": None}, "missing tensor model.norm.weight"),
        ({"model.extra.weight": np.zeros(1)}, "unexpected tensor model.extra.weight"),
        ({"model.norm.weight": np.zeros(32, np.int8)}, "model.norm.weight is quantised as I8"),
    ],
)
def test_a_tensor_is_refused_by_name(changes, cause, folder):
    edit_tensors(folder, changes)
    with pytest.raises(tts_jax.CheckpointError, match=cause):
        tts_jax.load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_cut_off_file_is_refused_by_name(file, folder):
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    with pytest.raises(tts_jax.CheckpointError, match=file.split(".")[0]):
        tts_jax.load(folder)


YARN = {"rope_type": "yarn", "factor": 4.0}
NESTED = tiny.config("qwen3_5_text", rope_parameters={"rope_type": "default", "rope_theta": 1e7}).to_dict()


def test_a_rope_scaling_is_refused_where_it_would_not_do_what_was_meant():
    read = tts_jax.LanguageModel.from_config
    with pytest.raises(tts_jax.CheckpointError, match="no effect outside text_config"):
        read({"text_config": NESTED, "rope_scaling": YARN})
    with pytest.raises(tts_jax.CheckpointError, match=r"rope_theta from 10000000\.0 to 10000;"):
        read({"text_config": NESTED | {"rope_scaling": YARN}})

    rope = NESTED["rope_parameters"] | YARN
    for key in ("rope_parameters", "rope_scaling"):
        own = read({"text_config": NESTED | {key: rope}, key: rope}).config.rope_parameters
        assert (own.rope_theta, own.factor) == (1e7, 4)


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}', "ModelOpt"),
        ("model-Q4_K_M.gguf", "GGUF", "GGUF is not supported"),
        ("model.safetensors.index.json", '{"weight_map": [1]}', "does not name files"),
        ("config.json", "[" * 100_000, "cannot read config.json"),
    ],
    ids=range(4),
)
def test_a_file_is_refused_by_name_with_no_weights_to_look_at(file, contents, cause, folder):
    (folder / "model.safetensors").unlink()
    (folder / file).write_text(contents)
    with pytest.raises(tts_jax.CheckpointError, match=cause):
        tts_jax.load_model(folder)


def test_redundant_tensors_and_float16_are_accepted(folder):
    half = np.full(32, 0.5, np.float16)
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": half, "model.norm.weight": half})
    np.testing.assert_array_equal(tts_jax.load(folder).weights.target["model.norm.weight"], half)


def test_no_code_from_a_checkpoint_is_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Custom: ...")
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Custom"})
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Custom"] * 2})
    tts_jax.load(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(tts_jax.CheckpointError, match=r"no model\.safetensors"):
        tts_jax.load(folder)
    assert not (folder / "ran").exists()


def test_a_drafter_with_other_tokens_is_refused(target, tmp_path):
    other = tiny.save(tiny.model(), tmp_path, tiny.tokenizer(order=range(252, -1, -1)))
    with pytest.raises(tts_jax.CheckpointError, match=f"{other} has another tokenizer than {target}"):
        tts_jax.load(target, drafter=other)


def test_a_pair_too_big_for_the_device_is_refused_with_its_sizes(folder, drafter):
    tiny.edit_json(folder / "config.json", intermediate_size=2**32)
    with pytest.raises(
        tts_jax.DeviceMemoryError, match=r"model in float32 with .*drafter.*weights 3072.0 GiB.* has \d"
    ):
        tts_jax.load(folder, drafter=drafter)
