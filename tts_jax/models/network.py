"""A network's structure, apart from its weights."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from tts_jax import ops
from tts_jax.errors import CheckpointError
from tts_jax.models import layout, quantisation, sharding
from tts_jax.models.cache import PAGE_SIZE, Cache, Recurrence, WindowPages, fixed_table, pages_for
from tts_jax.models.config import ModelConfig
from tts_jax.models.packing import Packing, fuse, is_stacked
from tts_jax.models.spec import LayerSpec, slots
from tts_jax.ops import BlockScaled, Mxfp4, Quantised

Tensors = Mapping[str, Any]
"""Arrays by name. "model.layers.0.mlp.down_proj.weight" holds that matrix for every layer of slot 0."""

_Later = Callable[[], jax.Array]

INTEGER_TENSORS = frozenset({"d2t"})
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"

_KEPT_EXACT = re.compile(r"\.gate\.|shared_expert_gate|in_proj_[ab]|conv1d|base_kernel|\.router\.|_proj_bias")


@dataclasses.dataclass(frozen=True)
class Network[Module: nnx.Module](abc.ABC):
    """A hashable description of a stack of layers, to which weights are bound inside a jitted function."""

    config: ModelConfig

    stored_prefix: ClassVar[str] = ""
    """What its tensors' names start with, in a checkpoint that it shares with another network."""

    @abc.abstractmethod
    def build(self) -> Module:
        """The Flax module. Its attributes are named as the tensors are."""

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return self.config.layer_specs

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing(len(slots(self.layer_specs)), self.config.qkv_widths)

    @property
    def borrowable(self) -> frozenset[str]:
        """The tensors that a drafter takes from its target if its own files lack them."""
        return frozenset()

    @property
    def extra_files(self) -> tuple[str, ...]:
        """Files of tensors beside the usual ones."""
        return ()

    @property
    def ties_head(self) -> bool:
        return TABLE in self.shapes and HEAD not in self.shapes

    @functools.cached_property
    def untied(self) -> Self:
        """The same network with a head of its own."""
        return dataclasses.replace(self, config=self.config.model_copy(update={"tie_word_embeddings": False}))

    def own_name(self, stored: str) -> str | None:
        """This network's name for a stored tensor, or None for one that it has no use for."""
        name = stored.removeprefix(self.config.family.text_prefix)
        return None if self.config.is_redundant(name) else name

    @functools.cached_property
    def _structure(self) -> tuple[list[tuple[Any, Any]], Any]:
        return jax.tree.flatten_with_path(self.build())

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that the network needs, by name."""
        name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
        return {name(path[:-1]): leaf.shape for path, leaf in self._structure[0]}

    @functools.cached_property
    def unpacked_shapes(self) -> dict[str, tuple[int, ...]]:
        """The same for each projection of each layer, as `layout.arranged` gives them."""
        shapes = self.packing.unpack_shapes(self.shapes)
        return {name: shapes[name] for name in sorted(shapes, key=_in_order)}

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self.borrowable)

    def check(self, tensors: Tensors, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless `tensors` have the `expected` names and shapes."""
        missing = expected.keys() - tensors - self.borrowable
        unexpected = [name for name in tensors.keys() - expected if self.own_name(self.stored_prefix + name)]
        faults = [
            f"{fault} tensor {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            for fault, names in (("missing", missing), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise CheckpointError("; ".join(faults))
        for name, shape in expected.items():
            if name in tensors and (given := tensors[name].shape) != shape:
                raise CheckpointError(f"{name} has shape {given}, but the config says {shape}")

    def bind(self, tensors: Tensors) -> Module:
        """The Flax module with these weights, which are not copied."""
        if self.ties_head and HEAD in tensors:
            # As in transformers, a head that was stored apart wins over a config that ties it.
            return self.untied.bind(tensors)
        if any(name.endswith(".q_proj.weight") for name in tensors):
            raise CheckpointError(
                "these tensors are laid out as in a checkpoint; pass model.arrange(tensors), "
                "which stacks the layers and fuses their projections"
            )
        self.check(tensors, self.shapes)
        return jax.tree.unflatten(self._structure[1], [tensors[name] for name in self.shapes])

    def arrange(self, published: Tensors) -> Tensors:
        """The tensors that `bind` takes, from a checkpoint's or from a state dict of transformers."""
        if self.ties_head and HEAD in published:
            apart = self.untied.arrange(published)
            if isinstance(apart[HEAD], jax.core.Tracer) or not np.array_equal(apart[HEAD], apart[TABLE]):
                return apart
        own = {name: tensor for stored, tensor in published.items() if (name := self.own_name(stored))}
        arranged = layout.arranged(self.config, own)
        self.check(arranged, self.unpacked_shapes)
        return self.packing.pack(arranged)

    def cut_from(self, larger: "Network[Any]", tensors: Tensors, kept: Sequence[int]) -> Tensors:
        """This network's tensors, if it is a `larger` one with only the `kept` layers."""
        return {name: larger.packing.pruned(tensors, name, kept, self.packing.period) for name in self.shapes}

    def abstract_tensors(self, dtype: DTypeLike, int8: bool = False, stored: Iterable[str] = ()) -> Tensors:
        """The shapes and dtypes that loading gives. It borrows what is not among the `stored` names."""
        form, shaped = self.config.quantisation, cast(Any, jax.ShapeDtypeStruct)
        borrowed = self.borrowable - set(map(self.own_name, stored))
        kept = [(self.own_name(f"{x}.") or x).removesuffix(".") for x in form.kept] if form else []

        def is_fp8(name: str) -> bool:
            published = (layout.published_name(self.config, part) for part in self.packing.parts(name))
            modules = [part.removesuffix(".weight") for part in published]
            return "_proj" in name and not any(quantisation.matches(x, y) for x in kept for y in modules)

        def abstract(name: str, shape: tuple[int, ...]) -> Any:
            if form and is_matrix(name, shape):
                scales = shaped((*shape[:-1], shape[-1] // math.gcd(shape[-1], form.block[1])), dtype)
                if form.format == "MXFP4" and ".experts." in name:
                    return Mxfp4(shaped((*shape[:-1], shape[-1] // 2), jnp.uint8), scales)
                if form.format == "FP8" and is_fp8(name):
                    return BlockScaled(shaped(shape, jnp.float8_e4m3fn), scales)
            if int8 and is_matrix(name, shape):
                return Quantised(shaped(shape, jnp.int8), shaped((*shape[:-1], 1), jnp.float32))
            return shaped(shape, jnp.int32 if name in INTEGER_TENSORS else dtype)

        return {name: abstract(name, x) for name, x in self.shapes.items() if name not in borrowed}

    def abstract_cache(
        self, batch: int, capacity: int, dtype: DTypeLike, pools: int = 1, window_pages: int | None = None
    ) -> Cache:
        """Sliding-window layers keep the whole text, unless they are given `window_pages` for each pool."""
        config, own, columns = self.config, self.config.deltanet, pages_for(capacity)
        shaped = cast(Any, jax.ShapeDtypeStruct)

        def slot(spec: LayerSpec, layers: int) -> Any:
            if own and spec.mixer == "deltanet":
                state = (own.num_value_heads, own.key_head_dim, own.value_head_dim)
                recent = (own.num_key_heads, own.conv_kernel_dim - 1, sum(own.widths) // own.num_key_heads)
                return Recurrence(*(shaped((batch, layers, *x), jnp.float32) for x in (state, recent)))
            page = (config.num_key_value_heads, PAGE_SIZE, config.head_dim)
            if spec.window and window_pages is not None:
                return WindowPages(*[shaped((pools, layers, window_pages, *page), dtype)] * 2)
            pool = shaped((pools, layers, batch // pools * columns, *page), dtype)
            return ops.Pages(pool, pool)

        layers = tuple(slot(*each) for each in slots(self.layer_specs))
        return Cache(layers, shaped((batch, columns), jnp.int32), shaped((batch,), jnp.int32))

    def empty_cache(
        self, tensors: Tensors, batch: int, capacity: int, window_pages: int | None = None
    ) -> Cache:
        """In the dtype of the weights, with a pool for each shard of the batch on their mesh."""
        norm = next(tensor for name, tensor in tensors.items() if name.endswith("norm.weight"))
        pools = sharding.row_shards(sharding.mesh_of(norm), batch)
        abstract = self.abstract_cache(batch, capacity, norm.dtype, pools, window_pages)
        layers = jax.tree.map(lambda x: ops.zeros(x.shape, x.dtype), abstract.layers)
        return Cache(layers, fixed_table(batch, capacity, pools), jnp.zeros(batch, jnp.int32))

    def random_tensors(self, key: PRNGKeyArray, dtype: DTypeLike = jnp.float32) -> Tensors:
        """Weights that keep activations near unit size. A resumed distillation needs the same ones again."""
        numbers = {name: number for number, name in enumerate(self.unpacked_shapes)}

        def part(name: str, shape: tuple[int, ...]) -> _Later:
            return lambda: _random_tensor(jax.random.fold_in(key, numbers[name]), shape, dtype)

        def packed(name: str, shape: tuple[int, ...]) -> Any:
            if name in INTEGER_TENSORS:
                return jnp.zeros(shape, jnp.int32)
            parts = {each: part(each, x) for each, x in self.packing.unpack_shapes({name: shape}).items()}
            return self.packing.pack(parts, _fuse_later, _stack_later)[name]()

        return {name: packed(name, x) for name, x in self.shapes.items() if name not in self.borrowable}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is worth quantising. Routers and gates are small, and sensitive."""
    return len(shape) > 1 + is_stacked(name) and not _KEPT_EXACT.search(name)


def quantise(tensors: Tensors) -> Tensors:
    """The same network with its matrices in int8, but for any in FP8 or MXFP4."""
    return {
        name: _quantised(x) if is_matrix(name, x.shape) and not isinstance(x, BlockScaled) else x
        for name, x in tensors.items()
    }


_quantised = jax.jit(Quantised.of)


def _in_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_tensor(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    noise = jax.random.uniform(key, shape, minval=-1)
    return (noise * (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1 + noise / 2).astype(dtype)


def _fuse_later(parts: Sequence[_Later], **layout: Any) -> _Later:
    return lambda: fuse([part() for part in parts], **layout)


def _stack_later(layers: Sequence[_Later]) -> _Later:
    """Makes one layer at a time, since a device may have no room for a stack of experts twice."""

    def fill() -> jax.Array:
        stack = jnp.broadcast_to(first := layers[0](), (len(layers), *first.shape))
        for index, layer in enumerate(layers[1:], 1):
            stack = jax.block_until_ready(_with_layer(stack, layer(), index))
        return stack

    return fill


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: jax.Array, layer: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer, index, 0)
