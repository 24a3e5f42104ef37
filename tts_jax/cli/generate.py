"""`tts-jax generate`."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tts_jax.cli import adapter, cluster, summary
from tts_jax.cli.run_file import CommandOptions, RunOptions, require_new, resolve
from tts_jax.cli.status import Count
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import InputError
from tts_jax.jobs import version1
from tts_jax.jobs.named_sets import read_set
from tts_jax.jobs.prompts import Record
from tts_jax.jobs.results import FORMAT_VERSION, ResultsFile, describe_run
from tts_jax.text import limits

if TYPE_CHECKING:
    from tts_jax.api import Engine
    from tts_jax.serving.answer import Result
    from tts_jax.serving.request import Request


def run(flags: Mapping[str, Any]) -> None:
    options = resolve(flags)
    with cluster.joined(options.command) as leads, contextlib.ExitStack() as stack:
        terminal = Terminal(silent=not leads)
        job = _Job(stack, terminal)
        options = cluster.from_leader(options.command, lambda: job.open(options))

        # Importing JAX takes seconds, so it waits until the options and the prompts are known to be good.
        from tts_jax.api import Engine

        engine = Engine(options.engine, terminal.status.task)
        requests = engine.prepare(job.records, options.generation, options.command.samples)
        terminal.note(summary.opening_line(requests[0], engine))
        if options.command.output:
            cluster.from_leader(options.command, lambda: job.identify(engine))
        if options.command.resume:
            requests = cluster.from_leader(options.command, lambda: job.remaining(requests, engine))
        saved, errors = options.command.save_adapter, job.results.errors if job.results else 0
        if job.results and not requests:
            job.results.create()
        try:
            errors += _answer(job, engine, requests, options.command, terminal) if requests else 0
        except BaseException:
            if saved:
                terminal.note(f"The run was cut short, so no adapter was saved to {saved}")
            raise
        if requests and saved:
            adapter.save(engine, saved, terminal)
        if job.results is not None:
            job.results.sort()
        if saved and not requests:
            raise InputError(f"nothing was left to answer, so there is no adapter to save to {saved}")
    if errors:
        terminal.note(f"error: {errors} of the results have finish_reason 'error'")
        raise typer.Exit(1)


class _Job:
    """The files of a command, which only the leading process opens."""

    def __init__(self, stack: contextlib.ExitStack, terminal: Terminal) -> None:
        self._stack, self._terminal = stack, terminal
        self.records: list[Record] = []
        self.results: ResultsFile | None = None
        self.run: dict[str, Any] = {}

    def open(self, options: RunOptions) -> RunOptions:
        """Refuses outputs that could not be written once the work is done, and settles the seed."""
        command = options.command
        resumes = command.resume and command.output and command.output.is_file()
        for path in filter(None, (None if resumes else command.output, command.save_adapter)):
            require_new(path, "add --resume" if path == command.output else "remove it")
        if command.output:
            self.results = ResultsFile(command.output, self._stack)
            options = RunOptions(*self.results.restored(options.engine, options.generation), command)
        version = self.results.version if self.results else FORMAT_VERSION
        records = _read_records(command, version1.reader(version))
        if version == 1:
            self._terminal.note(f"{command.output} has format 1, so its prompts are read as in tts-jax 0.1.0")
            records = version1.marked(records)
        self.records = records[: command.limit]
        turns = sum(1 + len(record.later_turns) for record in self.records)
        limits.check_answers(turns * command.samples, f"{turns} prompts with --samples {command.samples}")
        options = options._replace(generation=options.generation.seeded())
        # The whole file is described, so that a run can be resumed with another limit.
        self.run = describe_run(records, command.samples, options.generation.seed)
        if self.results:
            self.results.require_same(self.run)
        return options

    def identify(self, engine: "Engine") -> None:
        """A folder has no commit, and may have been overwritten since the file was begun."""
        assert self.results is not None
        if self.results.version > 1:
            self.run["checkpoints"] = engine.pair.identities

    def remaining(self, requests: Sequence["Request"], engine: "Engine") -> list["Request"]:
        assert self.results is not None
        left = self.results.remaining(requests, engine.requests)
        self.results.require_same_checkpoints(self.run.get("checkpoints", {}))
        self._terminal.note(f"Resuming after {len(self.results)} answers")
        return left

    def line(self, result: "Result") -> dict[str, Any]:
        return result.to_dict() | {"run": self.run}


def _answer(
    job: _Job, engine: "Engine", requests: Sequence["Request"], command: CommandOptions, terminal: Terminal
) -> int:
    """Returns how many results have an error."""
    from tts_jax.serving.submission import in_order

    running, started, errors = engine.submit(requests), time.perf_counter(), 0
    if job.results is not None:
        job.results.create()
    streams = not (command.prints_json or command.output)
    left = sum(each.turns_left for each in requests)
    totals = summary.Totals()
    prints = streams or command.prints_json
    counter = terminal.status.counter(
        Count(left, "answers", engine.batch_size), draws=terminal.writes_to_file or not prints
    )
    # Answers that appear in the terminal show the progress themselves.
    counts = left > 1 and not (prints and terminal.shows_text)

    with terminal.answering(), counter if counts else contextlib.nullcontext() as count:

        def on_result(result: "Result") -> None:
            if job.results is not None:
                job.results.add(job.line(result))
            totals.add(result.stats)
            if count:
                count(totals.speed(running.decode_seconds))

        for event in in_order(engine.scheduler.follow(running), on_result):
            if isinstance(event, str):
                terminal.write(event if streams else "")
                continue
            left, errors = left - 1, errors + bool(event.error)
            if command.prints_json:
                terminal.end(json.dumps(job.line(event)))
            elif streams:
                terminal.end("\n" if left else "")
            if event.error:
                terminal.note(f"error: record {event.id}, turn {event.turn}: {event.error}")
    terminal.note(totals.closing_line(running.decode_seconds, time.perf_counter() - started))
    return errors


def _read_records(command: CommandOptions, read: Callable[[Path, str | None], list[Record]]) -> list[Record]:
    if sum(each is not None for each in (command.prompt, command.prompts, command.dataset)) != 1:
        raise InputError("give one of a prompt, - for standard input, --prompts FILE or --dataset NAME")
    if command.dataset is not None:
        if not (records := read_set(command.dataset, command.limit)):
            raise InputError(f"the dataset {command.dataset} holds no prompts")
        return records
    if command.prompts:
        return read(command.prompts, command.prompt_field)
    if command.prompt != "-":
        return [Record(command.prompt)]
    if len(data := sys.stdin.buffer.read(4 * limits.LONGEST_RECORD + 1)) > 4 * limits.LONGEST_RECORD:
        raise limits.too_long()
    return [Record(data.decode("utf-8-sig", errors="surrogateescape"))]
