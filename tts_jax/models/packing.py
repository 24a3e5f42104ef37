"""From a tensor for each projection of each layer to the few that a network holds, and back.

Projections that share an input are fused, and the layers of a slot are stacked on a leading axis.
"""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tts_jax.errors import CheckpointError

_LAYER = re.compile(r"(?<=\blayers\.)\d+")
_PROJECTION = re.compile(r"(.*\.)(\w+_proj)(\.weight|\.bias|)")


def is_stacked(name: str) -> bool:
    return _LAYER.search(name) is not None


def fuse(parts: Sequence[Any], widths: Sequence[int], axis: int) -> Any:
    """Takes `widths` rows from each part in turn, so that an even split keeps related rows together."""
    before, after = parts[0].shape[:axis], parts[0].shape[axis:][1:]
    groups = [part.reshape(*before, -1, width, *after) for part, width in zip(parts, widths, strict=True)]
    return parts[0].__array_namespace__().concat(groups, axis=axis).reshape(*before, -1, *after)


def cut(fused: Any, widths: Sequence[int], place: int, axis: int) -> Any:
    """The part that `fuse` had in this `place`. For both, `axis` counts from the end."""
    before, after, start = fused.shape[:axis], fused.shape[axis:][1:], sum(widths[:place])
    rows = (..., slice(start, start + widths[place]), *[slice(None)] * len(after))
    return fused.reshape(*before, -1, sum(widths), *after)[rows].reshape(*before, -1, *after)


def _stack(layers: Sequence[Any]) -> Any:
    return layers[0].__array_namespace__().stack(layers)


class Packing(NamedTuple):
    """The rule for one network. It takes NumPy or JAX arrays, and leaves a LoRA's factors unfused.

    Attributes:
        period: The number of slots.
        qkv_widths: The rows of q, k and v that belong to one key head.
    """

    period: int
    qkv_widths: tuple[int, int, int]

    def parts(self, name: str) -> dict[str, int]:
        """What a tensor is fused from, with the width of each part. Any other is its own only part."""
        if (match := _PROJECTION.fullmatch(name)) and (widths := self._fusions.get(match[2])):
            return {match[1] + part + match[3]: width for part, width in widths.items()}
        return {name: 1}

    def pack(
        self, tensors: Mapping[str, Any], fuse: Callable[..., Any] = fuse, stack: Callable[..., Any] = _stack
    ) -> dict[str, Any]:
        """Only `fuse` and `stack` touch the arrays, which may therefore still be on disk."""
        packed, stacks = {}, collections.defaultdict[str, dict[int, Any]](dict)
        for name in dict.fromkeys(map(self._whole, tensors)):
            parts = self.parts(name)
            join = functools.partial(fuse, widths=list(parts.values()), axis=_row_axis(name))
            tensor = _joined(name, join, [tensors[x] for x in parts]) if len(parts) > 1 else tensors[name]
            if is_stacked(name):
                index, slot = divmod(_number(name), self.period)
                stacks[_renumbered(name, slot)][index] = tensor
            else:
                packed[name] = tensor
        return packed | {
            name: _joined(name, stack, [layers[index] for index in sorted(layers)])
            for name, layers in stacks.items()
        }

    def unpack(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        unpacked = {}
        for stack_name, stack in tensors.items():
            for index, name in self._layers(stack_name, stack.shape):
                layer, parts = jax.tree.map(lambda x, index=index: x[index], stack), self.parts(name)
                for place, part in enumerate(parts):
                    rows = functools.partial(cut, widths=[*parts.values()], place=place, axis=_row_axis(name))
                    unpacked[part] = jax.tree.map(rows, layer) if len(parts) > 1 else layer
        return unpacked

    def unpack_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        # Arrays with no strides take no memory, and nor do their parts.
        hollow = {name: np.broadcast_to(False, shape) for name, shape in shapes.items()}
        return {name: part.shape for name, part in self.unpack(hollow).items()}

    def pruned(self, tensors: Mapping[str, Any], name: str, kept: Sequence[int], period: int) -> Any:
        """Tensor `name` of a network with another `period`, that has only the `kept` layers of this one."""
        if not is_stacked(name):
            return tensors[name]
        places = (divmod(layer, self.period) for layer in kept[_number(name) :: period])
        layers = [
            jax.tree.map(lambda x, index=index: x[index], tensors[_renumbered(name, slot)])
            for index, slot in places
        ]
        return _joined(name, _stack, layers)

    @property
    def _fusions(self) -> dict[str, dict[str, int]]:
        return {
            "qkv_proj": dict(zip(("q_proj", "k_proj", "v_proj"), self.qkv_widths, strict=True)),
            "gate_up_proj": {"gate_proj": 1, "up_proj": 1},
        }

    def _whole(self, name: str) -> str:
        match = _PROJECTION.fullmatch(name)
        fusions = self._fusions.items()
        return next((match[1] + x + match[3] for x, parts in fusions if match and match[2] in parts), name)

    def _layers(self, name: str, shape: tuple[int, ...]) -> list[tuple[Any, str]]:
        """The index and the name of each layer's tensor in a stack."""
        if not is_stacked(name):
            return [(..., name)]
        return [(index, _renumbered(name, _number(name) + index * self.period)) for index in range(shape[0])]


def _joined(name: str, join: Callable[..., Any], matrices: Sequence[Any]) -> Any:
    """A quantised matrix's values and scales are joined alike."""
    if len({jax.tree.structure(matrix) for matrix in matrices}) > 1:
        raise CheckpointError(f"only some of the layers or parts of {name} are quantised")
    return jax.tree.map(lambda *arrays: join(arrays), *matrices)


def _row_axis(name: str) -> int:
    return -1 if name.endswith(".bias") else -2


def _number(name: str) -> int:
    return int(_LAYER.findall(name)[0])


def _renumbered(name: str, number: int) -> str:
    return _LAYER.sub(str(number), name)
