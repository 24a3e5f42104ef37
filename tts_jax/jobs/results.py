"""The file of `--output`: one line for each answer, which is also all that `--resume` needs."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import filelock
import pydantic

from tts_jax.errors import InputError
from tts_jax.jobs.prompts import Record
from tts_jax.options import EngineOptions, GenerationOptions
from tts_jax.system.storage import replacing

if TYPE_CHECKING:
    from tts_jax.serving.request import Request, Requests

FORMAT_VERSION = 2
"""Version 1 has the same lines, but its prompts were read in another way, and it has no `checkpoints`."""

RARE_SETTINGS = {
    *("chat_template_kwargs", "top_logprobs", "echo", "logit_bias"),
    *("json_schema", "regex", "tools", "tool_choice", "parallel_tool_calls"),
}
"""A result has these among its settings only if they were given."""

_LINE_START = b'{"id": '
# Where these are left to the planner, a file may hold what it started from on another machine.
_PLANNED = ("drafts", "draft_length", "nodes")


class _Key(NamedTuple):
    place: int
    sample: int
    turn: int


class _Line(pydantic.BaseModel):
    """What resuming reads of a result, beside its key."""

    answer: str
    settings: dict[str, Any]
    run: dict[str, Any]


def describe_run(records: Sequence[Record], samples: int, seed: int | None) -> dict[str, Any]:
    """What every line holds under "run". The same prompts saved in another way have the same digest."""
    digest = hashlib.sha256()
    for record in records:
        parts = (record.prompt, record.later_turns, record.id, record.options, record.fields)
        digest.update(json.dumps(parts, sort_keys=True).encode())
    return {
        "format_version": records[0].version,
        "prompts": digest.hexdigest()[:16],
        "samples": samples,
        "seed": seed,
    }


class ResultsFile:
    """Lines are added as answers end, and put in order once all have. Opening it writes nothing.

    Attributes:
        version: The format that it was begun in, and goes on in.
        errors: How many of its lines have an error in place of an answer.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._path, self._stack = path, stack
        self._spans: dict[_Key, tuple[int, int]] = {}
        self._size = 0
        self.version, self.errors = FORMAT_VERSION, 0
        self._exists = path.exists()
        if self._exists:
            self._file = self._locked("r+b")
            self._index()
            if not os.access(folder := path.resolve().parent, os.W_OK):
                raise InputError(f"{path} is rewritten in order at the end, so {folder} must be writable too")

    def __len__(self) -> int:
        return len(self._spans)

    def restored(
        self, engine: EngineOptions, generation: GenerationOptions
    ) -> tuple[EngineOptions, GenerationOptions]:
        """The options with the stored seed, drafter and commits, where they leave those open."""
        if not self._spans:
            return engine, generation
        line = self._read(next(iter(self._spans)))
        stored = line["settings"]
        pinned = {
            role: f"{stored[role]}@{commit}"
            for role in ("model", "drafter")
            if (commit := stored[f"{role}_commit"]) and stored[role] != "mtp"
            if getattr(engine, role) in (stored[role], "auto")
        }
        if engine.drafter == "auto" and stored["drafter"] in ("ngram", "memory", "mtp"):
            # The target may have gained a partner since.
            pinned["drafter"] = stored["drafter"]
        if self.version == 1:
            pinned["generation_config"] = "sampling"
        seed = line["run"]["seed"] if generation.seed is None else generation.seed
        return engine.model_copy(update=pinned), generation.model_copy(update={"seed": seed})

    def require_same(self, run: dict[str, Any]) -> None:
        if not self._spans:
            return
        stored = self._read(next(iter(self._spans)))["run"]
        if stored["prompts"] != run["prompts"]:
            raise InputError(
                f"{self._path} answers other prompts; resume it with the same prompt file, "
                "or --dataset and --limit"
            )
        self._require_equal(stored, run)

    def require_same_checkpoints(self, identities: dict[str, str | None]) -> None:
        for line in map(self._read, itertools.islice(self._spans, 1)):
            for role, identity in line["run"].get("checkpoints", {}).items():
                if identity != identities.get(role):
                    raise InputError(
                        f"the files of the {role} {line['settings'][role]} have changed since {self._path} "
                        "was begun; restore them, or choose another --output"
                    )

    def remaining(self, requests: Sequence["Request"], maker: "Requests") -> list["Request"]:
        """The first turn of each request that has no line yet."""
        left = []
        for first in requests:
            request: Request | None = first
            while request and (key := _Key(request.place, request.sample, request.turn)) in self._spans:
                line = self._read(key)
                self._require_equal(line["settings"], request.settings)
                request = maker.after(request, line["answer"])
            left += [request] if request else []
        return left

    def create(self) -> None:
        """Also drops a line that a kill or a full disk cut short."""
        if not self._exists:
            self._file, self._exists = self._locked("x+b"), True
        self._file.truncate(self._size)

    def add(self, line: dict[str, Any]) -> None:
        data = json.dumps(line).encode() + b"\n"
        self._require_untouched()
        try:
            self._file.seek(self._size)
            while (written := self._file.tell() - self._size) < len(data):
                self._file.write(data[written:])
            os.fsync(self._file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                self.create()
            raise InputError(
                f"cannot write {self._path}: {error.strerror}; mend that, and add --resume"
            ) from None
        self._count(line, len(data))

    def sort(self) -> None:
        """Ends the writing."""
        if (keys := sorted(self._spans)) == list(self._spans):
            return
        self._require_untouched()
        try:
            with replacing(self._path) as file:
                file.writelines(map(self._bytes, keys))
                if os.name == "nt":  # Windows cannot replace a file that is open.
                    self._file.close()
        except OSError as error:
            raise InputError(
                f"{self._path} has every answer, but cannot be put in order: {error.strerror}; "
                "mend that, and add --resume"
            ) from None

    def _locked(self, mode: str) -> BinaryIO:
        """Two runs that added to one file would double its records, or worse."""
        busy = InputError(f"another run is writing {self._path}")
        try:
            file: Any = self._stack.enter_context(self._path.open(mode, buffering=0))
        except FileExistsError:
            raise busy from None
        # Where a file system has no locks, a second writer is noticed at the next line.
        with contextlib.suppress(OSError):
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise busy
        if not os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
            raise busy
        return file

    def _require_untouched(self) -> None:
        own = os.fstat(self._file.fileno())
        if own.st_size != self._size or not (
            self._path.exists() and os.path.samestat(own, self._path.stat())
        ):
            raise InputError(f"another program has changed or moved {self._path}; check it, and add --resume")

    def _index(self) -> None:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            for number, data in enumerate(file, start=1):
                line, is_whole = _parsed(data), data.endswith(b"\n")
                if line is None and not is_whole and _LINE_START.startswith(data[: len(_LINE_START)]):
                    return
                try:
                    key, stored = _key_of(line), _Line.model_validate(line)
                except (ValueError, KeyError, TypeError):
                    key = None
                if key is None or key in self._spans:
                    raise InputError(f"{self._path}, line {number} is not one that --resume can go on from")
                if (version := stored.run.get("format_version")) not in (1, FORMAT_VERSION):
                    raise InputError(f"{self._path} has format {version}; upgrade tts-jax to resume it")
                if is_whole:
                    self.version = version
                    self._count(line, len(data))

    def _count(self, line: dict[str, Any], size: int) -> None:
        self._spans[_key_of(line)] = self._size, size
        self._size += size
        self.errors += line.get("finish_reason") == "error"

    def _bytes(self, key: _Key) -> bytes:
        start, size = self._spans[key]
        self._file.seek(start)
        return self._file.read(size)

    def _read(self, key: _Key) -> dict[str, Any]:
        return json.loads(self._bytes(key))

    def _require_equal(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        changed = [
            f"{key} {stored.get(key)!r:.200}, not {x!r:.200}"
            for key, x in (dict.fromkeys(stored.keys() & RARE_SETTINGS) | current).items()
            if stored.get(key) != x and not (x is None and key in _PLANNED)
            if key in stored or x  # A setting that a file is too old to have was off.
        ]
        if changed:
            raise InputError(
                f"{self._path} was begun with {'; '.join(changed)}; resume it with the same options"
            )


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _key_of(line: Any) -> _Key:
    return _Key(*(int(line[field]) for field in _Key._fields))
