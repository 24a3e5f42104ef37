"""`tts-jax chat`."""

import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tts_jax.cli import cluster, summary
from tts_jax.cli.run_file import require_new, resolve
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import DeviceMemoryError, Error, InputError
from tts_jax.jobs.prompts import Record
from tts_jax.text import limits

if TYPE_CHECKING:
    from tts_jax.api import Engine
    from tts_jax.serving.chat import Chat


def run(flags: Mapping[str, Any]) -> None:
    engine_options, generation, command = resolve(flags)
    with cluster.joined(command) as leads:
        from tts_jax.api import Engine
        from tts_jax.system import hosts

        if saved := command.save_adapter:
            hosts.from_leader(lambda: require_new(saved, "remove it"))
        terminal, generation = Terminal(silent=not leads), generation.seeded()
        engine = Engine(engine_options, terminal.status.task)
        (trial,) = engine.prepare([Record("Hello", goes_on=True)], generation)
        terminal.note(summary.opening_line(trial, engine))
        chat = engine.chat(**generation.model_dump())

        try:
            _converse(chat, terminal, command.prints_json)
        except (KeyboardInterrupt, Error, OSError):
            # Saving needs every host, and the others may not have stopped.
            if saved and command.has_several_hosts:
                terminal.note(f"The chat was cut short, so no adapter was saved to {saved}")
            elif saved:
                try:
                    _save(engine, saved, terminal)
                except Error as error:
                    terminal.note(f"No adapter was saved to {saved}: {error}")
            raise
        if saved and not chat.results:
            raise InputError(f"there were no turns, so there is no adapter to save to {saved}")
        if saved:
            _save(engine, saved, terminal)


def _converse(chat: "Chat", terminal: Terminal, prints_json: bool) -> None:
    from tts_jax.system import hosts

    while (text := hosts.from_leader(_next_turn)) is not None:
        try:
            _reply(chat, text, terminal, prints_json)
        except (InputError, DeviceMemoryError) as error:
            # Someone at a terminal can try another turn; a script would go on without this one.
            if not hosts.agreed(sys.stdin.isatty()):
                raise
            terminal.note(f"error: {error}")


def _save(engine: "Engine", folder: Path, terminal: Terminal) -> None:
    engine.save_adapter(folder)
    terminal.note(f"Saved the adapter to {folder}")


def _next_turn() -> str | None:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline(limits.LONGEST_RECORD + 1)):
            return None
        if len(line) > limits.LONGEST_RECORD:
            raise limits.too_long()
        if (text := line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")).strip():
            return text


def _reply(chat: "Chat", text: str, terminal: Terminal, prints_json: bool) -> None:
    started, totals = time.perf_counter(), summary.Totals()
    with terminal.answering():
        for piece in chat.stream(text):
            terminal.write("" if prints_json else piece)
        result = chat.results[-1]
        terminal.end(json.dumps(result.to_dict()) if prints_json else "")
    totals.add(result.stats)
    terminal.note(totals.closing_line(result.stats.decode_seconds, time.perf_counter() - started))
