"""Prompts as Python's calls take them: one or many, each of them text, messages, ids or a record."""

from collections.abc import Mapping
from typing import Any

from tts_jax.errors import InputError, naming
from tts_jax.jobs.prompts import Record, record_of
from tts_jax.text.messages import TokenIds, are_ids


def is_many(given: Any) -> bool:
    given = _plain(given)
    return isinstance(given, list | tuple) and not (given and (_is_message(given[0]) or are_ids(given)))


def records(prompts: Any) -> list[Record]:
    if not is_many(prompts):
        return [_record(prompts, None)]
    return [_record(each, f"prompt {place}") for place, each in enumerate(_plain(prompts))]


def pairs(prompts: Any, continuations: Any) -> list[tuple[Record, str | TokenIds]]:
    """Where only one of the two is a list, the other goes with each of its items."""
    firsts = records(prompts)
    seconds = [*map(_continuation, _plain(continuations) if is_many(continuations) else [continuations])]
    firsts *= 1 if is_many(prompts) else len(seconds)
    seconds *= 1 if is_many(continuations) else len(firsts)
    if len(firsts) != len(seconds):
        raise InputError(f"there are {len(firsts)} prompts and {len(seconds)} continuations")
    return [*zip(firsts, seconds, strict=True)]


def _record(given: Any, origin: str | None) -> Record:
    if isinstance(given, Mapping) and not _is_message(given):
        with naming(origin):
            return record_of({key: _plain(value) for key, value in given.items()}, origin)
    return Record(TokenIds(given) if are_ids(given := _plain(given)) else given, origin=origin)


def _continuation(given: Any) -> str | TokenIds:
    if isinstance(given := _plain(given), str):
        return given
    if not (are_ids(given) or given == []):
        raise InputError("a continuation is text, or a list of token ids")
    return TokenIds(given)


def _is_message(given: Any) -> bool:
    return isinstance(given, Mapping) and not given.keys().isdisjoint({"role", "from", "content"})


def _plain(given: Any) -> Any:
    """An array of any library becomes lists."""
    return given.tolist() if hasattr(given, "tolist") else given
