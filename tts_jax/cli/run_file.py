"""Merges a TOML run file with the flags."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from tts_jax.errors import InputError, naming, validated
from tts_jax.options import DistillOptions, EngineOptions, GenerationOptions, Options
from tts_jax.text.prompts import read_text


class CommandOptions(Options, frozen=True):
    """The options that only the command line has."""

    prompt: str | None = None
    prompts: Path | None = None
    prompt_field: str | None = None
    samples: int = Field(1, ge=1, le=100_000)
    prints_json: bool = Field(False, alias="json")
    output: Path | None = None
    save_adapter: Path | None = None


class RunOptions(NamedTuple):
    engine: EngineOptions
    generation: GenerationOptions
    command: CommandOptions


def _keys(group: type[Options]) -> set[str]:
    return {field.alias or name for name, field in group.model_fields.items()}


KEYS = _keys(EngineOptions) | _keys(GenerationOptions) | _keys(CommandOptions)


def resolve(flags: Mapping[str, Any]) -> RunOptions:
    """Checks the run file that `flags["config"]` names, if any, and lays the flags over it."""
    given = dict(flags)
    stored = read_run_file(Path(given.pop("config"))) if "config" in given else {}
    if given.keys() & {"prompt", "prompts"}:
        stored = {key: value for key, value in stored.items() if key not in ("prompt", "prompts")}
    return _grouped({**stored, **given})


def resolve_distill(flags: Mapping[str, Any]) -> DistillOptions:
    given = dict(flags)
    stored = _read_toml(Path(given.pop("config")), _keys(DistillOptions)) if "config" in given else {}
    if given.keys() & {"prompts", "texts"}:
        stored = {key: value for key, value in stored.items() if key not in ("prompts", "texts")}
    return validated(DistillOptions, {**stored, **given})


def read_run_file(path: Path) -> dict[str, Any]:
    stored = _read_toml(path, KEYS)
    with naming(str(path)):
        _grouped(stored)
    return stored


def _read_toml(path: Path, keys: set[str]) -> dict[str, Any]:
    """Keys are the names of options, with hyphens or underscores."""
    try:
        stored = {key.replace("-", "_"): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    if unknown := sorted(stored.keys() - keys):
        guess = "".join(f"; did you mean {key!r}?" for key in difflib.get_close_matches(unknown[0], keys, 1))
        raise InputError(f"{path}: unknown key {unknown[0]!r}{guess}")
    return stored


def _grouped(values: Mapping[str, Any]) -> RunOptions:
    def share_of(group: type[Options]) -> Any:
        return validated(group, {key: values[key] for key in values.keys() & _keys(group)})

    return RunOptions(share_of(EngineOptions), share_of(GenerationOptions), share_of(CommandOptions))
