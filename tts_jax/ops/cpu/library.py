"""Compiles the kernels once for a machine, keeps the result, and registers them with XLA.

Those that many users never need are compiled one at a time, when first called for. A stored program
may name one that this process has not asked for, so XLA is given a forwarder that loads it if need be.
"""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import jax
import llvmlite
from llvmlite import binding, ir

from tts_jax.ops.cpu import ffi, machines
from tts_jax.ops.cpu.attention import Attention
from tts_jax.ops.cpu.constant_cache import Cached, Slopes
from tts_jax.ops.cpu.formats import BFloat16, Float32, Format, Int8, Mxfp4
from tts_jax.ops.cpu.language import ADDRESS, I64, VOID, Pointer, call, constant, repeat_while
from tts_jax.ops.cpu.linear import Linear
from tts_jax.ops.cpu.machines import Machine
from tts_jax.ops.cpu.pages import Write, Zeros
from tts_jax.ops.cpu.threads import CORES_SYMBOL, Team
from tts_jax.ops.cpu.transposed import Transposed
from tts_jax.ops.cpu.vocabulary import Largest, LogSumExp, Softmax
from tts_jax.system.storage import cache_folder, replacing


class Kernel(Protocol):
    @property
    def format(self) -> Format: ...

    def emit(self, team: Team, frame: ffi.Frame) -> None:
        """Emits the body of its handler."""


_loading = threading.Lock()
# A global of the main object: the address of a function that loads a deferred kernel, and then each one's.
_DEFERRED_SYMBOL = "deferred"
_BODY_SYMBOL, _TEAM_SYMBOLS = "body", ("team", CORES_SYMBOL)


def kernels(machine: Machine) -> list[Kernel]:
    floats = Float32(machine), BFloat16(machine)
    return [
        Linear(Int8(machine)),
        *(kind(each) for kind in (Linear, Attention, Write, Zeros) for each in floats),
        *(kind(Float32(machine)) for kind in (Softmax, LogSumExp, Largest)),
    ]


def deferred_kernels(machine: Machine) -> list[Kernel]:
    floats = Float32(machine), BFloat16(machine)
    return [
        Linear(Mxfp4(machine)),
        Transposed(Int8(machine)),
        *(kind(each) for kind in (Transposed, Cached, Slopes) for each in floats),
    ]


def name(kernel: Kernel) -> str:
    return f"tts_jax_{type(kernel).__name__.lower()}_{kernel.format.name}_{kernel.format.machine.name}"


def load(needed: Kernel | None = None) -> dict[str, Callable[[int], int]]:
    """Makes this machine's kernels callable from compiled programs, and returns them by name."""
    if not (machine := machines.chosen()):
        return {}
    with _loading:
        library = _library(machine)
    if needed in library.deferred:
        library.complete(library.deferred.index(needed))
    return library.handlers


def compile_for(machine: Machine, triple: str, deferred: Kernel | None = None) -> bytes:
    """The main object file, or that of one deferred kernel, which shares its threads."""
    module = ir.Module()
    module.triple, team = triple, Team(module, machine)
    for variable in module.global_values if deferred else ():
        if isinstance(variable, ir.GlobalVariable):
            variable.initializer, variable.linkage = None, "external"
    for kernel in [deferred] if deferred else kernels(machine):
        with ffi.handler(module, _BODY_SYMBOL if deferred else name(kernel)) as frame:
            kernel.emit(team, frame)
    if not deferred:
        _emit_forwarders(module, deferred_kernels(machine))
    target, parsed = _target(machine, triple), binding.parse_assembly(str(module))
    parsed.verify()
    # The source is already unrolled and vectorised where that pays.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return target.emit_object(parsed)


def _emit_forwarders(module: ir.Module, deferred: Sequence[Kernel]) -> None:
    kind = ir.ArrayType(I64, 1 + len(deferred))
    variable = ir.GlobalVariable(module, kind, _DEFERRED_SYMBOL)
    variable.initializer, variable.type = ir.Constant(kind, None), ADDRESS
    addresses = Pointer(variable, I64)
    for place, kernel in enumerate(deferred):
        with ffi.handler(module, name(kernel)) as frame:
            # An interrupt may end the loading early.
            with repeat_while(lambda place=place: addresses[1 + place].equals(0)):  # type: ignore[misc]
                call(addresses.follow(0), VOID, constant(place))
            call(addresses.follow(1 + place), ADDRESS, frame.words)


class _Library:
    """One machine's kernels in this process."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self.deferred = machine, deferred_kernels(machine)
        names = [name(each) for each in (*kernels(machine), *self.deferred)]
        self._symbols = symbols = _link(machine, None, [*names, _DEFERRED_SYMBOL, *_TEAM_SYMBOLS])
        ctypes.c_int64.from_address(symbols[CORES_SYMBOL]).value = machines.usable_cores()
        self._loader = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self.complete)
        self._addresses = (ctypes.c_void_p * (1 + len(self.deferred))).from_address(symbols[_DEFERRED_SYMBOL])
        self._addresses[0] = ctypes.cast(self._loader, ctypes.c_void_p)
        signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        self.handlers: dict[str, Callable[[int], int]] = {each: signature(symbols[each]) for each in names}
        for each, handler in self.handlers.items():
            jax.ffi.register_ffi_target(each, jax.ffi.pycapsule(handler), platform="cpu")

    def complete(self, place: int) -> None:
        """Loads one of the deferred kernels."""
        with _loading:
            if not self._addresses[1 + place]:
                for each in _TEAM_SYMBOLS:
                    binding.add_symbol(each, self._symbols[each])
                linked = _link(self._machine, self.deferred[place], [_BODY_SYMBOL])
                self._addresses[1 + place] = linked[_BODY_SYMBOL]


_library = functools.cache(_Library)


def _link(machine: Machine, deferred: Kernel | None, symbols: Sequence[str]) -> dict[str, int]:
    """Loads an object file, and gives the addresses of those symbols."""
    triple = binding.get_process_triple()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(machine, triple))
    engine.add_object_file(binding.ObjectFileRef.from_data(_object_file(machine, triple, deferred)))
    engine.finalize_object()
    addresses = {each: engine.get_global_value_address(each) for each in symbols}
    # XLA may call the code for as long as the process lives.
    engine.detach()
    return addresses


def _object_file(machine: Machine, triple: str, deferred: Kernel | None = None) -> bytes:
    """A stored one is named for its sources and starts with its digest, in case it is stale or damaged."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    subject = sources + f"{llvmlite.__version__} {triple} {machine} {deferred}".encode()
    path = cache_folder() / "kernels" / f"{machine.name}-{hashlib.sha256(subject).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = compile_for(machine, triple, deferred)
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
