"""Joins the other processes of a command, and leaves without waiting for them if it fails."""

import contextlib
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

from tts_jax.cli.run_file import CommandOptions
from tts_jax.cli.terminal import note, reporting_errors
from tts_jax.errors import InputError

_SECONDS_OF_SILENCE = 30


@contextlib.contextmanager
def joined(command: CommandOptions) -> Iterator[bool]:
    """Yields whether this process leads. One that is alone does not import JAX here."""
    if not command.has_several_hosts:
        yield True
        return

    import jax

    from tts_jax.system import hosts

    place = (command.coordinator, command.processes, command.process_id)
    try:
        jax.distributed.initialize(*place, heartbeat_timeout_seconds=_SECONDS_OF_SILENCE)
    except ValueError as error:
        raise InputError(
            f"found no cluster ({error}); give --coordinator, --processes and --process-id"
        ) from None
    try:
        with reporting_errors():
            _share_gpus()
            yield hosts.leads()
            hosts.agreed(None)
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, typer.Exit | BrokenPipeError):
            traceback.print_exc()
            note("error: this process has failed, or has lost contact with another")
        sys.stderr.flush()
        # An orderly exit would wait at JAX's shutdown barrier for processes that may never come.
        os._exit(error.exit_code if isinstance(error, typer.Exit) else 1)


def from_leader[Value](command: CommandOptions, produce: Callable[[], Value]) -> Value:
    """As `hosts.from_leader`, but a process that is alone does not import JAX."""
    if not command.has_several_hosts:
        return produce()
    from tts_jax.system import hosts

    return hosts.from_leader(produce)


def _share_gpus() -> None:
    """Processes that see the same GPUs divide them, unless the user or a scheduler has chosen for each."""
    import jax

    from tts_jax.system import hosts

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    chosen = jax.config.values["jax_cuda_visible_devices"]
    rank, sharers = hosts.rank_among_equals(repr((socket.gethostname(), listed, present, chosen)))
    each = len(present if listed is None else listed.split(",")) // sharers
    if chosen == "all" and sharers > 1 and each:
        own = range(rank * each, (rank + 1) * each)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
