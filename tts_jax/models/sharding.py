"""Where each array lives on a mesh, from one table of logical axes.

Computation follows the weights: a layer finds its mesh in their types, so no context is needed.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from tts_jax.models.config import ModelConfig

AnyMesh = Mesh | AbstractMesh

# Where key heads are fewer than devices, those along "group" share one.
_TENSOR = ("tensor", "group")

MESH_AXES = {
    "rows": ("data",),
    "experts": ("expert",),
    **dict.fromkeys(
        ("vocabulary", "width", "pairs", "heads", "key_heads", "recurrent_heads", "cached_heads"), _TENSOR
    ),
}
"""A logical axis is split over as many of its mesh axes as divide it, in order."""

LOGICAL_AXES: dict[str, tuple[str | None, ...]] = {
    r"layers\.\d+\.(keys|values)$": ("rows", None, None, "cached_heads", None, None),
    r"(layers\.|^)\d+\.(state|recent)$": ("rows", None, "cached_heads", None, None),
    r"embed_tokens|lm_head": ("vocabulary", None),
    r"experts\.gate_up_proj": ("experts", "pairs", None),
    r"experts\.down_proj": ("experts", None, "width"),
    r"experts\.gate_up_proj_bias": ("experts", "pairs"),
    r"experts\.down_proj_bias": ("experts", None),
    r"gate_up_proj": ("pairs", None),
    r"(gate|up)_proj": ("width", None),
    r"down_proj": (None, "width"),
    r"q_proj": ("heads", None),
    r"(qkv|k|v)_proj": ("key_heads", None),
    r"o_proj": (None, "heads"),
    r"in_proj_[qkvzab]": ("recurrent_heads", None),
    r"out_proj": (None, "recurrent_heads"),
    r"conv1d_[qkv]": ("recurrent_heads", None, None),
    r"A_log|dt_bias": ("recurrent_heads",),
}
"""By the first pattern found in an array's path. All other arrays are replicated."""

_PATTERNS = [(re.compile(rf"\b({pattern})\b"), axes) for pattern, axes in LOGICAL_AXES.items()]


def shardings(mesh: AnyMesh, arrays: Any, config: ModelConfig | None = None) -> Any:
    """A sharding for each array of some weights, a state or an adapter. `config` keeps heads whole."""
    heads = {}
    if config:
        heads = {"heads": config.num_attention_heads, "key_heads": config.num_key_value_heads}
        heads |= {"recurrent_heads": config.deltanet.num_key_heads} if config.deltanet else {}

    def units(axis: str | None, size: int) -> int:
        """How many pieces of an axis may part. A gate stays beside its input."""
        return size // 2 if axis == "pairs" else math.gcd(size, heads.get(axis or "", size))

    def place(path: Any, array: Any) -> NamedSharding:
        logical = _logical_axes(jax.tree_util.keystr(path, simple=True, separator="."), len(array.shape))
        spec = (
            _split(mesh, axis, units(axis, size)) for axis, size in zip(logical, array.shape, strict=False)
        )
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(place, arrays)


def bytes_per_device(arrays: Any, mesh: AnyMesh | None, config: ModelConfig | None = None) -> int:
    leaves = jax.tree.leaves(arrays)
    shapes = [x.shape for x in leaves]
    if mesh:
        placed = jax.tree.leaves(shardings(mesh, arrays, config))
        shapes = [each.shard_shape(shape) for each, shape in zip(placed, shapes, strict=True)]
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, leaves, strict=True))


def tensor_ways(mesh: AnyMesh) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in _TENSOR)


def row_shards(mesh: AnyMesh | None, batch: int) -> int:
    return mesh.shape["data"] if mesh and _split(mesh, "rows", batch) else 1


def from_host[Tree](arrays: Tree, mesh: Mesh | None, config: ModelConfig | None = None) -> Tree:
    """Places arrays that every process holds, with no traffic between them."""
    if mesh is None:
        return jax.device_put(arrays)

    def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(place, arrays, shardings(mesh, arrays, config))


def by_rows(activations: Float[Array, "B ..."], like: Any, *axes: str | None) -> Float[Array, "B ..."]:
    """Split by row and by any further logical `axes`, if the weights `like` are on a mesh."""
    if (mesh := mesh_of(like)) is None:
        return activations
    sizes = zip(("rows", *axes), activations.shape, strict=False)
    spec = PartitionSpec(*(_split(mesh, axis, size) for axis, size in sizes))
    return jax.lax.with_sharding_constraint(activations, NamedSharding(mesh, spec))


class Shard(NamedTuple):
    """One of the `devices` that serve a row, and its place on the axis of experts."""

    devices: int
    expert: Int[Array, ""] | int


def sum_of_shards[Tree](
    share: Callable[[Tree, Array, Shard], Array], module: Tree, inputs: Float[Array, "B N H"], like: Any
) -> Float[Array, "B N H"]:
    """Runs `share` on each device's own part of a module, and adds the results in one all-reduce."""
    if (mesh := mesh_of(like)) is None:
        return share(module, inputs, Shard(1, 0))
    axes = tuple(axis for axis in ("expert", *_TENSOR) if axis in mesh.axis_names)

    def on_device(module: Tree, inputs: Array) -> Array:
        expert = jax.lax.axis_index("expert") if "expert" in axes else 0
        shard = Shard(math.prod(mesh.shape[axis] for axis in axes), expert)
        return jax.lax.psum(share(module, inputs, shard), axes)

    rows = PartitionSpec(_split(mesh, "rows", len(inputs)))
    specs = jax.tree.map(lambda each: each.spec, shardings(mesh, module))
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(specs, rows), out_specs=rows, check_vma=False)
    return mapped(module, inputs)


def mesh_of(weights: Any) -> AbstractMesh | None:
    mesh = jax.typeof(jax.tree.leaves(weights)[0]).sharding.mesh
    return mesh if {"data", "expert", "tensor"} & set(mesh.axis_names) else None


def _logical_axes(path: str, rank: int) -> tuple[str | None, ...]:
    axes = next((axes for pattern, axes in _PATTERNS if pattern.search(path)), ())
    parts = set(path.split("."))
    if axes and "bias" in parts:
        axes = axes[:1]
    elif axes and parts & {"lora_A", "down"}:
        axes = (None, axes[1])
    elif axes and parts & {"lora_B", "up"}:
        axes = (axes[0], None)
    if not axes or rank < len(axes):
        return ()
    # In front there may be an axis of adapters, which is 1 or B long, and then one of layers.
    leading = ("rows", None) if parts & {"layers", "stack"} else ("rows",)
    return (*leading, *axes)[-rank:]


def _split(mesh: AnyMesh, logical: str | None, size: int) -> tuple[str, ...] | None:
    chosen = []
    for axis in MESH_AXES.get(logical or "", ()):
        if (ways := mesh.shape.get(axis, 1)) > 1 and size % ways == 0:
            chosen.append(axis)
            size //= ways
    return tuple(chosen) or None
