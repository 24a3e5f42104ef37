"""`tts-jax generate`."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tts_jax.cli.run_file import CommandOptions, RunOptions, resolve
from tts_jax.cli.terminal import Terminal, note
from tts_jax.errors import InputError
from tts_jax.options import SamplingOptions
from tts_jax.text.prompts import Record, read_prompts

if TYPE_CHECKING:
    from tts_jax.runtime.answer import Stats
    from tts_jax.runtime.request import Request


def run(flags: Mapping[str, Any]) -> None:
    options = _checked(resolve(flags))
    command = options.command
    records = _read_records(command)

    # Importing JAX takes seconds, so it waits until the options are known to be good.
    from tts_jax.api import Engine

    terminal = Terminal()
    engine = Engine(options.engine, terminal.progress)
    requests = engine.prepare(records, options.generation, command.samples)
    note(_opening_line(requests[0]))
    events = engine.run(requests)

    streams = not (command.prints_json or command.output)
    totals, started = [], time.perf_counter()
    with contextlib.ExitStack() as stack:
        output = command.output and stack.enter_context(command.output.open("x", encoding="utf-8"))
        for event in events:
            if isinstance(event, str):
                if streams:
                    terminal.write(event)
                continue
            totals.append(event.stats)
            line = json.dumps(event.to_dict()) + "\n"
            if output:
                print(line, end="", file=output, flush=True)
            if command.prints_json:
                terminal.write(line)
            elif streams:
                terminal.write("\n" if len(totals) == len(requests) else "\n\n")
    note(_closing_line(totals, time.perf_counter() - started, engine.batch_size))

    if command.save_adapter:
        engine.save_adapter(command.save_adapter)
        note(f"Saved the adapter to {command.save_adapter}")


def _checked(options: RunOptions) -> RunOptions:
    """Refuses options that conflict, and outputs that could not be written once the work is done."""
    engine, generation, command = options
    if generation.logprobs and not (command.prints_json or command.output):
        raise InputError("--logprobs needs --json or --output")
    for path in filter(None, (command.output, command.save_adapter)):
        _require_new(path)
    if not command.save_adapter:
        return options
    if engine.adapt == "off" or engine.adapt_scope == "request":
        raise InputError("--save-adapter cannot go with --adapt off or --adapt-scope request")
    return options._replace(engine=engine.model_copy(update={"adapt": "on"}))


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already; remove it or choose another name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {path.parent} is not a folder that can be written to")


def _read_records(command: CommandOptions) -> list[Record]:
    if (command.prompt is None) == (command.prompts is None):
        raise InputError("give one of a prompt, - for standard input, or --prompts FILE")
    if command.prompts:
        return read_prompts(command.prompts, command.prompt_field)
    if command.prompt == "-":
        return [Record(sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape"))]
    return [Record(command.prompt)]


def _opening_line(request: "Request") -> str:
    settings = request.settings
    sampling = ", ".join(f"{name} {settings[name]:g}" for name in SamplingOptions.model_fields)
    drafter = settings["drafter"]
    if drafter != "none":
        shape = f"K {settings['drafts'] or 'planned'}, L {settings['draft_length'] or 'planned'}"
        training = {True: "adapting", False: "frozen", None: "adapting while that pays"}[settings["adapt"]]
        drafter += f" ({settings['verify']}, {shape}, {training})"
    template = ", no chat template" if settings["raw"] else ""
    models = f"{settings['model']} in {settings['dtype']}, drafter {drafter}"
    return f"{models}\n{sampling}, seed {request.seed}{template}"


def _closing_line(answers: list["Stats"], seconds: float, batch_size: int) -> str:
    tokens, rounds = sum(each.tokens for each in answers), sum(each.rounds for each in answers)
    batches = [answers[start : start + batch_size] for start in range(0, len(answers), batch_size)]
    decoding = sum(max(each.decode_seconds for each in batch) for batch in batches)
    return (
        f"{tokens} tokens, {tokens / decoding:.1f} tokens/s, acceptance length {tokens / rounds:.2f} "
        f"({seconds:.1f} s with compilation and prefill)"
    )
