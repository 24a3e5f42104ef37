"""A network's structure, apart from its weights."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from tts_jax import hardware
from tts_jax.errors import CheckpointError
from tts_jax.models.cache import Cache, KeyValues
from tts_jax.models.config import ModelConfig
from tts_jax.models.matmul import Quantised

Tensors = Mapping[str, Any]
"""Arrays by their names in a checkpoint, such as "model.layers.0.mlp.up_proj.weight"."""

INTEGER_TENSORS = frozenset({"d2t"})

_Module = TypeVar("_Module", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Network(abc.ABC, Generic[_Module]):
    """A hashable description of a stack of layers, to which weights are bound inside a jitted function."""

    config: ModelConfig

    @abc.abstractmethod
    def build(self) -> _Module:
        """The Flax module. Its attributes are named as a checkpoint's tensors are."""

    @property
    def borrowable(self) -> frozenset[str]:
        """The tensors that a drafter takes from its target if its own files lack them."""
        return frozenset()

    @property
    def extra_files(self) -> tuple[str, ...]:
        """Files of tensors beside the usual ones."""
        return ()

    def own_name(self, stored: str) -> str | None:
        """This network's name for a stored tensor, or None for one that it has no use for."""
        return None if self.config.is_redundant(stored) else stored

    @functools.cached_property
    def _structure(self) -> tuple[nnx.GraphDef[_Module], nnx.State]:
        return nnx.split(nnx.eval_shape(self.build))

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that the network needs, by name."""
        return {_name(path): leaf.shape for path, leaf in nnx.to_flat_state(self._structure[1])}

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self.borrowable)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless `shapes` are those of this network's tensors."""
        missing = self.shapes.keys() - shapes - self.borrowable
        unexpected = [name for name in shapes.keys() - self.shapes if self.own_name(name)]
        faults = [
            f"{fault} tensor {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            for fault, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise CheckpointError("; ".join(faults))
        for name, shape in self.shapes.items():
            if shapes.get(name, shape) != shape:
                raise CheckpointError(f"{name} has shape {shapes[name]}, but the config says {shape}")

    def bind(self, tensors: Tensors) -> _Module:
        """The Flax module with these weights, which are not copied."""
        self.check({name: tensor.shape for name, tensor in tensors.items()})
        graph, state = self._structure
        return nnx.merge(graph, nnx.map_state(lambda path, _: nnx.Param(tensors[_name(path)]), state))

    def empty_cache(self, tensors: Tensors, batch: int, capacity: int) -> Cache:
        config = self.config
        norm = next(tensor for name, tensor in tensors.items() if name.endswith("norm.weight"))
        # On a CPU, XLA rewrites a whole bfloat16 array to change one entry of it.
        dtype = jnp.float32 if hardware.on_cpu() else norm.dtype
        shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
        layers = tuple(
            KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.num_hidden_layers)
        )
        return Cache(layers, jnp.zeros(batch, jnp.int32))

    def random_tensors(self, key: PRNGKeyArray, dtype: DTypeLike = jnp.float32) -> Tensors:
        """Weights that keep activations near unit size, for tests and for timing."""
        return {
            name: jnp.zeros(shape, jnp.int32)
            if name in INTEGER_TENSORS
            else _random_tensor(jax.random.fold_in(key, index), shape, dtype)
            for index, (name, shape) in enumerate(self.shapes.items())
            if name not in self.borrowable
        }


def quantise(tensors: Tensors) -> Tensors:
    """The same network with its matrices in int8."""
    return {name: _quantised(x) if x.ndim == 2 else x for name, x in tensors.items()}


_quantised = jax.jit(Quantised.of)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_tensor(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    noise = jax.random.uniform(key, shape, minval=-1)
    return (noise * (3 / shape[1]) ** 0.5 if len(shape) == 2 else 1 + noise / 2).astype(dtype)
