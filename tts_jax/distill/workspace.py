"""The folder `training` inside an output folder, from which a run can be resumed."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from tts_jax.adapt.learner import Adapter
from tts_jax.distill.texts import Text
from tts_jax.errors import CheckpointError, InputError
from tts_jax.models.network import Tensors
from tts_jax.models.packing import Packing
from tts_jax.system.storage import replacing

FORMAT_VERSION = 2


class TrainingState(NamedTuple):
    """`done` is the share of the schedule that has been used."""

    adapter: Adapter
    steps: int
    done: float


class Workspace:
    """Every file in it is replaced whole, so it survives a kill at any moment.

    Attributes:
        version: That of the run which began it. A run of version 1 ends with the drafter that it began.
        identities: Those of the checkpoints that it was begun with, by name. Version 1 has none.
    """

    def __init__(self, output: Path, settings: Mapping[str, Any], resume: bool) -> None:
        """Checks the folder, but writes nothing."""
        self._folder = output / "training"
        self._settings, self.version = settings, FORMAT_VERSION
        self.identities: dict[str, str] = {}
        if not os.path.lexists(output):
            return
        if not resume:
            raise InputError(
                f"{output} exists already; add --resume to go on with it, or choose another name"
            )
        if not (earlier := settings_of(output)):
            if any(path.is_file() and path.suffix != ".partial" for path in output.rglob("*")):
                raise InputError(f"{output} was not written by distill, so it cannot be resumed")
            return
        self.version, self.identities = earlier.get("format_version", 0), earlier.get("identities", {})
        if self.version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{output} has format {self.version}, and this release reads up to {FORMAT_VERSION}"
            )
        if changed := [key for key, value in self._settings.items() if earlier.get(key) != value]:
            differences = ", ".join(
                f"{key} {earlier.get(key)!r}, not {self._settings[key]!r}" for key in changed
            )
            raise InputError(f"{output} was begun with {differences}; resume it with the same options")

    def create(self, identities: Mapping[str, str]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        _write(
            self._folder / "settings.json",
            {"format_version": self.version, **self._settings, "identities": identities},
        )

    def read_texts(self) -> list[Text]:
        return _read_texts(self._folder)

    def add_texts(self, texts: Sequence[Text]) -> None:
        _write(self._folder / f"texts-{len(list(self._folder.glob('texts-*.json'))):06}.json", texts)

    def has_checkpoint(self) -> bool:
        with self._manager() as manager:
            return manager.latest_step() is not None

    def restore(self, like: TrainingState, packing: Packing) -> TrainingState:
        """The latest state, or `like` if none was saved."""
        with self._manager() as manager:
            if (step := manager.latest_step()) is None:
                return like
            try:
                stored = manager.restore(step, args=ocp.args.StandardRestore(_as_stored(like, packing)))
            except Exception as error:  # TensorStore's failures have no common type.
                raise CheckpointError(
                    f"the checkpoint in {self._folder} is damaged: {error!s:.200}"
                ) from error
        adapter = _converted(stored["adapter"], packing.pack)
        adapter = jax.device_put(adapter, jax.tree.map(lambda x: x.sharding, like.adapter))
        return TrainingState(adapter, int(stored["steps"]), float(stored["done"]))

    def save(self, state: TrainingState, packing: Packing) -> None:
        with self._manager() as manager:
            manager.save(state.steps, args=ocp.args.StandardSave(_as_stored(state, packing)))

    def _manager(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        return ocp.CheckpointManager((self._folder / "checkpoints").resolve(), options=options)


def settings_of(output: Path) -> dict[str, Any]:
    """Those that a run was begun with, if one was."""
    stored = output / "training" / "settings.json"
    return _read(stored) if stored.exists() else {}


def texts_of(output: Path, vocabulary: int, length: int) -> list[Text]:
    """The texts that another run generated."""
    if not settings_of(output):
        raise InputError(f"{output} is a folder that distill did not write")
    texts = _read_texts(output / "training")
    if any(len(text.tokens) > length or max(text.tokens) >= vocabulary for text in texts):
        raise InputError(f"the texts in {output} are longer than --length {length}, or for another model")
    return texts


@contextlib.contextmanager
def publishing(output: Path) -> Iterator[Path]:
    """Yields a new folder's path, and then moves its files into `output`, the config last."""
    folder = output / "training" / "finished"
    shutil.rmtree(folder, ignore_errors=True)
    yield folder
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
        path.replace(output / path.name)
    folder.rmdir()


def _as_stored(state: TrainingState, packing: Packing) -> dict[str, Any]:
    """On disk, each projection of each layer is apart."""
    return state._replace(adapter=_converted(jax.device_get(state.adapter), packing.unpack))._asdict()


def _converted(adapter: Adapter, convert: Callable[[Tensors], Tensors]) -> Adapter:
    """Converts the parameters, and all that is laid out as they are, behind their axis of one adapter."""
    names = adapter.parameters.keys()

    def is_tensors(node: Any) -> bool:
        # An optimiser for some of the tensors has empty nodes for the others, and is stored as it is.
        return isinstance(node, Mapping) and node.keys() == names and len(jax.tree.leaves(node)) == len(names)

    def converted(node: Any) -> Any:
        if not is_tensors(node):
            return node
        return {name: x[None] for name, x in convert({name: x[0] for name, x in node.items()}).items()}

    return jax.tree.map(converted, adapter, is_leaf=is_tensors)


def _read_texts(folder: Path) -> list[Text]:
    return [Text(*each) for path in sorted(folder.glob("texts-*.json")) for each in _read(path)]


def _write(path: Path, contents: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(contents).encode())


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise CheckpointError(f"{path} is damaged") from None
