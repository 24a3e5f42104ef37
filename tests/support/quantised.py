"""Checkpoints in MXFP4 and in compressed-tensors. Each function returns the model with the same values."""

import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

FP8_GROUP = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False},
    "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
    "output_activations": None,
}
PER_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": FP8_GROUP},
    "ignore": ["lm_head", r"re:.*\.o_proj$"],
    "kv_cache_scheme": None,
    "sparsity_config": {},
}


def gpt_oss(folder):
    """Its experts are random bytes, which transformers decodes. Four devices cut its runs of scales."""
    built, draws = tiny.model("gpt_oss", intermediate_size=96), torch.Generator().manual_seed(0)
    stored = built.state_dict()
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = (weight := stored.pop(name)).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=draws)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8, generator=draws)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return _saved(built, stored, MXFP4, folder)


def per_channel(folder):
    """A Phi-3, whose scales must be cut apart with its projections."""
    built = tiny.model("phi3")
    stored = built.state_dict()
    for name in [name for name in stored if "_proj" in name and "o_proj" not in name]:
        scales = (weight := stored[name]).abs().amax(-1, keepdim=True) / 448
        stored |= {name: (weight / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
        weight.copy_(stored[name].float() * scales)
    return _saved(built, stored, PER_CHANNEL, folder)


def _saved(built, stored, quantisation, folder):
    tiny.save(built, folder)
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=quantisation)
    return built
