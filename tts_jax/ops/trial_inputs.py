"""The small inputs on which an accelerator's kernels are tried."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from tts_jax.ops.heads import HeadNorms, Rotation
from tts_jax.ops.matrices import BlockScaled, InStack, Mxfp4, Quantised, Stored, parts, precision
from tts_jax.ops.pages import KeyValues, Pages, Visible

_LAYERS = 2
_LAST: Any = np.int32(_LAYERS - 1)


@dataclasses.dataclass(frozen=True)
class ProductTrial:
    """The last layer of a stack. Among experts, one is idle, one is crowded, and a row is left over.

    Attributes:
        shape: Of one layer's weights.
        runs: The scales in each row of a matrix in FP8 or MXFP4.
    """

    rows: int
    shape: tuple[int, ...]
    stored: np.dtype
    precision: np.dtype
    runs: int

    @classmethod
    def like(cls, weight: Stored | InStack, rows: int, shape: tuple[int, ...], runs: int = 1) -> Self:
        return cls(rows, shape, parts(weight)[0].dtype, precision(weight), runs)

    @property
    def temporary_bytes(self) -> float:
        activations = 4 * self.rows * sum(self.shape[-2:])
        return max(math.prod(self.shape) * self.stored.itemsize, 4 * activations + 2**20)

    def arguments(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        values = rng.integers(-127, 128, (_LAYERS, *self.shape), np.int8).astype(self.stored)
        scales = rng.uniform(0.5, 2, (*values.shape[:-1], self.runs))

        def held(layers: Any) -> Any:
            if self.stored == np.int8:
                return Quantised(values[layers], scales[layers].astype(np.float32))
            if self.stored == np.uint8:
                return Mxfp4(values[layers][..., ::2], scales[layers].astype(self.precision))
            if self.stored.itemsize == 1:
                return BlockScaled(values[layers], scales[layers].astype(self.precision))
            return values[layers]

        weight = InStack(held(-1), held(...), _LAST)
        rows = rng.standard_normal((self.rows, self.shape[-1]), np.float32)
        if len(self.shape) == 2:
            return rows, weight
        places = np.arange(max(self.rows - 1, 1))
        chosen = np.where(places % 2, self.shape[0] - 1, 1 + places // 2 % (self.shape[0] - 1))
        return rows, weight, np.bincount(chosen, minlength=self.shape[0]).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class AttentionTrial:
    """Two rows of two key heads, on shuffled pages. Each query has its own range and its own ancestors.

    Attributes:
        shared_by: The query heads of each key head.
    """

    tokens: int
    shared_by: int
    head_dim: int
    page_size: int
    stored: np.dtype
    has_sinks: bool

    temporary_bytes = math.inf

    def arguments(self) -> tuple[Any, ...]:
        rng, columns, heads = np.random.default_rng(0), 1024 // self.page_size, 2 * self.shared_by

        def normal(*shape: int) -> Any:
            return rng.standard_normal((*shape, self.head_dim), np.float32)

        pages = Pages(*normal(2, 1, _LAYERS, 2 * columns, 2, self.page_size).astype(self.stored))
        table = rng.permutation(2 * columns).reshape(2, -1)
        starts, ends = np.sort(rng.integers(0, columns * self.page_size, (2, 2, self.tokens)), axis=0)
        # In so short a row, the dense entries count for much.
        starts[1], ends[1] = starts[1] // 256, ends[1] // 256
        dense = np.tril(rng.random((2, self.tokens, self.tokens)) < 0.5) | np.eye(self.tokens, dtype=bool)
        visible = Visible._make([*(x.astype(np.int32) for x in (table, starts, ends)), dense])
        queries, fresh = 2 * normal(2, self.tokens, heads), KeyValues(*normal(2, 2, self.tokens, 2))
        sinks = rng.standard_normal(heads, np.float32) if self.has_sinks else None
        return queries, fresh, pages, _LAST, visible, None, sinks


class CacheTrial(AttentionTrial):
    """The same with no dense entries, so each query sees some of the cache."""

    def arguments(self) -> tuple[Any, ...]:
        queries, _, pages, layer, visible, *_ = super().arguments()
        return queries, pages, layer, visible._replace(ends=visible.ends + 1)


class SlopesTrial(CacheTrial):
    """The same with what a gradient needs."""

    def arguments(self) -> tuple[Any, ...]:
        queries, *rest = super().arguments()
        change = np.random.default_rng(1).standard_normal(queries.shape, np.float32)
        return queries, *rest, 6 + change[..., :1], change, 4 * change[..., 1:2]


@dataclasses.dataclass(frozen=True)
class HeadsTrial:
    """Two rows of three tokens, with two key heads.

    Attributes:
        each: The queries, the key and the value of one key head.
    """

    each: int
    head_dim: int
    rotary: int
    has_norms: bool

    temporary_bytes = math.inf

    def arguments(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)

        def normal(*shape: int) -> Any:
            return rng.standard_normal(shape, np.float32)

        weights = (InStack(x[-1], x, _LAST) for x in normal(2, _LAYERS, self.head_dim))
        norms = HeadNorms._make([*weights, *np.float32([0.5, 1])])
        rotate = Rotation(*normal(2, 2, 3, 1, 2, self.rotary // 2))
        return normal(2, 3, 2, self.each, self.head_dim), rotate, norms if self.has_norms else None
