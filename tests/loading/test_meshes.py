"""On stand-ins for devices, which JAX's own routines lay out."""

import dataclasses

import numpy as np
import pytest

import tts_jax
from benchmarks import shapes
from tts_jax.loading import meshes


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int = 0
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def gpus(*nodes):
    places = [node for node, size in enumerate(nodes) for _ in range(size)]
    return [Device(number, node) for number, node in enumerate(places)]


def v6e(slices, side):
    places = np.ndindex(slices, side, side)
    return [Device(n, node, "tpu", "TPU v6 lite", (x, y, 0)) for n, (node, y, x) in enumerate(places)]


@pytest.mark.parametrize(
    ("devices", "sizes", "crossing"),
    [
        (gpus(8, 8), (2, 1, 8, 1), [0]),
        (gpus(8, 8), (1, 4, 2, 2), [1]),
        (gpus(8, 8), (1, 1, 8, 2), [2]),
        (gpus(*[4] * 6), (3, 4, 2, 1), [0, 1]),
        (v6e(1, 4), (1, 1, 8, 2), []),
        (v6e(1, 4), (1, 1, 2, 8), []),
        (v6e(2, 4), (2, 1, 8, 2), [0]),
    ],
)
def test_every_device_has_a_place_and_the_first_axes_cross_nodes(devices, sizes, crossing):
    mesh = meshes.arrange(sizes, devices)
    assert (mesh.shape, set(mesh.flat)) == (sizes, set(devices))
    nodes = np.vectorize(lambda device: device.slice_index)(mesh)
    assert [axis for axis in range(4) if np.ptp(nodes, axis).any()] == crossing


def test_nodes_of_unequal_size_are_refused():
    with pytest.raises(tts_jax.InputError, match="the nodes have 8, 4 devices"):
        meshes.arrange((3, 1, 4, 1), gpus(8, 4))


@pytest.mark.parametrize(
    ("config", "devices", "nodes", "expected"),
    [
        (shapes.QWEN3_8B, 16, 1, ["tensor=16"]),
        (shapes.QWEN3_8B, 16, 2, ["tensor=8,data=2", "tensor=16"]),
        (shapes.QWEN3_8B, 6, 2, ["data=6", "tensor=2,data=3"]),
        (shapes.QWEN35_35B, 8, 1, ["tensor=2,expert=4"]),
        (shapes.QWEN35_122B, 16, 2, ["tensor=4,expert=2,data=2", "tensor=4,expert=4"]),
        (shapes.QWEN35_122B, 4, 2, ["tensor=2,data=2", "tensor=2,expert=2"]),
        (shapes.QWEN35_35B | {"num_experts": 10}, 8, 1, ["tensor=4,expert=2"]),
    ],
)
def test_tensor_stays_in_a_node_and_experts_stay_wide_where_they_can(config, devices, nodes, expected):
    parsed = tts_jax.LanguageModel.from_config(config).config
    assert list(map(str, meshes.candidates(parsed, devices, nodes))) == expected
