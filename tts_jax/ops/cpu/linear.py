"""The kernel of `grouped_linear`, and of `linear`, which has one group.

Weights are read once, as they are stored. In each step, four words of a matrix row are broadcast
and multiplied by a bundle: a vector with the same four words of several input rows. The next
weights are prefetched at an even pace, so that reading and multiplying overlap. Rows of zeros are
left out, and no row's result depends on the other rows.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

from tts_jax.ops.cpu import vectors
from tts_jax.ops.cpu.ffi import Frame
from tts_jax.ops.cpu.formats import Format, Int8, Mxfp4
from tts_jax.ops.cpu.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    ceil_div,
    clip,
    constant,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    splat,
    vector,
    when,
)
from tts_jax.ops.cpu.threads import Team

_WORDS = 4
# As integers, this many of a lane's inputs have one scale. No total can overflow over them in int8.
_INPUTS_PER_SCALE = 256
# The weights in one item of work. Many blocks of rows take turns on a wide panel, in the second cache.
_PANEL_BYTES, _WIDE_PANEL_BYTES = 2**15, 2**18
_LEAST_PREFETCH_BYTES, LINE_BYTES = 2**13, 64


def is_zero(row: Pointer, size: Value, lanes: int) -> Value:
    start, seen = Variable(0), Variable(constant(0, I32))
    with repeat_while(lambda: (start.value < size) & seen.value.equals(0)):
        floats = (row + start.value).load(4 * lanes, size - start.value)
        seen.value = vectors.fold(operator.or_, floats.view(I32) << 1)
        start.value += 4 * lanes
    return seen.value.equals(0)


class _Product(NamedTuple):
    """One call.

    Attributes:
        kept: The rows that are not zero. Each group repeats its last one to fill a bundle.
        owners: The place in `groups` of each bundle.
        groups: For each group that has any bundles: its matrix, its first bundle and their end.
        packed: The bundles in the weights' dtype, each taking `stride` words. Those of a block alternate.
        panel: The outputs in one item of work.
    """

    rows: Pointer
    weights: Pointer
    scales: Pointer
    results: Pointer
    kept: Pointer
    owners: Pointer
    groups: Pointer
    packed: Pointer
    inputs: Value
    outputs: Value
    stride: Value
    panel: Value

    def group(self, place: Value) -> list[Value]:
        return [self.groups[3 * place + field].astype(I64) for field in range(3)]


@dataclasses.dataclass(frozen=True)
class Linear:
    format: Format

    @property
    def lanes(self) -> int:
        return self.format.machine.lanes

    @property
    def step(self) -> int:
        """The inputs in one step. A row must be whole steps."""
        return _WORDS * self.format.per_word

    @property
    def steps_per_scale(self) -> int:
        return _INPUTS_PER_SCALE // self.format.per_word

    @property
    def bundle(self) -> int:
        return self.lanes // _WORDS

    @property
    def tile(self) -> tuple[int, int]:
        """The outputs, and the block of bundles, whose totals fill the registers."""
        if self.format.machine.registers < 32:
            return (2, 4) if isinstance(self.format, Mxfp4) else (3, 3)
        return (4, 4) if self.format.parts > 1 else (6, 4)

    @property
    def widest(self) -> int:
        """The outputs in a tile for a bundle left over, whose few totals would keep each other waiting."""
        has_spare = self.format.machine.registers < 32 and type(self.format) is not Int8
        return self.tile[0] * (2 if has_spare else 1)

    def scratch_shapes(self, rows: int, inputs: int, groups: int) -> list[tuple[int, ...]]:
        """Of the words for `packed`, and for the three lists."""
        bundles, steps = rows // self.bundle + min(groups, rows), inputs // self.step
        scales = -(-steps // self.steps_per_scale) * isinstance(self.format, Int8)
        stride = (steps * self.format.parts + scales) * self.lanes
        return [(bundles, stride), (bundles * (self.bundle + 4),)]

    def emit(self, team: Team, frame: Frame) -> None:
        """(rows [R, in], stack [..., out, in], scales, layer, sizes [E]) → results, and the scratch."""
        (rows, stack, scales, layer, sizes), (results, packed, lists) = frame.arguments(5), frame.results(3)
        (count, inputs), (outputs, elements), (experts,) = rows.last(2), stack.last(2), sizes.last(1)
        most_bundles, stride = packed.last(2)
        product = _Product(
            rows=rows.data(F32),
            weights=stack.data(I32),
            scales=scales.data(F32),
            results=results.data(F32),
            kept=lists.data(I32),
            owners=lists.data(I32) + most_bundles * self.bundle,
            groups=lists.data(I32) + most_bundles * (self.bundle + 1),
            packed=packed.data(I32),
            inputs=inputs,
            outputs=outputs,
            stride=stride,
            panel=outputs,
        )
        layers = stack.size() // (experts * outputs * elements)
        first_matrix = clip(layer.data(I32)[0].astype(I64), 0, layers - 1) * experts
        bundles, groups = self._list_rows(product, count, sizes.data(I32), experts, first_matrix)

        width, height, row_bytes = self.widest, self.tile[1], 4 * inputs // self.format.per_word
        panel_bytes = select(bundles > 4 * height * groups, constant(_WIDE_PANEL_BYTES), _PANEL_BYTES)
        product = product._replace(panel=ceil_div(panel_bytes, row_bytes * width) * width)
        team.run(frame, ceil_div(bundles, height), self._pack_bundles, product, bundles)
        team.run(frame, groups * ceil_div(outputs, product.panel), self._multiply_panel, product)

    def _list_rows(
        self, product: _Product, count: Value, sizes: Pointer, experts: Value, first_matrix: Value
    ) -> tuple[Value, Value]:
        """Fills the lists, and zeroes the results of the other rows. Counts the bundles and the groups."""
        start, kept, groups = Variable(0), Variable(0), Variable(0)
        with loop(0, experts) as expert:
            first = kept.value // self.bundle
            end = clip(start.value + sizes[expert].astype(I64), start.value, count)
            with loop(start.value, end) as row:
                is_empty = is_zero(product.rows + row * product.inputs, product.inputs, self.lanes)
                with when(is_empty):
                    (product.results + row * product.outputs).clear(product.outputs)
                with when(is_empty ^ 1):
                    product.kept[kept.value] = row.astype(I32)
                    product.owners[kept.value // self.bundle] = groups.value.astype(I32)
                    kept.value += 1
            with repeat_while(lambda: kept.value % self.bundle > 0):
                product.kept[kept.value] = product.kept[kept.value - 1]
                kept.value += 1
            with when(kept.value // self.bundle > first):
                for place, field in enumerate((first_matrix + expert, first, kept.value // self.bundle)):
                    product.groups[3 * groups.value + place] = field.astype(I32)
                groups.value += 1
            start.value = end
        (product.results + start.value * product.outputs).clear((count - start.value) * product.outputs)
        return kept.value // self.bundle, groups.value

    def _pack_bundles(self, item: Value, product: _Product, bundles: Value) -> None:
        steps, lanes, height = product.inputs // self.step, self.lanes, self.tile[1]
        per_word = self.format.per_word
        with loop(height * item, minimum(height * (item + 1), bundles)) as bundle:
            _, first, end = product.group(product.owners[bundle].astype(I64))
            place = (bundle - first) % height
            packed = product.packed + ((bundle - place) * product.stride + place * lanes)
            spacing = minimum(end - (bundle - place), height) * lanes
            rows = [product.rows + row * product.inputs for row in self._rows_of(product, bundle)]

            def read(step: Value) -> Value:
                return vectors.concatenate([(row + step * self.step).load(self.step) for row in rows])

            def write(step: Value, floats: Value) -> None:
                for part, operand in enumerate(self.format.operands(floats)):
                    packed[(step * self.format.parts + part) * spacing] = operand

            if not isinstance(self.format, Int8):
                with loop(0, steps) as step:
                    write(step, read(step))
                return
            with loop(0, steps, self.steps_per_scale) as start:
                stop = minimum(start + self.steps_per_scale, steps)
                # As integers, magnitudes keep their order, and NaN is the largest.
                sizes = Variable(constant(0, vector(I32, per_word * lanes)))
                with loop(start, stop) as step:
                    sizes.value = maximum(sizes.value, read(step).view(I32) & 0x7FFFFFFF)
                by_place = (sizes.value[place::per_word] for place in range(per_word))
                largest = functools.reduce(maximum, by_place).view(F32)
                packed[self._scales_of(start, steps) * spacing] = scales = (largest + 1e-30) / 32767
                inverses = vectors.interleave([1 / scales] * per_word)
                with loop(start, stop) as step:
                    write(step, read(step) * inverses)

    def _multiply_panel(self, item: Value, product: _Product) -> None:
        (width, height), inputs = self.tile, product.inputs
        panels = ceil_div(product.outputs, product.panel)
        matrix, first, end = product.group(item // panels)
        words, first_output = inputs // self.format.per_word, matrix * product.outputs
        # MXFP4 has a scale in bfloat16 for each step, where int8 has one for the row.
        scales = product.scales + first_output
        if isinstance(self.format, Mxfp4):
            scales = product.scales.view(I16) + first_output * (inputs // self.step)
        product = product._replace(weights=product.weights + first_output * words, scales=scales)
        start = item % panels * product.panel
        stop, blocks = minimum(start + product.panel, product.outputs), ceil_div(end - first, height)

        # A lone block prefetches the next tile. Several share out the next panel.
        lead = select(blocks > 1, product.panel, width) * 4 * words
        following = (product.weights + start * words).view(I8) + maximum(lead, _LEAST_PREFETCH_BYTES)
        ahead = Variable(0)
        with loop(first, end, height) as bundle:
            present = minimum(end - bundle, height)
            widths = select(present.equals(1) & (blocks > 1), constant(self.widest), width)
            for count, wide in dict.fromkeys([(1, self.widest), *((n + 1, width) for n in range(height))]):
                pace = ceil_div(constant(4 * _WORDS * wide), blocks)
                with when(present.equals(count) & widths.equals(wide)), loop(start, stop, wide) as output:
                    totals = self._multiply_tile(
                        product, output, wide, bundle, count, following + ahead.value, pace
                    )
                    for place, own in enumerate(totals):
                        self._write_results(product, output, bundle + place, own)
                    ahead.value += pace * (inputs // self.step)

    def _multiply_tile(
        self,
        product: _Product,
        output: Value,
        width: int,
        bundle: Value,
        count: int,
        ahead: Pointer,
        pace: Value,
    ) -> list[list[Value]]:
        """For each of `count` bundles and each output, a vector of partial sums."""
        format, lanes, steps = self.format, self.lanes, product.inputs // self.step
        outputs = [minimum(output + each, product.outputs - 1) for each in range(width)]
        weights = [product.weights + each * steps * _WORDS for each in outputs]
        packed = product.packed + bundle * product.stride

        def block(index: Value) -> list[Value]:
            return [(packed + (index * count + each) * lanes).load(lanes) for each in range(count)]

        def accumulate(start: Value, stop: Value, zeros: Value) -> list[list[Value]]:
            totals = [[Variable(zeros) for _ in weights] for _ in range(count)]
            with loop(start, stop) as step:
                for line in range(0, 4 * _WORDS * width, LINE_BYTES):
                    (ahead + (step * pace + line)).prefetch(format.machine.prefetch_cache)
                operands = [block(step * format.parts + part) for part in range(format.parts)]
                for place, row in enumerate(weights):
                    words = vectors.concatenate([(row + step * _WORDS).load(_WORDS)] * self.bundle)
                    if isinstance(format, Mxfp4):
                        scale = product.scales[outputs[place] * steps + step]
                        self._add_scaled([own[place] for own in totals], words, scale, operands)
                        continue
                    for part, bundles in zip(format.split(words), operands, strict=True):
                        for own, operand in zip(totals, bundles, strict=True):
                            own[place].value = format.dot(own[place].value, part, operand)
            return [[total.value for total in own] for own in totals]

        zeros = constant(0, vector(F32, lanes))
        if not isinstance(format, Int8):
            return accumulate(constant(0), steps, zeros)
        is_scaled = isinstance(format, Mxfp4)
        scaled = [[Variable(zeros) for _ in weights] for _ in range(count)]
        with loop(0, steps, self.steps_per_scale) as start:
            whole = accumulate(
                start, minimum(start + self.steps_per_scale, steps), zeros if is_scaled else zeros.view(I32)
            )
            for own, integers, scales in zip(
                scaled, whole, block(self._scales_of(start, steps)), strict=True
            ):
                for total, integer in zip(own, integers, strict=True):
                    total.value = vectors.multiply_add(
                        integer if is_scaled else integer.astype(F32), scales.view(F32), total.value
                    )
        return [[total.value for total in own] for own in scaled]

    def _add_scaled(
        self, totals: list[Variable], words: Value, scale: Value, operands: list[list[Value]]
    ) -> None:
        """Adds one step of one output, which has a scale of its own, to the total of each bundle."""
        parts = self.format.split(words)
        scales = (splat(scale, 2 * self.lanes).view(I32) << 16).view(F32)
        for total, *own in zip(totals, *operands, strict=True):
            whole = constant(0, words.type)
            for part, operand in zip(parts, own, strict=True):
                whole = self.format.dot(whole, part, operand)
            total.value = vectors.multiply_add(whole.astype(F32), scales, total.value)

    def _write_results(self, product: _Product, output: Value, bundle: Value, totals: list[Value]) -> None:
        sums, present = vectors.sums(totals, _WORDS), minimum(product.outputs - output, len(totals))
        for place, row in enumerate(self._rows_of(product, bundle)):
            own = sums[place :: self.bundle]
            if isinstance(self.format, Mxfp4):
                own *= 1 / self.format.gain
            elif isinstance(self.format, Int8):
                own *= (product.scales + output).load(own.lanes, present)
            (product.results + (row * product.outputs + output)).store(own, present)

    def _rows_of(self, product: _Product, bundle: Value) -> list[Value]:
        return [product.kept[bundle * self.bundle + each].astype(I64) for each in range(self.bundle)]

    def _scales_of(self, step: Value, steps: Value) -> Value:
        """An int8 bundle's scales follow its steps."""
        return steps * self.format.parts + step // self.steps_per_scale
