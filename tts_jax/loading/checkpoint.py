"""A model as published: its structure, its generation defaults and its weights."""

import copy
import dataclasses
import functools
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tts_jax.drafters.dflash import DFlashModel
from tts_jax.drafters.kinds import drafter_for, recognise
from tts_jax.drafters.mtp import MtpModel
from tts_jax.drafters.neural import NeuralDrafter
from tts_jax.errors import CheckpointError, naming, validated
from tts_jax.loading import first_reading, identity
from tts_jax.loading.source import QUANTISATION_FILE, SENTENCEPIECE_FILE, Source
from tts_jax.loading.tensors import TensorFiles, files_at_hand, stored_names
from tts_jax.models.config_file import USE_INSTEAD, text_part
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import HEAD, Network, Tensors
from tts_jax.options import EngineOptions, SamplingOptions
from tts_jax.system.progress import Progress, silent

_MASK_FILE = "mask_embedding.pt"
_COMMIT_DIGITS = 40


@dataclasses.dataclass
class _Form:
    tensors: Tensors | None = None


class Checkpoint:
    """Opening one reads its configs alone. Weights are fetched when they are first asked for.

    Attributes:
        config, generation_config: The contents of those files.
        is_first_reading: Whether it is read as adapters of version 1 need, and not as it would be now.
    """

    def __init__(self, name: str, optional: bool = False) -> None:
        source = Source.find(name, optional)
        config, quantised = source.read_json("config.json"), source.read_json_if_any(QUANTISATION_FILE)
        with naming(source.name):
            model = recognise(config)
            # NVIDIA's older checkpoints say so in this file alone.
            if quantised and not model.config.weight_block_size:
                raise CheckpointError(
                    f"the quantisation in {QUANTISATION_FILE} (ModelOpt) is not supported; {USE_INSTEAD}"
                )
        self._describe(source.name, source, model, config)

    def _describe(self, name: str, source: Source, model: Network[Any], config: dict[str, Any]) -> None:
        self.name = self.role = name
        self.source, self.model, self.config = source, model, config
        self.generation_config = source.read_json_if_any("generation_config.json")
        self.is_first_reading = False
        self._forms: MutableMapping[tuple[jnp.dtype, Mesh | None, bool], _Form] = WeakValueDictionary()
        with naming(name):
            self.sampling = _sampling_defaults(self.generation_config)

    @classmethod
    def reopen(cls, name: str, earlier: str | None) -> Self:
        """The checkpoint that had the `identity` given as `earlier`, if any: the same commit or files."""
        is_commit = earlier and len(earlier) == _COMMIT_DIGITS and not Path(name).expanduser().is_dir()
        checkpoint = cls(f"{name.partition('@')[0]}@{earlier}" if is_commit else name)
        if earlier and checkpoint.identity != earlier:
            raise CheckpointError(f"the files of {name} have changed since the run began, so it cannot go on")
        return checkpoint

    @property
    def commit(self) -> str | None:
        return self.source.commit

    @property
    def language_model(self) -> LanguageModel:
        if not isinstance(self.model, LanguageModel):
            raise CheckpointError(
                f"{self.name} is a drafter; give it as the drafter, with its target as the model"
            )
        return self.model

    @property
    def as_drafter(self) -> "Checkpoint":
        """Itself or, for a model with recurrent layers, the MTP head that it holds."""
        return self._mtp_head if self.model.config.recurrent_layers else self

    @functools.cached_property
    def _mtp_head(self) -> "Checkpoint":
        return self._variant(model=MtpModel.of(self.model.config), role=f"the MTP head of {self.name}")

    @property
    def as_first_read(self) -> "Checkpoint":
        """The network that an adapter of version 1 was trained for. That is nearly always this one."""
        return self._first_reading or self

    @functools.cached_property
    def _first_reading(self) -> "Checkpoint | None":
        config = first_reading.config_for(self.model, self.config)
        if config == self.config and self.files.model == self.model and not self._has_own_mask:
            return None
        return self._variant(model=recognise(config), config=config, is_first_reading=True)

    def _variant(self, **changes: Any) -> "Checkpoint":
        variant = copy.copy(self)
        for cached in ("files", "_mtp_head", "_first_reading"):
            vars(variant).pop(cached, None)
        vars(variant).update(changes, _forms=WeakValueDictionary())
        return variant

    @property
    def _has_own_mask(self) -> bool:
        return isinstance(self.model, DFlashModel) and _MASK_FILE in self.source.listing

    def has_mtp(self, fetches: bool) -> bool:
        """Fine-tunes often lose the head that their config still names."""
        if not self.model.config.recurrent_layers:
            return False
        if (names := stored_names(self.source, fetches)) is None:
            return bool(text_part(self.config).get("mtp_num_hidden_layers"))
        return any(name.startswith(MtpModel.stored_prefix) for name in names)

    def drafter_for(
        self, target: LanguageModel, window: int | None, taps: tuple[int, ...] | None = None
    ) -> NeuralDrafter:
        """Without a `window`, it takes the one that `distill` may have left in the config."""
        if self._has_own_mask and not self.is_first_reading:
            raise CheckpointError(f"drafters with a {_MASK_FILE} are not supported")
        own = {"drafter_window": self.config.get("drafter_window")}
        window = window or validated(EngineOptions, own, CheckpointError).drafter_window
        return drafter_for(target, self.model, window=window, taps=taps)

    @property
    def stored_dtype(self) -> str | None:
        config = text_part(self.config)
        return config.get("dtype") or config.get("torch_dtype")

    @property
    def end_tokens(self) -> set[int]:
        named = [
            config.get("eos_token_id")
            for config in (self.config, text_part(self.config), self.generation_config)
        ]
        listed = (ids if isinstance(ids, list) else [ids] for ids in named)
        return {token for ids in listed for token in ids if isinstance(token, int)}

    @functools.cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self.source, self.model, may_untie=not self.is_first_reading)

    @functools.cached_property
    def identity(self) -> str:
        """Its commit or, for a folder, a digest of all that is read from it. That takes seconds at first."""
        source = self.source
        files = ["config.json", *files_at_hand(source), *filter(source.has, self.model.extra_files)]
        return source.commit or identity.of_files([*map(source.path, files), *source.text_files()])

    def shapes_to_load(self, dtype: DTypeLike, int8: bool) -> Tensors | None:
        """The shapes that `tensors` gives on one device, if the config tells them. It checks the files."""
        model = self.files.model
        if model.borrowable or model.config.weight_block_size:
            return None
        return model.abstract_tensors(dtype, int8)

    @property
    def has_tokenizer(self) -> bool:
        return not self.source.listing.isdisjoint({"tokenizer.json", SENTENCEPIECE_FILE})

    def tokenizer_file(self) -> Path:
        if not self.source.has("tokenizer.json"):
            self.source.fetch([SENTENCEPIECE_FILE])
            if self.source.has(SENTENCEPIECE_FILE):
                return self.source.path(SENTENCEPIECE_FILE)
        return self.source.path("tokenizer.json")

    def hold(self, dtype: DTypeLike, mesh: Mesh | None, int8: bool) -> _Form:
        """While the result is alive, the weights in this form are read at most once, and shared."""
        return self._forms.setdefault((jnp.dtype(dtype), mesh, int8), _Form())

    def on_devices(self, dtype: DTypeLike) -> list[jax.Array]:
        """Its arrays that are on the devices now, and that an engine in `dtype` may share."""
        return jax.tree.leaves([form.tensors for form in self._forms.values()])

    def tensors(
        self, dtype: DTypeLike, progress: Progress = silent, mesh: Mesh | None = None, *, int8: bool = False
    ) -> Tensors:
        """The weights on `mesh`, or on the default device."""
        form = self.hold(dtype, mesh, int8)
        if form.tensors is None:
            form.tensors = self._read(dtype, progress, mesh, int8)
        return form.tensors

    def abstract_tensors(self, dtype: DTypeLike, int8: bool) -> Tensors:
        """Fetches no weights. Without them, a drafter is taken to borrow unless speculators made it."""
        stored = stored_names(self.source, fetches=False) if self.model.borrowable else None
        likely = self.model.borrowable if "speculators_model_type" in self.config else ()
        return self.model.abstract_tensors(dtype, int8, stored or likely)

    def _read(self, dtype: DTypeLike, progress: Progress, mesh: Mesh | None, int8: bool) -> Tensors:
        files = self.files
        with progress(f"Loading {self.role}") as advance:
            return files.read(dtype, advance, mesh, int8)


def load_model(
    name: str, dtype: DTypeLike = jnp.bfloat16, *, mesh: Mesh | None = None, int8: bool = False
) -> tuple[LanguageModel, Tensors]:
    """A model and its tensors for the pure functions, from a Hub id or a folder."""
    checkpoint = Checkpoint(str(name))
    model = checkpoint.language_model
    tensors = checkpoint.tensors(dtype, mesh=mesh, int8=int8)
    return model_of(model, tensors), tensors


def model_of[Model: Network[Any]](model: Model, tensors: Tensors) -> Model:
    """The model, untied if these tensors hold a head. Raises unless they suit it."""
    model = model.untied if model.ties_head and HEAD in tensors else model
    # Binding checks names and shapes. Borrowed tensors come later, from the target.
    lent = {name: jax.ShapeDtypeStruct(model.shapes[name], jnp.float32) for name in model.borrowable}
    model.bind(lent | dict(tensors))
    return model


def load_drafter(
    name: str,
    target: LanguageModel,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    window: int | None = None,
    mesh: Mesh | None = None,
    int8: bool = False,
) -> tuple[NeuralDrafter, Tensors]:
    """A drafter of any kind and its tensors, for the pure functions. A Qwen3.5 gives its MTP head."""
    checkpoint = Checkpoint(str(name)).as_drafter
    with naming(checkpoint.role):
        drafter = checkpoint.drafter_for(target, window)
    return drafter, checkpoint.tensors(dtype, mesh=mesh, int8=int8)


def _sampling_defaults(generation: dict[str, Any]) -> SamplingOptions:
    given = {name: generation.get(name) for name in SamplingOptions.model_fields}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    return validated(SamplingOptions, given, CheckpointError)
