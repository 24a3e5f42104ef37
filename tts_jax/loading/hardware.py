"""What the default device is and what it can hold."""

import functools
import os
import platform
import re
from pathlib import Path

import jax
import psutil

from tts_jax.errors import DeviceMemoryError, gibibytes
from tts_jax.ops.cpu import machines

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def device_count() -> int:
    return jax.device_count()


def name() -> str:
    return _cpu_details().get("model name", "cpu") if on_cpu() else jax.devices()[0].device_kind


def has_bfloat16() -> bool:
    """False for an NVIDIA GPU from before Ampere, where XLA converts to float32 for every product."""
    return not re.fullmatch(r"[1-7]\.\d", getattr(jax.local_devices()[0], "compute_capability", ""))


def description() -> tuple[object, ...]:
    """What the speed of a program depends on."""
    cpu = [_cpu_details().get(key) for key in ("model name", "model", "flags")] if on_cpu() else None
    kernels = (machines.chosen(), machines.usable_cores()) if on_cpu() else None
    return platform.machine(), jax.devices()[0].device_kind, cpu, kernels


@functools.cache
def _cpu_details() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    fields = (line.partition(":") for line in listing.read_text().splitlines()) if listing.exists() else ()
    return {name.strip(): value.strip() for name, _, value in fields}


def memory_bytes(devices: int = 1) -> int:
    """What JAX may use on each of `devices`. Those of a CPU share its memory, and leave a fifth free."""
    # An allocator that reserves nothing keeps no statistics, and may take all that the driver leaves.
    if limit := _statistics().get("bytes_limit") or int(0.9 * gpu_bytes()):
        return limit
    host = min([psutil.virtual_memory().total, *_cgroup_limits()])
    return int(0.8 * host / min(devices, jax.local_device_count()))


def gpu_bytes() -> int:
    """All of a GPU's memory, of which JAX takes a share. 0 on any other device."""
    device = jax.local_devices()[0]
    return getattr(device, "device_memory_bytes_limit", 0) if device.platform == "gpu" else 0


def bytes_in_use() -> int:
    """By this process's arrays on the default device, if that is an accelerator."""
    return _statistics().get("bytes_in_use", 0)


def _statistics() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}


def _cgroup_limits() -> list[int]:
    """The memory limits of a container or a Slurm job: those of this process's group and all above it."""
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            files += [_CGROUPS / controller / each / file for each in (own, *own.parents)]
    limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(limit) for limit in limits if limit != "max"]


def require_memory(needs: dict[str, int], remedy: str) -> None:
    """Raises unless everything in `needs`, in bytes by description, fits on the device at once."""
    if sum(needs.values()) > (available := memory_bytes()):
        sizes = " and ".join(f"{gibibytes(size)} for {what}" for what, size in needs.items())
        raise DeviceMemoryError(f"this needs {sizes}, but the device has {gibibytes(available)}; {remedy}")
