"""Where a chat's turns come from: a pipe, or someone at a terminal, who may also give commands."""

import datetime
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tts_jax.cli import transcripts
from tts_jax.cli.terminal import note
from tts_jax.errors import InputError
from tts_jax.text import limits

if TYPE_CHECKING:
    from tts_jax.serving.chat import Chat

Turn = str | list[dict[str, Any]] | None
"""Text to answer, the messages to start again from, or None at the end."""

COMMANDS = {
    "/help": "Show this help.",
    "/reset": "Start again. The drafter keeps what it has learned.",
    "/save [FILE]": "Write the conversation to a new file.",
    "/load FILE": "Go on with a saved conversation, in place of this one.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = {
    "Enter": "Send. Pasted lines wait for it, and go as one turn.",
    "Alt-Enter": "Begin a new line, as does Esc and then Enter.",
    "Up, Down, Ctrl-R": "Bring back or search earlier turns.",
    "Ctrl-C": "Stop the answer, or clear what you have typed.",
}
HINT = "/help lists the commands and keys. Ctrl-C stops an answer, and Ctrl-D leaves."

# A path such as /etc/hosts, or several lines, is no command.
_COMMAND = re.compile(r"/([a-z]+|\?)(?: +(.*))?")


def piped() -> Turn:
    while line := sys.stdin.buffer.readline(limits.LONGEST_RECORD + 1):
        if len(line) > limits.LONGEST_RECORD:
            raise limits.too_long()
        if (text := line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")).strip():
            return text
    return None


def typed(read: Callable[[], str], chat: "Chat", system: str | None) -> Turn:
    """Carries out the commands that leave the conversation as it is."""
    while True:
        try:
            if not (text := read()).strip():
                continue
            match found.groups() if (found := _COMMAND.fullmatch(text.rstrip())) else None:
                case None:
                    return text
                case "exit" | "quit", None:
                    return None
                case "help" | "?", _:
                    note("".join(f"{name:<18}{use}\n" for name, use in (COMMANDS | _KEYS).items()))
                case "reset", None:
                    note("Started a new conversation.\n")
                    return [each for each in chat.messages[:1] if each["role"] == "system"]
                case "save", name:
                    path = _path(name or f"chat-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
                    transcripts.save(path, chat.messages, system)
                    note(f"Saved the conversation to {path}; /load or --load goes on with it.\n")
                case "load", str(name):
                    said = transcripts.load(_path(name), system)
                    note(f"Loaded {len(said)} messages.\n")
                    return said
                case _:
                    raise InputError(
                        f"the commands are {', '.join(COMMANDS)}; to send this text, put a space before it"
                    )
        except EOFError:
            return None
        except KeyboardInterrupt:
            note("To leave, press Ctrl-D or type /exit.")
        except InputError as error:
            note(f"error: {error}\n")


def _path(name: str) -> Path:
    """Absolute for "-", which would otherwise be read from the keyboard."""
    try:
        path = Path(name.strip("\"'")).expanduser()
    except RuntimeError:
        raise InputError(f"there is no home folder for {name}") from None
    return path.absolute() if name == "-" else path
