"""`tts-jax chat`."""

import json
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tts_jax.cli import cluster, summary
from tts_jax.cli.run_file import require_new, resolve
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import DeviceMemoryError, InputError
from tts_jax.text import limits
from tts_jax.text.prompts import Record

if TYPE_CHECKING:
    from tts_jax.chat import Chat


def run(flags: Mapping[str, Any]) -> None:
    engine_options, generation, command = resolve(flags)
    with cluster.joined(command) as leads:
        from tts_jax import hosts
        from tts_jax.api import Engine

        if saved := command.save_adapter:
            hosts.from_leader(lambda: require_new(saved, "remove it"))
        terminal, generation = Terminal(silent=not leads), generation.seeded()
        engine = Engine(engine_options, terminal.progress)
        (trial,) = engine.prepare([Record("Hello", goes_on=True)], generation)
        terminal.note(summary.opening_line(trial, engine))
        chat = engine.chat(**generation.model_dump())

        while (text := hosts.from_leader(_next_turn)) is not None:
            try:
                _reply(chat, text, terminal, command.prints_json)
            except (InputError, DeviceMemoryError) as error:
                # Someone at a terminal can try another turn; a script would go on without this one.
                if not hosts.agreed(sys.stdin.isatty()):
                    raise
                terminal.note(f"error: {error}")
        if saved and chat.results:
            engine.save_adapter(saved)
            terminal.note(f"Saved the adapter to {saved}")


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
    for piece in chat.stream(text):
        terminal.write("" if prints_json else piece)
    result = chat.results[-1]
    terminal.write(json.dumps(result.to_dict()) + "\n" if prints_json else "\n")
    totals.add(result.stats)
    terminal.note(totals.closing_line(result.stats.decode_seconds, time.perf_counter() - started))
