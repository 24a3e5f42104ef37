"""The kernel of `rows @ weight`, which gives both gradients of `linear`.

A piece of the matrix is widened into the cache, where every block of rows uses it. Vectors run
along the matrix's rows, so it is read as it is stored. Rows of zeros are left out.
"""

import dataclasses
from typing import NamedTuple

from tts_jax.ops.cpu import vectors
from tts_jax.ops.cpu.ffi import Frame
from tts_jax.ops.cpu.formats import Format, Int8
from tts_jax.ops.cpu.language import (
    F32,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    ceil_div,
    clip,
    constant,
    local,
    loop,
    minimum,
    vector,
    when,
)
from tts_jax.ops.cpu.linear import LINE_BYTES, is_zero
from tts_jax.ops.cpu.threads import Team

# The rows and columns of the matrix in a piece. A matrix must be at least that wide.
_DEPTH, COLUMNS = 128, 64
# The rows in a block, and the blocks in one item of work.
_HEIGHT, _BLOCKS = 6, 22


class _Product(NamedTuple):
    """One call.

    Attributes:
        kept: The `present` rows that are not zero. The last is repeated to fill a block.
        packed: Those rows, rounded: [pieces, blocks * _HEIGHT, _DEPTH].
    """

    rows: Pointer
    weights: Pointer
    scales: Pointer
    results: Pointer
    kept: Pointer
    packed: Pointer
    inputs: Value
    outputs: Value
    present: Value

    @property
    def blocks(self) -> Value:
        return ceil_div(self.present, _HEIGHT)

    def block(self, block: Value, output: Value) -> Pointer:
        return self.packed + (output * self.blocks + block * _DEPTH) * _HEIGHT


@dataclasses.dataclass(frozen=True)
class Transposed:
    format: Format

    @property
    def lanes(self) -> int:
        return self.format.machine.lanes

    @property
    def strip(self) -> int:
        """The columns whose totals, for a block, fill the registers."""
        return self.lanes * self.format.machine.registers // 8

    def scratch_shapes(self, rows: int, outputs: int) -> list[tuple[int, ...]]:
        """Of the words for `packed` and `kept`."""
        return [(-(-outputs // _DEPTH), rows + _HEIGHT, _DEPTH), (rows + _HEIGHT,)]

    def emit(self, team: Team, frame: Frame) -> None:
        """(rows [R, out], stack [..., out, in], scales, layer) → results [R, in], and the scratch."""
        (rows, stack, scales, layer), (results, packed, kept) = frame.arguments(4), frame.results(3)
        (count, outputs), (inputs,) = rows.last(2), stack.last(1)
        matrix = clip(layer.data(I32)[0].astype(I64), 0, stack.size() // (outputs * inputs) - 1)
        product = _Product(
            rows=rows.data(F32),
            weights=stack.data(self.format.element) + matrix * outputs * inputs,
            scales=scales.data(F32) + matrix * outputs,
            results=results.data(F32),
            kept=kept.data(I32),
            packed=packed.data(F32),
            inputs=inputs,
            outputs=outputs,
            present=count,
        )
        product = product._replace(present=self._list_rows(product))
        team.run(frame, product.blocks, self._pack_block, product)
        items = ceil_div(product.blocks, _BLOCKS) * ceil_div(inputs, COLUMNS)
        team.run(frame, items, self._multiply_panel, product)

    def _list_rows(self, product: _Product) -> Value:
        """Counts the rows that are kept, and zeroes the results of the others."""
        kept = Variable(0)
        with loop(0, product.present) as row:
            is_empty = is_zero(product.rows + row * product.outputs, product.outputs, self.lanes)
            with when(is_empty):
                (product.results + row * product.inputs).clear(product.inputs)
            with when(is_empty ^ 1):
                product.kept[kept.value] = row.astype(I32)
                kept.value += 1
        with loop(kept.value, ceil_div(kept.value, _HEIGHT) * _HEIGHT) as place:
            product.kept[place] = product.kept[place - 1]
        return kept.value

    def _pack_block(self, block: Value, product: _Product) -> None:
        with loop(0, _HEIGHT) as place, loop(0, product.outputs, _DEPTH) as start:
            row = product.rows + product.kept[block * _HEIGHT + place].astype(I64) * product.outputs
            with loop(0, _DEPTH, self.lanes) as step:
                output = start + step
                floats = (row + output).load(self.lanes, product.outputs - output)
                if isinstance(self.format, Int8):
                    floats *= (product.scales + output).load(self.lanes, product.outputs - output)
                product.block(block, start)[place * _DEPTH + step] = self.format.rounded(floats)

    def _multiply_panel(self, item: Value, product: _Product) -> None:
        lanes, strip, panels = self.lanes, self.strip, ceil_div(product.inputs, COLUMNS)
        # The last panel may overlap the one before it, and then writes the same numbers again.
        column = minimum(item % panels * COLUMNS, product.inputs - COLUMNS)
        first = item // panels * _BLOCKS
        blocks = minimum(product.blocks - first, _BLOCKS)
        piece, totals = local(F32, _DEPTH * COLUMNS), local(F32, _BLOCKS * _HEIGHT * COLUMNS)
        totals.clear(blocks * _HEIGHT * COLUMNS)

        def stored(output: Value) -> Pointer:
            return product.weights + (output * product.inputs + column)

        pace = ceil_div(constant(_DEPTH * strip // COLUMNS), blocks)
        with loop(0, product.outputs, _DEPTH) as start:
            depth = minimum(product.outputs - start, _DEPTH)
            with loop(0, depth) as step:
                for each in range(0, COLUMNS, lanes):
                    place = step * strip + (each // strip * strip * _DEPTH + each % strip)
                    piece[place] = self.format.widened((stored(start + step) + each).load(lanes))
            ahead = Variable(start + _DEPTH)
            with loop(0, blocks) as block, loop(0, COLUMNS, strip) as offset:
                # Each tile prefetches its share of the next piece, whose rows lie far apart.
                with loop(ahead.value, ahead.value + pace) as output:
                    for line in range(0, 4 * COLUMNS // self.format.per_word + 1, LINE_BYTES):
                        (stored(output).view(I8) + line).prefetch(2)
                ahead.value += pace
                own = totals + (block * _HEIGHT * COLUMNS + offset)
                self._add_tile(own, product.block(first + block, start), piece + offset * _DEPTH, depth)

        with loop(0, minimum(product.present - first * _HEIGHT, blocks * _HEIGHT)) as place:
            row = product.kept[first * _HEIGHT + place].astype(I64)
            product.results[row * product.inputs + column] = (totals + place * COLUMNS).load(COLUMNS)

    def _add_tile(self, totals: Pointer, block: Pointer, strip: Pointer, depth: Value) -> None:
        lanes, columns = self.lanes, range(0, self.strip, self.lanes)
        zeros = constant(0, vector(F32, lanes))
        sums = [[Variable(zeros) for _ in columns] for _ in range(_HEIGHT)]
        with loop(0, depth) as step:
            weights = [(strip + (step * self.strip + each)).load(lanes) for each in columns]
            for row, own in enumerate(sums):
                factor = block[step + row * _DEPTH]
                for total, weight in zip(own, weights, strict=True):
                    total.value = vectors.multiply_add(weight, factor, total.value)
        for row, own in enumerate(sums):
            for total, each in zip(own, columns, strict=True):
                home = totals + (row * COLUMNS + each)
                home[0] = home.load(lanes) + total.value
