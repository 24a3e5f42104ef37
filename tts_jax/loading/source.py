"""Where a checkpoint's files are: a folder, or one commit of a repository on the Hub."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tts_jax.errors import CheckpointError
from tts_jax.loading.hub import Snapshot, about_gguf

SENTENCEPIECE_FILE = "tokenizer.model"
QUANTISATION_FILE = "hf_quant_config.json"
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SMALL_FILES = (
    "config.json",
    QUANTISATION_FILE,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    *_TEXT_FILES,
)


@dataclasses.dataclass(frozen=True)
class Source:
    """`snapshot` is None for a local folder."""

    name: str
    folder: Path
    snapshot: Snapshot | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def find(cls, name: str, optional: bool = False) -> Self:
        """Resolves a folder, or a Hub id with an optional `@revision`. Fetches no weights.

        The Hub gets less time to answer for a checkpoint that is `optional`.
        """
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path)
        if path.exists() or name.startswith((".", "/", "~")):
            raise CheckpointError(
                f"{name} is not a folder; give the one that holds config.json{about_gguf([name])}"
            )
        repository, _, revision = name.partition("@")
        snapshot = Snapshot.open(repository, revision or None, _SMALL_FILES, optional)
        return cls(repository, snapshot.folder, snapshot)

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.snapshot else None

    @property
    def listing(self) -> frozenset[str]:
        """Its files, whether or not they have been downloaded."""
        listed = self.snapshot.listing if self.snapshot else None
        return listed or frozenset(path.name for path in self.folder.glob("*"))

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads whichever of `files` the repository has and the local cache lacks."""
        if self.snapshot:
            self.snapshot.fetch(files)

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise CheckpointError(f"{self.name} has no {file}{about_gguf(self.listing)}")
        return self.folder / file

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def text_files(self) -> list[Path]:
        """The tokenizer's files and the generation config, as far as it has them."""
        return [self.folder / file for file in (*_TEXT_FILES, SENTENCEPIECE_FILE) if self.has(file)]

    def read_json_if_any(self, file: str) -> dict[str, Any]:
        return self.read_json(file) if self.has(file) else {}

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            contents = json.loads(self.path(file).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {file} of {self.name}: {error}") from None
        if not isinstance(contents, dict):
            raise CheckpointError(f"{file} of {self.name} is not a JSON object")
        return contents
