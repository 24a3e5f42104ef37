"""Which meshes suit a model, and which one to use."""

import math

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh

from tts_jax.errors import InputError
from tts_jax.models.config import ModelConfig
from tts_jax.options import MeshShape


def choose(config: ModelConfig, devices: int, asked: MeshShape | None = None) -> MeshShape:
    """`asked`, if it suits. With none, the model is split as far as it goes, and then the rows.

    A mesh of one device is allowed however many there are.
    """
    tensor = math.gcd(devices, *_split_by_tensor(config).values())
    expert = math.gcd(devices // tensor, config.experts.num_experts if config.experts else 1)
    best = MeshShape(data=devices // tensor // expert, expert=expert, tensor=tensor)
    if asked and (fault := _fault(config, devices, asked)):
        raise InputError(f"the mesh {asked} {fault}; --mesh {best} works")
    return asked or best


def build(shape: MeshShape, config: ModelConfig) -> Mesh | None:
    axes = _axes(shape, config)
    return (
        jax.make_mesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))
        if shape.size > 1
        else None
    )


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
    return sizes
