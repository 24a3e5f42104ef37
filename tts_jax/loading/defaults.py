"""What to use where the user did not choose."""

from typing import NamedTuple

from tts_jax.drafters.base import Shape
from tts_jax.loading import hardware
from tts_jax.ops.cpu import machines
from tts_jax.planning.costs import Speeds

PARTNERS = {
    **{
        f"huggingfacetb/smollm2-{size}-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"
        for size in ("360m", "1.7b")
    },
    "meta-llama/llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    **{f"qwen/qwen3-{size}b": f"z-lab/Qwen3-{size}B-DFlash-b16" for size in (4, 8)},
    **{f"qwen/qwen3-{size}b": f"RedHatAI/Qwen3-{size}B-speculator.eagle3" for size in (14, 32)},
    **{
        f"qwen/qwen3.5-{size.lower()}": f"z-lab/Qwen3.5-{size}-DFlash"
        for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")
    },
    **{f"qwen/qwen3.6-{size.lower()}": f"z-lab/Qwen3.6-{size}-DFlash" for size in ("27B", "35B-A3B")},
    "qwen/qwen3.8-27b": "z-lab/Qwen3.8-27B-DFlash2",
    "qwen/qwen3-coder-30b-a3b-instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "meta-llama/llama-3.3-70b-instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
    "deepseek-ai/deepseek-r1-distill-llama-8b": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
    "lmsys/vicuna-13b-v1.3": "yuhuili/EAGLE3-Vicuna1.3-13B",
    **{f"openai/gpt-oss-{size}b": f"z-lab/gpt-oss-{size}b-DFlash" for size in (20, 120)},
    "qwen/qwen3-coder-next": "z-lab/Qwen3-Coder-Next-DFlash",
    **{f"qwen/qwen2.5-{size}b-instruct": "amd/PARD-Qwen2.5-0.5B" for size in (7, 14, 32, 72)},
    **{
        f"deepseek-ai/deepseek-r1-distill-qwen-{size}b": "amd/PARD-DeepSeek-R1-Distill-Qwen-1.5B"
        for size in (7, 14, 32)
    },
}
"""Drafters for `auto`, by the target's Hub id in lower case."""

STRIDE = 5
GBV_LENGTH = 8

SAMPLING = {
    "temperature": 0.7,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""All but the temperature are off at these values."""


class DeviceDefaults(NamedTuple):
    """How to decode on one kind of device.

    Attributes:
        shapes: What the planner chooses from.
        free_rows: A guess at how many rows the target reads for little more than the cost of one.
        int8_drafter: Whether the drafter is quantised, which leaves the output's distribution alone.
        patience: The rounds before "auto" tries to train a drafter that is doing well.
        batch_size: The most prompts to decode at once, on each device of the data axis.
        prefill_chunk: The most prompt tokens read in one pass.
        short_chunk: The width of a pass over a short prompt, or over the end of a long one.
        runs_ahead: Whether the host reads a round while the device runs the next. On a CPU the
            two would only compete.
        pays_for_padding: Whether an empty row costs as much as any other.
        remembered_tokens: The most tokens to keep in the cache only because a prompt may begin with them.
        speeds: For the planner's estimates.
    """

    shapes: tuple[Shape, ...] = (
        Shape(drafts=1, length=1, nodes=1),
        Shape(drafts=1, length=3, nodes=3),
        Shape(drafts=2, length=4, nodes=7),
        Shape(drafts=3, length=5, nodes=15),
        Shape(drafts=4, length=8, nodes=31),
        Shape(drafts=8, length=12, nodes=63),
    )
    free_rows: int = 128
    int8_drafter: bool = False
    patience: int = 64
    batch_size: int = 32
    prefill_chunk: int = 2048
    short_chunk: int = 256
    runs_ahead: bool = True
    pays_for_padding: bool = True
    remembered_tokens: int = 2**31
    speeds: Speeds = Speeds(bandwidth=2.8e12, products=3e14, layer_seconds=3e-5, logit_seconds=2e-11)

    def nodes(self, rows: int) -> int:
        """The size of tree that the planner starts from."""
        return min(max(self.free_rows // rows - 1, 3), 15)

    def prefill_widths(self, capacity: int, recurrent: bool) -> tuple[int, int]:
        """The narrow and the wide pass. Recurrent layers cost the square of a pass's width."""
        wide = min(self.prefill_chunk // 4 if recurrent else self.prefill_chunk, capacity)
        narrow = min(self.short_chunk, self.prefill_chunk, capacity)
        return min(narrow, self.prefill_chunk // 4) if recurrent else narrow, max(narrow, wide)


# The kernels multiply four rows at a time, so each tree with its root is a multiple of four.
# The smallest is for a batch whose rows alone nearly fill the free ones.
_CPU = DeviceDefaults(
    shapes=tuple(
        Shape(drafts, length, nodes, min_gain=0.25, shortlist=64)
        for drafts, length, nodes in [(1, 1, 1), (1, 3, 3), (2, 7, 7), (4, 15, 15), (8, 20, 31)]
    ),
    patience=1024,
    batch_size=64,
    runs_ahead=False,
    pays_for_padding=False,
    # Its cache takes the host's memory only as it fills.
    remembered_tokens=8192,
)

# The rows that one core multiplies in the time that memory takes to deliver bfloat16 and int8 weights.
_FREE_ROWS_PER_CORE = {"avx512_bf16": (8, 4), "avx512_vnni": (4, 4), "avx512": (4, 2), "avx2": (3, 1)}
# That of two cores. More cores multiply in proportion, but read less than that much faster.
_BANDWIDTH = 3e10


def cpu_free_rows(int8: bool) -> int:
    machine = machines.chosen()
    return _FREE_ROWS_PER_CORE.get(machine.name if machine else "", (2, 1))[int8] * machines.usable_cores()


def for_device(dtype: str, on_cpu: bool, int8: bool, sparse: bool) -> DeviceDefaults:
    if not on_cpu:
        # Each pass of prefill reads every expert.
        return DeviceDefaults(prefill_chunk=4096) if sparse else DeviceDefaults()
    free_rows, bandwidth = max(cpu_free_rows(int8), 4), _BANDWIDTH * (machines.usable_cores() / 2) ** 0.5
    return _CPU._replace(
        shapes=tuple(shape for shape in _CPU.shapes if shape.nodes < free_rows),
        free_rows=free_rows,
        speeds=Speeds(bandwidth, free_rows * _BANDWIDTH / (1 if int8 else 2), 1e-4, logit_seconds=5e-9),
        int8_drafter=dtype != "float32",
        # A narrow piece stays in the CPU's caches, but each expert gets only a few of its rows.
        prefill_chunk=64 if free_rows <= 32 and not sparse else 256,
    )


def dtype_for(stored: str | None, on_cpu: bool, parameters: int = 0) -> str:
    """A GPU without bfloat16 takes float32 if the target's `parameters` leave room, and else emulates it.

    float16 would be faster there, but a model that was trained in bfloat16 can overflow it.
    """
    if on_cpu:
        return "float32" if stored == "float32" else "bfloat16"
    if hardware.has_bfloat16():
        return "bfloat16"
    has_room = 4 * parameters <= 2 / 3 * hardware.memory_bytes() * hardware.device_count()
    return "float32" if has_room else "bfloat16"
