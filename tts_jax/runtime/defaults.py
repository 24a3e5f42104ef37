"""What to use where the user did not choose."""

from typing import NamedTuple

from tts_jax import hardware
from tts_jax.drafters.base import Shape

PARTNERS = {
    "huggingfacetb/smollm2-1.7b-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "qwen/qwen3-8b": "Qwen/Qwen3-0.6B",
    "qwen/qwen3-14b": "Qwen/Qwen3-0.6B",
    "qwen/qwen3-32b": "Qwen/Qwen3-0.6B",
}
"""Drafters for `auto`, by the target's Hub id in lower case."""

LEARNING_RATES = {"lora": 3e-4, "full": 1e-5}

SAMPLING = {
    "temperature": 0.7,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
}
"""All but the temperature are off at these values."""


class DeviceDefaults(NamedTuple):
    """How to decode on one kind of device.

    Attributes:
        shape: The round, unless the user fixes K or L.
        int8_drafter: Whether a frozen drafter is quantised, which cannot change the output.
        adapts: Whether "auto" trains the drafter.
        stride: S while the drafter trains.
        frozen_stride: The rounds between two looks by the host while it does not.
        batch_size: The most prompts to decode at once.
        prefill_chunk: The prompt tokens read in one pass.
        runs_ahead: Whether the next step starts before the host has read this one. On a CPU the
            two would only compete, and the step after the last is wasted.
    """

    shape: Shape = Shape(drafts=3, length=5, nodes=15)
    int8_drafter: bool = False
    adapts: bool = True
    stride: int = 5
    frozen_stride: int = 4
    batch_size: int = 8
    prefill_chunk: int = 512
    runs_ahead: bool = True


_CPU = DeviceDefaults(
    shape=Shape(drafts=1, length=5, nodes=5, min_gain=0.2),
    int8_drafter=True,
    adapts=False,
    frozen_stride=1,
    batch_size=1,
    prefill_chunk=64,
    runs_ahead=False,
)


def for_device(dtype: str) -> DeviceDefaults:
    if not hardware.on_cpu():
        return DeviceDefaults()
    if dtype == "float32":
        return _CPU._replace(int8_drafter=False)
    if hardware.cpu_multiplies_bfloat16():
        return _CPU._replace(shape=Shape(drafts=4, length=15, nodes=15, min_gain=0.15))
    return _CPU


def dtype_for(stored: str | None) -> str:
    return "float32" if stored == "float32" and hardware.on_cpu() else "bfloat16"
