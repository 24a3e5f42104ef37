import os
import subprocess
import sys

import pytest
from llvmlite import binding

import tts_jax
from tts_jax.ops.cpu import library, machines


@pytest.mark.parametrize(
    "machine", [x for x in machines.MACHINES if x.name not in machines.runnable()], ids=str
)
def test_the_kernels_compile_for_machines_that_cannot_run_here(machine):
    code = library.compile_for(machine, f"{machine.architecture}-unknown-linux-gnu")
    assert int.from_bytes(code[18:20], "little") == {"x86_64": 62, "aarch64": 183}[machine.architecture]
    assert all(library.name(kernel).encode() in code for kernel in library.kernels(machine))


@pytest.mark.full
@pytest.mark.parametrize(
    "machine", [x for x in machines.MACHINES if x.name not in machines.runnable()], ids=str
)
def test_the_deferred_kernels_compile_for_them_too(machine):
    for kernel in library.deferred_kernels(machine):
        assert b"body" in library.compile_for(machine, f"{machine.architecture}-unknown-linux-gnu", kernel)


@pytest.mark.full
def test_a_stored_program_loads_the_deferred_kernel_that_it_names(tmp_path):
    program = """if True:
        import pathlib, pickle, sys
        import jax, numpy as np
        from jax.experimental import serialize_executable
        from tts_jax.ops.cpu import calls, library
        given, path = (np.ones((13, 3), np.float32), np.ones((3, 200), np.float32)), pathlib.Path(sys.argv[1])
        if not path.exists():
            compiled = jax.jit(calls.transposed).lower(*given).compile()
            path.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
            sys.exit()
        library.load()
        stored = pickle.loads(path.read_bytes())
        compiled = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
        print(np.asarray(compiled(*given)).sum())
    """
    outputs = [
        subprocess.check_output([sys.executable, "-c", program, tmp_path / "stored"]) for _ in range(2)
    ]
    assert float(outputs[1]) == 13 * 3 * 200


def test_kernels_are_compiled_once_and_again_if_damaged(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(library, "compile_for", lambda *subject: compiled.append(subject) or b"some code")
    subject = machines.MACHINES[0], binding.get_process_triple()
    assert [library._object_file(*subject) for _ in range(2)] == [b"some code"] * 2
    assert len(compiled) == 1
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert (library._object_file(*subject), len(compiled)) == (b"some code", 2)


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("TTS_JAX_CPU", "avx1024")
    with pytest.raises(tts_jax.InputError, match="TTS_JAX_CPU is 'avx1024', but this CPU runs only"):
        machines.chosen()


@pytest.mark.parametrize(
    ("quota", "most"), [("100000 100000", 1), ("150000 100000", 2), ("max 100000", 9999)]
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, quota, most):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(machines, "_QUOTA", tmp_path / "cpu.max")
    assert machines.usable_cores() == min(most, len(os.sched_getaffinity(0)))


def test_zeros_take_no_memory_until_they_are_written():
    program = """if True:
        import jax, psutil
        from tts_jax import ops
        make = jax.jit(lambda: ops.zeros((2**30,), "bfloat16")).lower().compile()
        before, held = psutil.Process().memory_info().rss, make().block_until_ready()
        print(psutil.Process().memory_info().rss - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 2**25
