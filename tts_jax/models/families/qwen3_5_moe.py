"""Qwen3.5 with the experts of Qwen3."""

from typing import ClassVar

from tts_jax.models.families.qwen3_5 import Qwen35
from tts_jax.models.families.qwen3_moe import Qwen3Moe


class Qwen35Moe(Qwen35, Qwen3Moe):
    architecture = "Qwen3_5Moe"
    defaults: ClassVar = {**Qwen35.defaults, "norm_topk_prob": True}
    fused_experts = True
