"""From tensors as they are published to one for each projection of each layer, and back.

A joined tensor is cut into its parts, since an even split over devices would mix them up. Experts
that are stored one by one are stacked. Saved adapters use these names.
"""

import collections
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tts_jax.errors import CheckpointError
from tts_jax.models import packing
from tts_jax.models.config import ModelConfig
from tts_jax.ops import Mxfp4

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


def arranged(
    config: ModelConfig,
    published: Mapping[str, Any],
    cut: Callable[..., Any] = packing.cut,
    stack: Callable[[list[Any]], Any] = jnp.stack,
) -> dict[str, Any]:
    """Only `cut` and `stack` touch the arrays, which may therefore still be on disk."""
    tensors, joined = {}, config.family.joined(config)
    experts: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for name, tensor in _with_experts_turned(config, published).items():
        if single := _ONE_EXPERT.fullmatch(name):
            experts[f"{single[1]}.{single[3]}"][int(single[2])] = tensor
        elif ending := next((ending for ending in joined if name.endswith(ending)), None):
            (axis, sizes), rank = joined[ending], len(tensor.shape)
            if axis >= rank or tensor.shape[axis] % sum(sizes.values()):
                raise CheckpointError(
                    f"{name} has shape {tensor.shape}, but the config says parts of {sizes}"
                )
            for place, part in enumerate(sizes):
                rows = functools.partial(cut, widths=[*sizes.values()], place=place, axis=axis - rank)
                tensors[name.removesuffix(ending) + part] = jax.tree.map(rows, tensor)
        else:
            tensors[name] = tensor

    for name, each in experts.items():
        if sorted(each) != list(range(len(each))) or len({x.shape for x in each.values()}) > 1:
            raise CheckpointError(f"the experts of {name} are not all there, or differ in shape")
        tensors[name] = jax.tree.map(lambda *parts: stack(list(parts)), *(each[n] for n in sorted(each)))
    return tensors


def published(config: ModelConfig, tensors: Mapping[str, np.ndarray], fused: bool) -> dict[str, np.ndarray]:
    """The inverse of `arranged`, with experts `fused` or one by one."""
    stored = dict(tensors)
    for name in [name for name in tensors if ".experts." in name and not fused]:
        prefix, _, projection = name.rpartition(".")
        stored |= {f"{prefix}.{n}.{projection}.weight": each for n, each in enumerate(stored.pop(name))}
    for ending, (axis, sizes) in config.family.joined(config).items():
        first = next(iter(sizes))
        for prefix in [name.removesuffix(first) for name in stored if name.endswith(first)]:
            parts = [stored.pop(prefix + part) for part in sizes]
            stored[prefix + ending] = packing.fuse(parts, [*sizes.values()], axis - parts[0].ndim)
    return _with_experts_turned(config, stored)


def published_name(config: ModelConfig, name: str) -> str:
    """Of the tensor that `arranged` cuts this one from."""
    for ending, (_, sizes) in config.family.joined(config).items():
        if part := next(filter(name.endswith, sizes), None):
            return name.removesuffix(part) + ending
    return name


def _with_experts_turned(config: ModelConfig, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Between [experts, in, out] and [experts, out, in], for a family that publishes the first."""

    def is_turned(name: str, tensor: Any) -> bool:
        is_experts = name.endswith(("experts.gate_up_proj", "experts.down_proj")) and len(tensor.shape) == 3
        return config.family.transposed_experts and is_experts and not isinstance(tensor, Mxfp4)

    return {name: x.mT if is_turned(name, x) else x for name, x in tensors.items()}
