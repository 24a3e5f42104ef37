"""What the default device is and what it can hold."""

import functools
from pathlib import Path

import jax
import psutil

from tts_jax.errors import DeviceMemoryError


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions, with which 16 rows cost about what 2 do."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()


def memory_bytes() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit", psutil.virtual_memory().total)


def require_memory(needs: dict[str, int], remedy: str) -> None:
    """Raises unless everything in `needs`, in bytes by description, fits on the device at once."""
    available = memory_bytes()
    if sum(needs.values()) > available:
        sizes = " and ".join(f"{size / 2**30:.1f} GiB for {what}" for what, size in needs.items())
        raise DeviceMemoryError(
            f"this needs {sizes}, but the device has {available / 2**30:.1f} GiB; {remedy}"
        )
