"""No family may ignore a key that changes what transformers computes. A new family is covered unasked."""

import contextlib
import copy
import inspect
import re
import sys

import numpy as np
import pytest
import transformers

import tts_jax
from tests.support import quantised, reference, tiny
from tts_jax.models.config_file import read_config
from tts_jax.models.families import FAMILIES

MODEL_TYPES = [f"{x}_text" if f"{x}_text" in transformers.CONFIG_MAPPING else x for x in FAMILIES]
TOKENS = range(3, 40)


def keys_that_transformers_reads(config):
    """Those that its config declares, and those that its code looks for."""
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    modules = [sys.modules[each.__module__] for each in (type(config), model)]
    source = "".join(map(inspect.getsource, [*modules, transformers.masking_utils]))
    sought = re.findall(r'(?:(?:get|has)attr\((?:self\.)?config, |kwargs\.(?:get|pop)\()"(\w+)"', source)
    return sorted({*config.to_dict(), *sought})


def other_values(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [2 * value or 1, 1]
        case float():
            return [2 * value or 0.5]
        case str():
            return ["relu"]
        case list():
            return [value[::-1], [0]]
        case dict():
            return [value | {key: other} for key in value for other in other_values(value[key])]
    return [True, False, 3, 0.5]


def ours(keys):
    with contextlib.suppress(tts_jax.CheckpointError):
        return read_config(keys)


def theirs(model_type, keys):
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(keys))
    return reference.logits(tiny.randomise(transformers.AutoModelForCausalLM.from_config(config), 0), TOKENS)


def ignored_keys(model_type):
    """Each key is changed, and left out. Where our config stays the same, so must transformers' logits."""
    config = tiny.config(model_type)
    keys, ignored = config.to_dict(), set()
    spec, logits = read_config(keys), theirs(model_type, keys)
    for key in keys_that_transformers_reads(config):
        changes = [keys | {key: value} for value in other_values(keys.get(key))]
        if key in keys:
            changes.append({name: value for name, value in keys.items() if name != key})
        for changed in (each for each in changes if ours(each) == spec):
            try:
                after = theirs(model_type, changed)
            except Exception:  # It refuses most of these values, in many ways.
                continue
            if after.shape != logits.shape or not np.allclose(after, logits, atol=1e-4):
                ignored.add(key)
    return ignored


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_key_that_matters_is_ignored(model_type):
    assert not ignored_keys(model_type)


@pytest.mark.full
def test_a_family_that_forgot_a_key_would_be_caught(monkeypatch):
    monkeypatch.setattr(type(FAMILIES["gemma3"]), "fixed", {})
    forgotten = {"final_logit_softcapping", "hidden_activation", "use_bidirectional_attention"}
    assert ignored_keys("gemma3_text") == forgotten


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(model_type):
    """Unless the config is refused for lacking it."""
    keys = tiny.config(model_type).to_dict()
    # transformers writes these out, and they would hide the keys that they follow from.
    keys = {key: x for key, x in keys.items() if key not in ("layer_types", "no_rope_layers")}
    keys |= {"num_hidden_layers": 32, "num_attention_heads": 64, "hidden_size": 512}
    assert ours(keys)
    # A wrong size is refused with the first tensor that has it.
    for key in (key for key in keys if not key.endswith(("intermediate_size", "num_key_value_heads"))):
        if spec := ours(rest := {name: value for name, value in keys.items() if name != key}):
            filled = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(rest)).to_dict()
            assert spec == read_config(filled), key


def compressed(**changes):
    return {"quantization_config": quantised.PER_CHANNEL | changes}


def group(part, **changes):
    return compressed(config_groups={"g": quantised.FP8_GROUP | {part: quantised.FP8_GROUP[part] | changes}})


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters may hold only"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 2}}, "type 'linear' but the rope_type"),
        ("gemma3_text", {"sliding_window": None}, "no sliding_window"),
        ("gemma3_text", {"num_hidden_layers": 3}, "2 layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"layer_types": 2}, "layer_types is not a list"),
        ("qwen2", {"max_window_layers": "all"}, "max_window_layers cannot be"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("phi3", {"rope_parameters": {"type": "su", "short_factor": [1], "long_factor": [2]}}, "4 numbers"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("gpt_oss", {"swiglu_limit": -1}, "limit cannot be -1"),
        ("gpt_oss", compressed(), "FP8 is not supported for gpt_oss"),
        ("llama", {"quantization_config": quantised.MXFP4}, "MXFP4 is not supported for llama"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size is missing"),
        ("llama", compressed(format="pack-quantized"), "pack-quantized"),
        ("llama", compressed(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        ("llama", compressed(transform_config={"config_groups": 1}), "transform_config"),
        ("llama", compressed(ignore=["re:("]), "ignore cannot hold"),
        ("llama", group("weights", strategy="tensor"), "strategy cannot be 'tensor'"),
        ("llama", group("input_activations", dynamic=False), "input_activations.dynamic"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, changes, cause):
    with pytest.raises(tts_jax.CheckpointError, match=cause):
        read_config(tiny.config(model_type).to_dict() | changes)
