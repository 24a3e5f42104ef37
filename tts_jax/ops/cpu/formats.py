"""How each dtype is multiplied. This is the only code that differs between instruction sets.

Everything is handled as vectors of 32-bit words, and a product adds up within each word's lane.
"""

import dataclasses
from typing import ClassVar

from llvmlite import ir

from tts_jax.ops.cpu.language import F32, I8, I16, I32, Value, constant, intrinsic, select, vector
from tts_jax.ops.cpu.machines import Machine
from tts_jax.ops.cpu.vectors import ROUNDER, multiply_add


@dataclasses.dataclass(frozen=True)
class Float32:
    machine: Machine

    name: ClassVar[str] = "float32"
    element: ClassVar[ir.Type] = I32
    per_word: ClassVar[int] = 1

    @property
    def parts(self) -> int:
        """How many multiplications a vector of words takes."""
        return 1

    def words(self, floats: Value) -> Value:
        """Rounds floats to this dtype."""
        return floats.view(I32)

    def split(self, words: Value) -> list[Value]:
        """The operand of each of those multiplications."""
        return [words]

    def operands(self, floats: Value) -> list[Value]:
        """The same of inputs, which are rounded first."""
        return self.split(self.words(floats))

    def dot(self, total: Value, first: Value, second: Value) -> Value:
        return multiply_add(first.view(F32), second.view(F32), total)

    def widened(self, elements: Value) -> Value:
        """As floats."""
        return elements.view(F32)

    def rounded(self, floats: Value) -> Value:
        """To the precision in which the reference multiplies by this dtype."""
        return floats


class _BFloat(ir.Type):
    """llvmlite has no class for LLVM's bfloat."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


class BFloat16(Float32):
    name, element, per_word = "bfloat16", I16, 2

    @property
    def parts(self) -> int:
        return 1 if "avx512bf16" in self.machine.features else 2

    def words(self, floats: Value) -> Value:
        if self.parts == 1 and floats.lanes == 32:
            halves = vector(_BFLOAT, 32)
            rounded = intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, floats[16:], floats[:16])
            return rounded.bitcast(vector(I32, 16))
        return (self.rounded(floats).view(I32) >> 16).astype(I16).view(I32)

    def split(self, words: Value) -> list[Value]:
        return [words] if self.parts == 1 else [words << 16, words & -0x10000]

    def dot(self, total: Value, first: Value, second: Value) -> Value:
        if self.parts == 2:
            return super().dot(total, first, second)
        halves = (each.bitcast(vector(_BFLOAT, 32)) for each in (first, second))
        return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)

    def widened(self, elements: Value) -> Value:
        return (elements.astype(I32) << 16).view(F32)

    def rounded(self, floats: Value) -> Value:
        exact = floats.view(I32)
        nearest = exact + 0x7FFF + ((exact >> 16) & 1)
        return (select(floats.equals(floats), nearest, 0x7FC00000) & -0x10000).view(F32)


class Int8(Float32):
    """Weights of 8 bits, times inputs of 16. Its totals are integers."""

    name, element, per_word = "int8", I8, 4

    @property
    def parts(self) -> int:
        return 2

    def operands(self, floats: Value) -> list[Value]:
        whole = (floats + ROUNDER).view(I32).astype(I16)
        return [whole[part :: self.parts].view(I32) for part in range(self.parts)]

    def split(self, words: Value) -> list[Value]:
        pairs = words.view(I16)
        return [((pairs << 8) >> 8).view(I32), (pairs >> 8).view(I32)]

    def dot(self, total: Value, first: Value, second: Value) -> Value:
        first, second = first.view(I16), second.view(I16)
        if "avx512vnni" in self.machine.features:
            return intrinsic("llvm.x86.avx512.vpdpwssd.512", total.type, total, first, second)
        products = first.astype(I32) * second.astype(I32)
        return total + (products[::2] + products[1::2])

    def widened(self, elements: Value) -> Value:
        return elements.astype(F32)

    def rounded(self, floats: Value) -> Value:
        return BFloat16(self.machine).rounded(floats)


class Mxfp4(Int8):
    """Weights of 4 bits, as integers that are `gain` times their values. Four words have one scale."""

    name, element, per_word = "mxfp4", I8, 8
    gain: ClassVar[int] = 512

    @property
    def parts(self) -> int:
        return 4

    def split(self, words: Value) -> list[Value]:
        """Each weight is left in the high byte of 16 bits, which needs no sign to be extended."""
        low, high = (self._doubled((each & 0x0F0F0F0F).view(I8)).view(I16) for each in (words, words >> 4))
        return [each.view(I32) for each in (low << 8, high << 8, low & -0x100, high & -0x100)]

    def _doubled(self, codes: Value) -> Value:
        sizes = [0, 1, 2, 3, 4, 6, 8, 12]
        table = constant([*sizes, *(-each for each in sizes)] * (codes.lanes // 16), codes.type)
        return intrinsic(_LOOK_UP[self.machine.architecture, codes.lanes], codes.type, table, codes)


_LOOK_UP = {
    ("x86_64", 32): "llvm.x86.avx2.pshuf.b",
    ("x86_64", 64): "llvm.x86.avx512.pshuf.b.512",
    ("aarch64", 16): "llvm.aarch64.neon.tbl1.v16i8",
}

Format = Float32
FORMATS = {each.name: each for each in (Float32, BFloat16, Int8)}
