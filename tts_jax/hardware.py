"""What the default device is and what it can hold."""

import functools
import os
import platform
from pathlib import Path

import jax
import psutil

from tts_jax.errors import DeviceMemoryError


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions, with which 16 rows cost about what 2 do."""
    return "avx512_bf16" in _cpu_details().get("flags", "")


def description() -> tuple[object, ...]:
    """What the speed of a program depends on."""
    cpu = [_cpu_details().get(key) for key in ("model name", "model", "flags")] if on_cpu() else None
    cores = os.cpu_count() if on_cpu() else None
    return platform.machine(), jax.devices()[0].device_kind, cpu, cores


@functools.cache
def _cpu_details() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    fields = (line.partition(":") for line in listing.read_text().splitlines()) if listing.exists() else ()
    return {name.strip(): value.strip() for name, _, value in fields}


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
