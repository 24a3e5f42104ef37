"""Which meshes suit a model, and how one is laid over the devices.

A node is a set of devices with fast links between them: a host of GPUs, or a slice of TPUs.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from tts_jax.errors import InputError
from tts_jax.models.config import ModelConfig
from tts_jax.options import MeshShape

# A narrower slice of an expert leaves much of a matrix unit idle.
_NARROWEST_EXPERT = 256


def choose(config: ModelConfig, devices: int, asked: MeshShape | None = None) -> MeshShape:
    """`asked`, if it suits. With none, the model is split as far as it goes, and then the rows.

    A mesh of one device is allowed however many there are.
    """
    best = candidates(config, devices, nodes=1)[0]
    if asked and (fault := _fault(config, devices, asked)):
        raise InputError(f"the mesh {asked} {fault}; --mesh {best} works")
    return asked or best


def candidates(config: ModelConfig, devices: int, nodes: int) -> list[MeshShape]:
    """The first keeps each copy of the model inside a node. Later ones spread it over more and more."""
    node, experts = devices // nodes, config.experts
    splits = list(
        itertools.product(
            _divisors(math.gcd(devices, *_split_by_tensor(config).values())),
            _divisors(math.gcd(devices, experts.num_experts if experts else 1)),
        )
    )

    def merit(split: tuple[int, int]) -> tuple[int, ...]:
        tensor, expert = split
        wide = not experts or experts.moe_intermediate_size // tensor >= _NARROWEST_EXPERT
        suits = wide and node % tensor == 0
        return tensor * expert, suits, tensor if suits else expert

    best = (
        max((split for split in splits if node * spanned % math.prod(split) == 0), key=merit)
        for spanned in _divisors(nodes)
    )
    return [
        MeshShape(data=devices // tensor // expert, expert=expert, tensor=tensor)
        for tensor, expert in dict.fromkeys(best)
    ]


def node_count(devices: Sequence[Any]) -> int:
    sizes = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(set(sizes.values())) > 1:
        listed = ", ".join(map(str, sizes.values()))
        raise InputError(f"the nodes have {listed} devices; give each of them the same number")
    return len(sizes)


def build(shape: MeshShape, config: ModelConfig) -> Mesh | None:
    if shape.size == 1:
        return None
    axes = _axes(shape, config)
    devices = arrange([*axes.values()], jax.devices()[: shape.size])
    return Mesh(devices, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def arrange(sizes: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """The first axes exchange the least, so they are the first to cross between nodes.

    `jax.make_mesh` refuses several nodes, and a TPU slice whose sides do not match the axes.
    """
    if (nodes := node_count(devices)) == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in sizes:
        across.append(math.gcd(size, nodes // math.prod(across)))
    within = [size // ways for size, ways in zip(sizes, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def abstract(shape: MeshShape, config: ModelConfig) -> AbstractMesh | None:
    axes = _axes(shape, config)
    return AbstractMesh(tuple(axes.values()), tuple(axes)) if shape.size > 1 else None


def _axes(shape: MeshShape, config: ModelConfig) -> dict[str, int]:
    key_heads = math.gcd(shape.tensor, config.num_key_value_heads)
    return {
        "data": shape.data,
        "expert": shape.expert,
        "tensor": key_heads,
        "group": shape.tensor // key_heads,
    }


def _fault(config: ModelConfig, devices: int, shape: MeshShape) -> str | None:
    if shape.size not in (1, devices):
        return f"needs {shape.size} devices, but there {'is 1' if devices == 1 else f'are {devices}'}"
    for what, size in _split_by_tensor(config).items():
        if size % shape.tensor:
            return f"does not divide the model's {size} {what}"
    experts = config.experts.num_experts if config.experts else 0
    return f"does not divide the model's {experts} experts" if max(experts, 1) % shape.expert else None


def _split_by_tensor(config: ModelConfig) -> dict[str, int]:
    sizes = {"attention heads": config.num_attention_heads, "MLP units": config.intermediate_size}
    if config.deltanet:
        sizes["DeltaNet key heads"] = config.deltanet.num_key_heads
    if config.experts:
        sizes["units of an expert"] = config.experts.moe_intermediate_size
        if config.quantisation and config.quantisation.format == "MXFP4":
            sizes["pairs of units that share a byte"] = config.experts.moe_intermediate_size // 2
    return sizes


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
