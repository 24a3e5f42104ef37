"""Derives flags from the declarations of options.

Each defaults to None, so that a run file can show through, and the options themselves check the values.
"""

import inspect
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from tts_jax.options import Options

_POSITIONAL = "prompt"
_VALUES = {int: "N", float: "X", Path: "FILE", str: "TEXT"}


def of(
    *groups: type[Options],
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    **reworded: FieldInfo,
) -> list[inspect.Parameter]:
    """The parameters that typer makes flags of. Those `reworded` have another help in this command."""
    fields = {field.alias or name: field for group in groups for name, field in group.model_fields.items()}
    if only is not None:
        fields = {name: fields[name] for name in (*only, *reworded)}
    return [
        _parameter(name, field, wording)
        for name, field in fields.items()
        if name not in without and (wording := reworded.get(name, field)).description
    ]


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, (), [])}


def _parameter(name: str, field: FieldInfo, wording: FieldInfo) -> inspect.Parameter:
    words: Any = wording.json_schema_extra
    kind, sentences = _bare(field.annotation), [f"{wording.description}"]
    choices, repeats = get_args(kind) if get_origin(kind) is Literal else (), get_origin(kind) is tuple
    kind = _bare(get_args(kind)[0]) if repeats else kind
    kind = kind if kind is bool or kind in _VALUES else str

    if choices[1:]:
        sentences.append(f"One of {', '.join(choices[:-1])} or {choices[-1]}.")
    if repeats:
        sentences.append("May be given several times.")
    if field.is_required():
        sentences.append("[required]")
    elif default := words["unset"] or _in_words(field.default):
        sentences.append(f"[default: {default}]")

    if kind is bool:
        # The help shows the negative form only where it can change something.
        value = "" if field.default is False else "[no-]"
    else:
        value = words["value"] or ("NAME" if choices[1:] else "".join(choices)) or _VALUES[kind]
    shown: dict[str, Any] = {"help": " ".join(sentences), "rich_help_panel": words["section"]}
    if name == _POSITIONAL:
        flag = typer.Argument(metavar=name.upper(), **shown)
    else:
        variable = words["unset"][1:] if words["unset"].startswith("$") else None
        flag = typer.Option(metavar=value, envvar=variable, autocompletion=_offering(choices), **shown)
    annotation = Annotated[(list[kind] if repeats else kind) | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _bare(annotation: Any) -> Any:
    """Without its constraints. Of a union, only the first member can be typed."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _in_words(default: Any) -> str:
    return (
        "on"
        if default is True
        else ""
        if default is None or default is False or default == ()
        else str(default)
    )


def _offering(choices: tuple[str, ...]) -> Any:
    return (lambda: [*choices]) if choices else None
