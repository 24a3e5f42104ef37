"""Tiny random checkpoints, written by transformers."""

import json

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

START, END, END_OF_TURN = 253, 254, 255

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}terse {% endif %}assistant:"
)


_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
FAMILIES = {
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 40},
    "qwen3_next": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "mistral": {"sliding_window": 11},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "phi3": {"sliding_window": 11, "head_dim": 8, "pad_token_id": None},
    "gemma3_text": {"sliding_window": 11, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9},
    # With so low a limit, random weights reach the clamp.
    "gpt_oss": {"sliding_window": 11, "num_local_experts": 8, "num_experts_per_tok": 3, "swiglu_limit": 1.0},
}


def config(family, **overrides):
    sizes = {
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    return transformers.AutoConfig.for_model(family, **{**sizes, **FAMILIES.get(family, {}), **overrides})


def model(family="llama", *, seed=0, noise=0.0, **overrides):
    """Norms and biases are random too: at their initial values, a swapped one would go unseen."""
    return randomise(transformers.AutoModelForCausalLM.from_config(config(family, **overrides)), seed, noise)


def randomise(built, seed, noise=0.0):
    built.eval().requires_grad_(False)
    own, disturbance = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1)
    for name, weight in built.named_parameters():
        values = torch.randn(weight.shape, generator=own)
        values += noise * torch.randn(weight.shape, generator=disturbance)
        if weight.ndim == 1:
            # A zero-centred norm starts at 0, and any other at 1.
            weight.copy_(0.3 * values + ("norm" in name and bool(weight.any())))
        else:
            weight.copy_(values * weight.shape[1] ** -0.5 * (3 if "embed" in name or "head" in name else 1))
    return built


def tokenizer(order=range(START)):
    """One token for each byte that UTF-8 uses, whose id is the byte, and three special tokens."""
    vocabulary = {bytes_to_unicode()[byte]: index for index, byte in enumerate(order)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<end>", "<eot>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    )


def save(built, folder, words=None, **options):
    built.save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def bigram(logits, **overrides):
    """A transformer whose logits after token i are exactly `logits[i]`."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    size = len(logits)
    width = 4 ** ((size - 1).bit_length() + 1 >> 1)
    shapes = {"vocab_size": size, "hidden_size": width, "num_hidden_layers": 1, "head_dim": 2}
    ends = {} if size > END else {"bos_token_id": None, "eos_token_id": None}
    built = model(**shapes, **ends, intermediate_size=4, rms_norm_eps=1e-20, **overrides)
    built.model.embed_tokens.weight.copy_(torch.eye(size, width))
    built.model.layers[0].self_attn.o_proj.weight.zero_()
    built.model.layers[0].mlp.down_proj.weight.zero_()
    built.model.norm.weight.fill_(width**-0.5)
    built.lm_head.weight.zero_()[:, :size] = logits.T
    return built


def reciting(tokens, **overrides):
    """A model that follows each of `tokens` with the next, for certain."""
    logits = torch.zeros(256, 256)
    logits[tokens[:-1], tokens[1:]] = 100
    return bigram(logits, **overrides)
