"""`tts-jax chat`."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tts_jax.cli import adapter, cluster, summary, transcripts, turns
from tts_jax.cli.run_file import RunOptions, require_new, resolve
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import DeviceMemoryError, Error, InputError, TooLongError
from tts_jax.jobs.prompts import Record

if TYPE_CHECKING:
    from tts_jax.api import Engine


def run(flags: Mapping[str, Any]) -> None:
    options = resolve(flags)
    command, saved = options.command, options.command.save_adapter
    with cluster.joined(command) as leads, contextlib.ExitStack() as stack:
        terminal, messages, read = Terminal(silent=not leads), [], None
        if saved:
            cluster.from_leader(command, lambda: require_new(saved, "remove it"))
        if path := command.load:
            messages = cluster.from_leader(command, lambda: transcripts.load(path, options.generation.system))
        if leads and sys.stdin.isatty():
            from tts_jax.cli import editor

            read = stack.enter_context(editor.opened([each.split()[0] for each in turns.COMMANDS]))
        is_typed = cluster.from_leader(command, lambda: read is not None)

        from tts_jax.api import Engine

        engine = Engine(options.engine, terminal.status.task)
        session = _Session(engine, options._replace(generation=options.generation.seeded()), terminal)
        session.chat.reset(messages)
        try:
            if is_typed:
                session.talk(read)
            else:
                session.answer_lines()
        except (KeyboardInterrupt, Error, OSError):
            # Saving needs every host, and the others may not have stopped.
            if saved and command.has_several_hosts:
                terminal.note(f"The chat was cut short, so no adapter was saved to {saved}")
            elif saved:
                try:
                    adapter.save(engine, saved, terminal)
                except Error as error:
                    terminal.note(f"No adapter was saved to {saved}: {error}")
            raise
        if saved and not (is_typed or session.chat.results):
            raise InputError(f"there were no turns, so there is no adapter to save to {saved}")
        if saved:
            adapter.save(engine, saved, terminal)


class _Session:
    """Every host makes the same calls, and the leader alone reads and prints."""

    def __init__(self, engine: "Engine", options: RunOptions, terminal: Terminal) -> None:
        self._engine, self._terminal = engine, terminal
        _, self._generation, self._command = options
        (trial,) = engine.prepare([Record([{"role": "user", "content": "Hello"}])], self._generation)
        terminal.note(summary.opening_line(trial, engine))
        self.chat = engine.chat(**self._generation.model_dump())
        # Calls to tools are in neither the reasoning nor the answer.
        self._dims = terminal.shows_text and os.environ.get("TERM") != "dumb" and not self._generation.tools

    def answer_lines(self) -> None:
        while isinstance(text := _next_turn(turns.piped), str):
            self._reply(text)

    def talk(self, read: Callable[[], str] | None) -> None:
        """Only the leader can `read`."""
        from tts_jax.cli.interrupts import Interrupts

        self._rehearse()
        self._terminal.note(f"{turns.HINT}\n")
        interrupts = Interrupts(self._command.has_several_hosts)

        def typed() -> turns.Turn:
            assert read is not None
            return turns.typed(read, self.chat, self._generation.system)

        with interrupts.installed():
            while (turn := _next_turn(typed)) is not None:
                if not isinstance(turn, str):
                    self.chat.reset(turn)
                    continue
                answered = len(self.chat.results)
                try:
                    with self._terminal.answering(), interrupts.allowed():
                        self._reply(turn, interrupts.checkpoint)
                except KeyboardInterrupt:
                    if len(self.chat.results) == answered:
                        self._terminal.note(
                            "Stopped, and left out of the conversation. Up brings your turn back."
                        )
                except (InputError, DeviceMemoryError) as error:
                    is_full = isinstance(error, TooLongError) and self.chat.messages
                    self._terminal.note(f"error: {error}{', or start again with /reset' if is_full else ''}")
                self._terminal.note("")

    def _rehearse(self) -> None:
        """Begins an answer apart from the conversation, so that the wait comes before the first prompt."""
        trial = self._engine.chat(**self._generation.model_dump()).stream("Hello")
        try:
            next(trial.pieces())
        finally:
            trial.close()
            self._engine.forget()

    def _reply(self, text: str, checkpoint: Callable[[], None] = lambda: None) -> None:
        started, terminal, prints_json = time.perf_counter(), self._terminal, self._command.prints_json
        with terminal.answering(), contextlib.closing(self.chat.stream(text)) as stream:
            is_reasoning = False
            for piece in stream.pieces():
                if self._dims and not prints_json:
                    terminal.write(piece.reasoning, dim=True)
                    is_reasoning |= bool(piece.reasoning)
                    if piece.answer:
                        terminal.write("\n\n" * is_reasoning + piece.answer)
                        is_reasoning = False
                elif not prints_json:
                    terminal.write(piece.text)
                checkpoint()
            result = stream.result
            terminal.end(json.dumps(result.to_dict()) if prints_json else "")
        totals = summary.Totals(result.stats.tokens, result.stats.rounds)
        terminal.note(totals.closing_line(result.stats.decode_seconds, time.perf_counter() - started))


def _next_turn(read: Callable[[], turns.Turn]) -> turns.Turn:
    """The other hosts wait off the device, where a long pause cannot time out."""
    from tts_jax.system import hosts

    def read_and_wake() -> turns.Turn:
        try:
            return read()
        finally:
            hosts.announced(None)

    if not hosts.leads():
        hosts.announced(None)
    return hosts.from_leader(read_and_wake)
