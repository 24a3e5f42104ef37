"""From tensors as they are published to one for each projection of each layer, and back.

A joined tensor is cut into its parts, since an even split over devices would mix them up. Experts
that are stored one by one are stacked. Saved adapters use these names.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tts_jax.errors import CheckpointError
from tts_jax.models.config import ModelConfig

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


def arranged(
    config: ModelConfig,
    published: Mapping[str, Any],
    cut: Callable[..., Any] = jax.lax.slice_in_dim,
    stack: Callable[[list[Any]], Any] = jnp.stack,
) -> dict[str, Any]:
    """Only `cut` and `stack` touch the arrays, which may therefore still be on disk."""
    tensors, joined = {}, config.family.joined(config)
    experts: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for name, tensor in published.items():
        if single := _ONE_EXPERT.fullmatch(name):
            experts[f"{single[1]}.{single[3]}"][int(single[2])] = tensor
        elif ending := next((ending for ending in joined if name.endswith(ending)), None):
            axis, sizes = joined[ending]
            if tensor.shape[axis : axis + 1] != (total := sum(sizes.values()),):
                raise CheckpointError(f"{name} has shape {tensor.shape}, but the config says {total} rows")
            bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
            for part, (start, stop) in zip(sizes, bounds, strict=True):
                rows = functools.partial(cut, start_index=start, limit_index=stop, axis=axis)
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
            stored[prefix + ending] = np.concatenate([stored.pop(prefix + part) for part in sizes], axis)
    return stored


def published_name(config: ModelConfig, name: str) -> str:
    """Of the tensor that `arranged` cuts this one from."""
    for ending, (_, sizes) in config.family.joined(config).items():
        if part := next(filter(name.endswith, sizes), None):
            return name.removesuffix(part) + ending
    return name
