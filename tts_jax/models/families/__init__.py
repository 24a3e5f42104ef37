"""The supported families of models, by `model_type`."""

from tts_jax.models.config import Family
from tts_jax.models.families import llama, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe

FAMILIES: dict[str, Family] = {
    "llama": llama.Llama(),
    "qwen3": qwen3.Qwen3(),
    "qwen3_moe": qwen3_moe.Qwen3Moe(),
    "qwen3_5": qwen3_5.Qwen35(),
    "qwen3_5_moe": qwen3_5_moe.Qwen35Moe(),
}
