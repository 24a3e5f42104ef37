"""Tensors that the caller holds, in the place of a checkpoint's files."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tts_jax.errors import CheckpointError, InputError, naming
from tts_jax.loading.checkpoint import Checkpoint, model_of
from tts_jax.loading.source import Source
from tts_jax.models import sharding
from tts_jax.models.config import ModelConfig
from tts_jax.models.network import INTEGER_TENSORS, Network, Tensors, quantise
from tts_jax.ops import Quantised
from tts_jax.system.progress import Progress

_SUFFIX = " (in memory)"


def named(origin: str) -> str:
    """No result should pass these weights off as those of the checkpoint that they began as."""
    return origin.removesuffix(_SUFFIX) + _SUFFIX


class InMemory(Checkpoint):
    """Its `source` holds only its tokenizer and its settings for generation. A drafter needs none."""

    def __init__(
        self, name: str, model: Network[Any], tensors: Tensors, source: Source | None = None
    ) -> None:
        source = source or Source(name, Path(os.devnull))
        with naming(name := named(name)):
            model = model_of(model, _arrays(tensors))
            if model.config.weight_block_size:
                raise CheckpointError("a quantised model can be loaded only from its files")
        self._describe(name, source, model, source.read_json_if_any("config.json"))
        self._given = {name: x for name, x in tensors.items() if name in model.shapes}
        self._origin: Checkpoint | None = None

    @classmethod
    def after(cls, earlier: Checkpoint, model: Network[Any], tensors: Tensors) -> "InMemory":
        """New weights for a checkpoint, whose tokenizer, settings and MTP head stay."""
        later = cls(earlier.name, model, tensors, earlier.source)
        later._origin = earlier._origin if isinstance(earlier, InMemory) else earlier
        return later

    def keep_only(self, tensors: Tensors) -> None:
        """Lets go of the given tensors, such as float32 masters, for a form that was made of them."""
        self._given = dict(tensors)

    @property
    def commit(self) -> None:
        return None

    @property
    def files(self) -> NoReturn:
        raise InputError(f"{self.name} has no files, by which an adapter could know it; load it by name")

    @property
    def stored_dtype(self) -> str:
        return next(str(x.dtype) for name, x in self._given.items() if name.endswith("norm.weight"))

    @property
    def as_drafter(self) -> Checkpoint:
        return self._origin.as_drafter if self._origin else self

    def has_mtp(self, fetches: bool) -> bool:
        return self._origin is not None and self._origin.has_mtp(fetches)

    def shapes_to_load(self, dtype: DTypeLike, int8: bool) -> None:
        return None

    def abstract_tensors(self, dtype: DTypeLike, int8: bool) -> Tensors:
        return jax.eval_shape(lambda given: self._converted(given, dtype, int8), self._given)

    def on_devices(self, dtype: DTypeLike) -> list[jax.Array]:
        given = (x for x in jax.tree.leaves(self._given) if isinstance(x, jax.Array))
        return [*super().on_devices(dtype), *(x for x in given if x.dtype in (dtype, jnp.int8))]

    def _read(self, dtype: DTypeLike, progress: Progress, mesh: Mesh | None, int8: bool) -> Tensors:
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self._given)):
            raise InputError(f"{self.name}: its tensors have been donated or deleted; give the new ones")
        # One at a time, so that no device holds a whole further copy on the way.
        return {
            name: placed(self._converted({name: x}, dtype, int8), mesh, self.model.config)[name]
            for name, x in self._given.items()
        }

    def _converted(self, tensors: Tensors, dtype: DTypeLike, int8: bool) -> Tensors:
        """Casts and then quantises, as reading a file does."""
        kept = {name: x for name, x in tensors.items() if isinstance(x, Quantised)}
        if kept and not int8:
            raise InputError(
                f"{self.name}: {min(kept)} is in int8; give unquantised tensors, or quantize='int8' "
                "(int8_drafter=True for a drafter)"
            )
        cast = {
            name: x.astype(jnp.int32 if name in INTEGER_TENSORS else jnp.dtype(dtype))
            for name, x in tensors.items()
            if name not in kept
        }
        return {**kept, **(quantise(cast) if int8 else cast)}


def placed(tensors: Tensors, mesh: Mesh | None, config: ModelConfig | None = None) -> Tensors:
    """Where an engine's programs expect them. An array that is there already is not copied."""
    if mesh:
        return jax.device_put(tensors, sharding.shardings(mesh, tensors, config))
    default = jax.config.values["jax_default_device"]
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return jax.device_put(tensors, device)


def source_of(tokenizer: Any) -> Source:
    """From a Hub id, a folder or a tokenizer of transformers."""
    if isinstance(tokenizer, str | Path):
        return Source.find(str(tokenizer))
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(
            "a model in memory needs tokenizer=, as a Hub id, a folder or a tokenizer of transformers"
        )
    source = Source("model", Path(tempfile.mkdtemp(prefix="tts-jax-tokenizer-")))
    weakref.finalize(source, shutil.rmtree, source.folder, ignore_errors=True)
    tokenizer.save_pretrained(source.folder)
    return source


def _arrays(tensors: Any) -> Tensors:
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors must be a dictionary of arrays by name, not {type(tensors).__name__}")
    for name, x in tensors.items():
        if not isinstance(x, jax.Array | np.ndarray | tuple):
            raise InputError(f"{name} must be an array of JAX or NumPy, not {type(x).__name__}")
    return tensors
