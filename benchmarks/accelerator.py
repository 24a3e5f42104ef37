"""All that is wanted from a short loan of a GPU or a TPU: its tests, its costs and a profile.

This process leaves the device alone. Each part has a process of its own, so one that hangs, crashes
or runs out of memory costs only its share of the time.
"""

import functools
import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import deadline, shapes, tables
from benchmarks.deadline import Send
from benchmarks.tables import Rows
from tts_jax.errors import Error, InputError

_SHARES = {"tests": 5, "Qwen3-8B": 9, "Qwen3.5-35B-A3B": 3, "Qwen3-30B-A3B": 2, "transformers": 1}
"""The parts in order. Time that one leaves over is divided among the rest."""

_SECONDS_TO_START, _SECONDS_TO_END = 60, 20
_CONTEXT, _CONTEXT_WITH_EXPERTS, _TINY_CONTEXT = 8192, 1024, 256
_TINY_TESTS = (
    "tests/ops/test_attention.py::test_every_form_agrees_through_xla",
    "tests/models/test_parity.py::test_a_vision_language_checkpoint",
    "tests/decoding/test_law.py::test_gbv_is_exact",
)


def measure(
    output: Annotated[Path, typer.Option(help="A folder for the results.")] = Path("accelerator-results"),
    part: Annotated[list[str], typer.Option(help="What to run. Repeats.")] = [*_SHARES],
    seconds: Annotated[int, typer.Option(min=2 * _SECONDS_TO_END, help="For the whole command.")] = 480,
    tiny: Annotated[bool, typer.Option(help="Rehearse at tiny shapes, on any device.")] = False,
) -> Rows:
    """Tests an accelerator and measures what a round costs on it, with no network and no weights."""
    end, parts = time.monotonic() + seconds - _SECONDS_TO_END, [*dict.fromkeys(part)]
    tables.require_known("part", parts, _SHARES)
    if (results := (output := output.resolve()) / "results.jsonl").exists():
        raise InputError(f"{results} exists already; choose another --output")
    output.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"

    def rows_of(name: str, seconds: float) -> Rows:
        work = functools.partial(_work, name, output, tiny)
        for row in deadline.within(seconds, work, output / f"{name}.log"):
            yield {"part": name, **row}

    def saved(row: dict[str, Any]) -> dict[str, Any]:
        with results.open("a") as file:
            file.write(json.dumps(row) + "\n")
        return row

    try:
        yield from map(saved, rows_of("device", min(_SECONDS_TO_START, end - time.monotonic())))
    except deadline.StoppedError as error:
        raise Error(f"cannot use the device: {error}") from None
    failed = set()
    for place, name in enumerate(parts):
        share = _SHARES[name] / sum(_SHARES[each] for each in parts[place:])
        try:
            for row in rows_of(name, share * (end - time.monotonic())):
                if row["value"] == "failed":
                    failed.add(name)
                yield saved(row)
        except deadline.StoppedError as error:
            yield saved({"part": name, **_row("", "stopped", str(error))})
            if not isinstance(error, deadline.OutOfTimeError):
                failed.add(name)
    if failed:
        raise Error(f"these parts failed: {', '.join(sorted(failed))}; their logs are in {output}")


def _work(part: str, output: Path, tiny: bool, send: Send) -> None:
    if part == "device":
        _describe_device(tiny, send)
    elif part == "tests":
        from benchmarks import device_tests

        def report(name: str, outcome: str) -> None:
            send(_row(name, "test", outcome, "passed"))

        device_tests.run(report, _TINY_TESTS if tiny else device_tests.FILES)
    else:
        for row in _costs(part, output, tiny):
            send(_row(*row.values()))


def _describe_device(tiny: bool, send: Send) -> None:
    from tts_jax.bench import report
    from tts_jax.loading import hardware

    if hardware.on_cpu() and not tiny:
        raise InputError("JAX found no GPU or TPU; install its plugin, or rehearse with --tiny")
    for name, value in {**report.machine(), "shapes": "tiny" if tiny else "real"}.items():
        send(_row("", name, value))


def _costs(part: str, output: Path, tiny: bool) -> Rows:
    from benchmarks import costs

    costs.leave_room()
    name = "Qwen3-8B" if part == "transformers" else part
    config = shapes.FOR_COSTS[name]
    context = _CONTEXT_WITH_EXPERTS if "num_experts" in config else _CONTEXT
    if tiny:
        config, context = shapes.tiny(config), _TINY_CONTEXT
    if part == "transformers":
        return costs.peer_table(name, config, context)
    return costs.table({name: config}, [context], batches=[], beside_peer=False, profiles=output / "profiles")


def _row(subject: str, figure: str, value: object, target: str = "") -> dict[str, Any]:
    return {"subject": subject, "figure": figure, "value": value, "target": target}


if __name__ == "__main__":
    tables.run(measure)
