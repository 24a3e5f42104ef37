"""A network's structure, apart from its weights."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from tts_jax import hardware
from tts_jax.errors import CheckpointError
from tts_jax.models import layout
from tts_jax.models.cache import Cache, KeyValues, Recurrence
from tts_jax.models.config import ModelConfig
from tts_jax.models.matmul import BlockScaled, Quantised

Tensors = Mapping[str, Any]
"""Arrays by their names in a checkpoint, such as "model.layers.0.mlp.up_proj.weight"."""

INTEGER_TENSORS = frozenset({"d2t"})

_KEPT_EXACT = re.compile(r"\.gate\.|shared_expert_gate|in_proj_[ab]|conv1d|base_kernel")

_Module = TypeVar("_Module", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Network(abc.ABC, Generic[_Module]):
    """A hashable description of a stack of layers, to which weights are bound inside a jitted function."""

    config: ModelConfig

    stored_prefix: ClassVar[str] = ""
    """What its tensors' names start with, in a checkpoint that it shares with another network."""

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
        unexpected = [
            name for name in shapes.keys() - self.shapes if self.own_name(self.stored_prefix + name)
        ]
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

    def arrange(self, published: Tensors) -> Tensors:
        """The tensors that `bind` takes, from a checkpoint's or from a state dict of transformers."""
        own = {name: tensor for stored, tensor in published.items() if (name := self.own_name(stored))}
        return layout.arranged(self.config, own)

    def abstract_tensors(self, dtype: DTypeLike, int8: bool = False) -> Tensors:
        """The shapes and dtypes that loading gives. Which tensors are in FP8 is inferred from their names."""
        block, shaped = self.config.weight_block_size, cast(Any, jax.ShapeDtypeStruct)

        def abstract(name: str, shape: tuple[int, ...]) -> Any:
            if block and is_matrix(name, shape) and "_proj" in name:
                scales = shaped((*shape[:-1], shape[-1] // math.gcd(shape[-1], block[1])), dtype)
                return BlockScaled(shaped(shape, jnp.float8_e4m3fn), scales)
            if int8 and is_matrix(name, shape):
                return Quantised(shaped(shape, jnp.int8), shaped((*shape[:-1], 1), jnp.float32))
            return shaped(shape, jnp.int32 if name in INTEGER_TENSORS else dtype)

        return {name: abstract(name, x) for name, x in self.shapes.items() if name not in self.borrowable}

    def abstract_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
        config, shaped = self.config, cast(Any, jax.ShapeDtypeStruct)
        slots = shaped((batch, config.num_key_value_heads, capacity, config.head_dim), dtype)
        layers: list[Any] = [KeyValues(slots, slots)] * config.num_hidden_layers
        if own := config.deltanet:
            state = (batch, own.num_value_heads, own.key_head_dim, own.value_head_dim)
            recent = (batch, own.num_key_heads, own.conv_kernel_dim - 1, sum(own.widths) // own.num_key_heads)
            for place in config.recurrent_layers:
                layers[place] = Recurrence(shaped(state, jnp.float32), shaped(recent, jnp.float32))
        return Cache(tuple(layers), shaped((batch,), jnp.int32))

    def empty_cache(self, tensors: Tensors, batch: int, capacity: int) -> Cache:
        norm = next(tensor for name, tensor in tensors.items() if name.endswith("norm.weight"))
        abstract = self.abstract_cache(batch, capacity, cache_dtype(norm.dtype, hardware.on_cpu()))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract)

    def random_tensors(self, key: PRNGKeyArray, dtype: DTypeLike = jnp.float32) -> Tensors:
        """Weights that keep activations near unit size, for tests and for timing."""
        return {
            name: jnp.zeros(shape, jnp.int32)
            if name in INTEGER_TENSORS
            else _random_tensor(jax.random.fold_in(key, index), shape, dtype)
            for index, (name, shape) in enumerate(self.shapes.items())
            if name not in self.borrowable
        }


def cache_dtype(dtype: DTypeLike, on_cpu: bool) -> DTypeLike:
    """On a CPU, XLA rewrites a whole bfloat16 array to change one entry of it."""
    return jnp.float32 if on_cpu else dtype


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is worth quantising. Routers and gates are small, and sensitive."""
    return len(shape) > 1 and not _KEPT_EXACT.search(name)


def quantise(tensors: Tensors) -> Tensors:
    """The same network with its matrices in int8, but for any in FP8."""
    return {
        name: _quantised(x) if is_matrix(name, x.shape) and not isinstance(x, BlockScaled) else x
        for name, x in tensors.items()
    }


_quantised = jax.jit(Quantised.of)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_tensor(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    noise = jax.random.uniform(key, shape, minval=-1)
    return (noise * (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1 + noise / 2).astype(dtype)
