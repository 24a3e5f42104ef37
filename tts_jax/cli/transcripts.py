"""A chat's messages in a file, which is also a file of one prompt."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tts_jax.cli.run_file import read_text, require_new
from tts_jax.errors import InputError, naming, reading
from tts_jax.text import limits, messages


def save(path: Path, said: Sequence[Mapping[str, Any]], system: str | None) -> None:
    require_new(path, "remove it")
    opening = [] if system is None else [{"role": "system", "content": system}]
    text = json.dumps({"messages": [*opening, *said]}, ensure_ascii=False, indent=2) + "\n"
    try:
        with path.open("xb") as file:
            try:
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
            except OSError:
                path.unlink()
                raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {error}") from None


def load(path: Path, system: str | None) -> list[dict[str, Any]]:
    """A `system` prompt takes the place of the file's."""
    text = read_text(path)
    with reading(f"{path} as JSON"):
        stored = json.loads(text)
    with naming(str(path)):
        limits.check_nesting(stored)
        if not isinstance(said := stored.get("messages") if isinstance(stored, dict) else stored, list):
            raise InputError('it is not a conversation, such as {"messages": [...]}')
        said = messages.standard(said)
    return said[1:] if system is not None and said and said[0]["role"] == "system" else said
