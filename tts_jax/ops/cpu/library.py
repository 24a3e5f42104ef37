"""Compiles all the kernels once for a machine, keeps the result, and registers them with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import jax
import llvmlite
from llvmlite import binding, ir

from tts_jax.ops.cpu import ffi, machines
from tts_jax.ops.cpu.attention import Attention
from tts_jax.ops.cpu.formats import BFloat16, Float32, Format, Int8
from tts_jax.ops.cpu.linear import Linear
from tts_jax.ops.cpu.machines import Machine
from tts_jax.ops.cpu.pages import Write, Zeros
from tts_jax.ops.cpu.threads import CORES_SYMBOL, Team
from tts_jax.ops.cpu.vocabulary import Largest, LogSumExp, Softmax
from tts_jax.system.storage import cache_folder, replacing


class Kernel(Protocol):
    @property
    def format(self) -> Format: ...

    def emit(self, team: Team, frame: ffi.Frame) -> None:
        """Emits the body of its handler."""


_loading = threading.Lock()


def kernels(machine: Machine) -> list[Kernel]:
    floats = Float32(machine), BFloat16(machine)
    return [
        Linear(Int8(machine)),
        *(kind(each) for kind in (Linear, Attention, Write, Zeros) for each in floats),
        *(kind(Float32(machine)) for kind in (Softmax, LogSumExp, Largest)),
    ]


def name(kernel: Kernel) -> str:
    return f"tts_jax_{type(kernel).__name__.lower()}_{kernel.format.name}_{kernel.format.machine.name}"


def load() -> dict[str, Callable[[int], int]]:
    """Makes this machine's kernels callable from compiled programs, and returns them by name."""
    with _loading:
        return _load(machine) if (machine := machines.chosen()) else {}


def compile_for(machine: Machine, triple: str) -> bytes:
    """An object file."""
    module = ir.Module()
    module.triple, team = triple, Team(module, machine)
    for kernel in kernels(machine):
        with ffi.handler(module, name(kernel)) as frame:
            kernel.emit(team, frame)
    target, parsed = _target(machine, triple), binding.parse_assembly(str(module))
    parsed.verify()
    # The source is already unrolled and vectorised where that pays.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return target.emit_object(parsed)


@functools.cache
def _load(machine: Machine) -> dict[str, Callable[[int], int]]:
    triple = binding.get_process_triple()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(machine, triple))
    engine.add_object_file(binding.ObjectFileRef.from_data(_object_file(machine, triple)))
    engine.finalize_object()
    ctypes.c_int64.from_address(engine.get_global_value_address(CORES_SYMBOL)).value = machines.usable_cores()
    signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    handlers = {each: signature(engine.get_function_address(each)) for each in map(name, kernels(machine))}
    for each, handler in handlers.items():
        jax.ffi.register_ffi_target(each, jax.ffi.pycapsule(handler), platform="cpu")
    # XLA may call the code for as long as the process lives.
    engine.detach()
    return dict(handlers)


def _object_file(machine: Machine, triple: str) -> bytes:
    """A stored one is named for its sources and starts with its digest, in case it is stale or damaged."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    subject = sources + f"{llvmlite.__version__} {triple} {machine}".encode()
    path = cache_folder() / "kernels" / f"{machine.name}-{hashlib.sha256(subject).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = compile_for(machine, triple)
    # What cannot be kept is only compiled again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code


def _target(machine: Machine, triple: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # LLVM would otherwise split VNNI's instruction in two, for the sake of a latency that the tiles hide.
    tuning = ("fast-dpwssd",) * (machine.architecture == "x86_64")
    features = ",".join(f"+{feature}" for feature in machine.features + tuning)
    return binding.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)
