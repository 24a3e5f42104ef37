import types

import jax
import psutil
import pytest

from tts_jax.loading import defaults, hardware


def gpu(monkeypatch, statistics, capability="9.0", size=80e9):
    device = types.SimpleNamespace(
        platform="gpu",
        compute_capability=capability,
        device_memory_bytes_limit=int(size),
        memory_stats=lambda: statistics,
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max", "b/memory.max": 5}, 1000),
        ("5:cpu:/a\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 1000}, 1000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
    ids=["docker", "slurm", "version 1", "unlimited"],
)
def test_a_cpu_has_the_memory_of_its_container(groups, files, limit, tmp_path, monkeypatch):
    for name, contents in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    assert hardware.memory_bytes() == int(0.8 * (limit or psutil.virtual_memory().total))


def test_a_gpu_without_statistics_has_its_own_memory(monkeypatch):
    gpu(monkeypatch, None)
    assert (hardware.memory_bytes(), hardware.bytes_in_use()) == (72e9, 0)


@pytest.mark.parametrize(
    ("capability", "parameters", "dtype"),
    [
        ("7.5", 1.7e9, "float32"),
        ("7.5", 4e9, "bfloat16"),
        ("8.0", 1.7e9, "bfloat16"),
        ("12.0", 1.7e9, "bfloat16"),
        ("gfx942", 1.7e9, "bfloat16"),
    ],
)
def test_a_gpu_without_bfloat16_takes_float32_if_that_fits(capability, parameters, dtype, monkeypatch):
    gpu(monkeypatch, {"bytes_limit": 12e9}, capability)
    assert defaults.dtype_for("bfloat16", False, parameters) == dtype
