"""Qwen3-Next: the layers of Qwen3.5's mixture of experts, with other projections joined."""

from tts_jax.models.config import Joined, ModelConfig
from tts_jax.models.families.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    architecture = "Qwen3Next"
    fused_experts = False

    def joined(self, config: ModelConfig) -> Joined:
        """The parts take turns, with the rows of one key head each."""
        own = config.deltanet
        assert own
        heads = own.num_value_heads // own.num_key_heads
        widths = dict.fromkeys("qk", own.key_head_dim) | dict.fromkeys("vz", heads * own.value_head_dim)
        shared = {name: x for name, x in super().joined(config).items() if name != "in_proj_qkv.weight"}
        return shared | {
            "in_proj_qkvz.weight": (0, {f"in_proj_{part}.weight": n for part, n in widths.items()}),
            "in_proj_ba.weight": (0, {f"in_proj_{part}.weight": heads for part in "ba"}),
        }
