"""The supported families of models, by `model_type`."""

from tts_jax.models.config import Family
from tts_jax.models.families import (
    gemma3,
    gpt_oss,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)

FAMILIES: dict[str, Family] = {
    "llama": llama.Llama(),
    "mistral": mistral.Mistral(),
    "smollm3": smollm3.SmolLM3(),
    "phi3": phi3.Phi3(),
    "gemma3": gemma3.Gemma3(),
    "gpt_oss": gpt_oss.GptOss(),
    "qwen2": qwen2.Qwen2(),
    "qwen3": qwen3.Qwen3(),
    "qwen3_moe": qwen3_moe.Qwen3Moe(),
    "qwen3_next": qwen3_next.Qwen3Next(),
    "qwen3_5": qwen3_5.Qwen35(),
    "qwen3_5_moe": qwen3_5_moe.Qwen35Moe(),
}
