"""Merges a TOML run file with the flags."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from tts_jax import spellings
from tts_jax.errors import InputError, naming, validated
from tts_jax.jobs import formats
from tts_jax.options import (
    PROMPT_FIELD,
    DistillOptions,
    EngineOptions,
    GenerationOptions,
    Options,
    SamplingOptions,
    Section,
)
from tts_jax.text import limits

# The other generation options, which a run file may have, are for each request to give.
SERVER_DEFAULTS = {*SamplingOptions.model_fields, "max_tokens", "thinking", "chat_template_kwargs"}

_LONGEST_RUN_FILE = 2**22
_JSON_FILES, _ONLY_IN_RESULTS = ("json_schema", "tools"), ("logprobs", "top_logprobs", "echo")
# The parser's memory grows as the square of the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){100}""")


class RunFileOption(Options, frozen=True):
    config: Path | None = Section.FILES("A TOML run file of options. Flags override it.")


class CommandOptions(Options, frozen=True):
    """The options that only the command line has."""

    prompt: str | None = Section.FILES("The prompt, or - for standard input.")
    prompts: Path | None = Section.FILES(
        "JSON, JSON Lines, CSV, TSV, Excel, Parquet or text; - is standard input."
    )
    dataset: str | None = Section.FILES("A named set of prompts, such as gsm8k.", value="NAME")
    prompt_field: str | None = Section.FILES(PROMPT_FIELD, value="NAME")
    limit: int | None = Section.FILES("Answer only the first N records.", unset="all", ge=1, le=2**31)
    samples: int = Section.SAMPLING("Answers to each prompt.", 1, ge=1, le=100_000)
    prints_json: bool = Section.FILES(
        "Print each result as a line of JSON, in place of text.", False, alias="json"
    )
    output: Path | None = Section.FILES("Write the results to a new file, as lines of JSON.")
    resume: bool = Section.FILES("Go on with --output, if it exists.", False)
    load: Path | None = Section.FILES("Go on with a conversation that /save wrote.")
    save_adapter: Path | None = Section.SPECULATION(
        "Save what the drafter learns to a new folder.", value="DIR"
    )
    distributed: bool = Section.HOSTS("Join the other hosts of a TPU slice or a Slurm job.", False)
    coordinator: str | None = Section.HOSTS(
        "The address of process 0, on any other cluster.", value="HOST:PORT", pattern=r"^.+:\d+$"
    )
    processes: int | None = Section.HOSTS("How many processes there are.", ge=1)
    process_id: int | None = Section.HOSTS("This process's number, from 0.", ge=0)

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.resume and not self.output:
            raise ValueError("--resume needs --output, with the file to go on with")
        if self.output and self.save_adapter and self.output.resolve() == self.save_adapter.resolve():
            raise ValueError("--output and --save-adapter need different names")
        if (self.processes or self.process_id is not None) and not self.coordinator:
            raise ValueError("--processes and --process-id need --coordinator")
        if self.processes and (self.process_id or 0) >= self.processes:
            raise ValueError(f"--process-id counts from 0, so it must be below {self.processes}")
        return self

    @property
    def has_several_hosts(self) -> bool:
        return self.distributed or self.coordinator is not None


class RunOptions(NamedTuple):
    engine: EngineOptions
    generation: GenerationOptions
    command: CommandOptions


def _keys(group: type[Options]) -> set[str]:
    return {field.alias or name for name, field in group.model_fields.items()}


KEYS = _keys(EngineOptions) | _keys(GenerationOptions) | _keys(CommandOptions)


def resolve(flags: Mapping[str, Any]) -> RunOptions:
    stored = over_run_file(flags, KEYS, alternatives=("prompt", "prompts", "dataset"))

    def share_of(group: type[Options]) -> Any:
        return validated(group, {key: stored[key] for key in stored.keys() & _keys(group)})

    with naming(f"with {flags['config']}" if "config" in flags else None):
        engine, generation = share_of(EngineOptions), share_of(GenerationOptions)
        command = share_of(CommandOptions)
    for name in _ONLY_IN_RESULTS:
        if getattr(generation, name) and not (command.prints_json or command.output):
            raise InputError(f"--{name.replace('_', '-')} needs --json or --output")
    if command.save_adapter:
        if engine.adapt == "off" or engine.adapt_scope == "request":
            raise InputError("--save-adapter cannot go with --adapt off or --adapt-scope request")
        engine = engine.model_copy(update={"adapt": "on"})
    return RunOptions(engine, generation, command)


def require_new(path: Path, remedy: str) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already; {remedy} or choose another name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


def resolve_distill(flags: Mapping[str, Any]) -> DistillOptions:
    return validated(DistillOptions, over_run_file(flags, _keys(DistillOptions), ("prompts", "texts")))


def over_run_file(
    flags: Mapping[str, Any], keys: set[str], alternatives: Collection[str] = ()
) -> dict[str, Any]:
    """Lays the flags over the file that they name, if any. One of the `alternatives` replaces them all."""
    given = dict(flags)
    stored = _read_toml(Path(given.pop("config")), keys) if "config" in given else {}
    replaced = alternatives if given.keys() & alternatives else ()
    merged = {key: value for key, value in stored.items() if key not in replaced} | given
    return merged | {key: _json_text(merged[key]) for key in _JSON_FILES if isinstance(merged.get(key), str)}


def read_text(path: Path) -> str:
    return formats.decoded(formats.read_bytes(path), formats.name_of(path), [])


def _json_text(given: str) -> str:
    """That of the file of this name, unless the name is JSON itself."""
    if given.lstrip().startswith(("{", "[")) and not os.path.lexists(given):
        return given
    text = read_text(Path(given))
    try:
        if len(text) > _LONGEST_RUN_FILE:
            raise ValueError(f"it is over the limit of {_LONGEST_RUN_FILE:,} characters")
        limits.check_nesting(spellings.from_json(text))
    except ValueError as error:
        raise InputError(f"{given}: {error}") from None
    return text


def _read_toml(path: Path, keys: set[str]) -> dict[str, Any]:
    """Keys are the names of options, with hyphens or underscores."""
    text = read_text(path)
    try:
        if len(text) > _LONGEST_RUN_FILE:
            raise ValueError(f"it is over the limit of {_LONGEST_RUN_FILE:,} characters")
        if _DEEP_KEY.search(text):
            raise RecursionError
        stored = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
        limits.check_nesting(stored)
    except (RecursionError, InputError):
        raise InputError(f"{path} is nested past the limit of {limits.DEEPEST_NESTING} levels") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    if unknown := sorted(stored.keys() - keys):
        guess = "".join(f"; did you mean {key!r}?" for key in difflib.get_close_matches(unknown[0], keys, 1))
        raise InputError(f"{path}: unknown key {unknown[0]!r}{guess}")
    return stored
