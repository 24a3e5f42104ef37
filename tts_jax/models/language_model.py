"""A model's structure, apart from its weights."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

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
from tts_jax.models.transformer import Transformer

Tensors = Mapping[str, Any]
"""Arrays by their names in a checkpoint, such as "model.layers.0.mlp.up_proj.weight"."""


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A hashable description of a model, to which weights are bound inside a jitted function."""

    config: ModelConfig

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds the model that the contents of a `config.json` describe."""
        return cls(ModelConfig.from_dict(config))

    @functools.cached_property
    def _structure(self) -> tuple[nnx.GraphDef[Transformer], nnx.State]:
        return nnx.split(nnx.eval_shape(lambda: Transformer(self.config)))

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that the model needs, by name."""
        return {_name(path): leaf.shape for path, leaf in nnx.to_flat_state(self._structure[1])}

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless `shapes` are exactly those of this model's tensors."""
        unused = [name for name in shapes.keys() - self.shapes if not self.config.is_redundant(name)]
        for fault, names in (("missing", self.shapes.keys() - shapes), ("unexpected", unused)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise CheckpointError(f"{fault} tensor {min(names)}{more}")
        for name, shape in self.shapes.items():
            if shapes[name] != shape:
                raise CheckpointError(f"{name} has shape {shapes[name]}, but the config says {shape}")

    def bind(self, tensors: Tensors) -> Transformer:
        """The Flax module with these weights, which are not copied."""
        self.check({name: tensor.shape for name, tensor in tensors.items()})
        graph, state = self._structure
        return nnx.merge(graph, nnx.map_state(lambda path, _: nnx.Param(tensors[_name(path)]), state))

    def empty_cache(self, tensors: Tensors, batch: int, capacity: int) -> Cache:
        config = self.config
        # On a CPU, XLA rewrites a whole bfloat16 array to change one entry of it.
        dtype = jnp.float32 if hardware.on_cpu() else tensors["model.norm.weight"].dtype
        shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
        layers = tuple(
            KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.num_hidden_layers)
        )
        return Cache(layers, jnp.zeros(batch, jnp.int32))

    def random_tensors(self, key: PRNGKeyArray, dtype: DTypeLike = jnp.float32) -> Tensors:
        """Weights that keep activations near unit size, for tests and for timing."""
        return {
            name: _random_tensor(jax.random.fold_in(key, index), shape, dtype)
            for index, (name, shape) in enumerate(self.shapes.items())
        }


def quantise(tensors: Tensors) -> Tensors:
    """The same model with its matrices in int8."""
    return {name: _quantised(x) if x.ndim == 2 else x for name, x in tensors.items()}


_quantised = jax.jit(Quantised.of)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_tensor(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    noise = jax.random.uniform(key, shape, minval=-1)
    return (noise * (3 / shape[1]) ** 0.5 if len(shape) == 2 else 1 + noise / 2).astype(dtype)
