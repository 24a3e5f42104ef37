"""`tts-jax serve`."""

import contextlib
import gc
import signal
from collections.abc import Callable, Mapping
from typing import Any

from tts_jax.cli import adapter, cluster, run_file
from tts_jax.cli.terminal import Terminal
from tts_jax.errors import validated
from tts_jax.jobs.prompts import Record
from tts_jax.options import GenerationOptions, ServerOptions
from tts_jax.server.gate import Gate
from tts_jax.server.listener import Listener

_OBJECTS_BETWEEN_COLLECTIONS = 2000  # Python's default, which the commands raise for a quick start.
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(flags: Mapping[str, Any]) -> None:
    own = set(ServerOptions.model_fields)
    given = run_file.over_run_file(flags, run_file.KEYS | own)
    server = validated(ServerOptions, {key: given.pop(key) for key in own & given.keys()})
    engine_options, generation, command = run_file.resolve(given)
    defaults = GenerationOptions(**generation.model_dump(include=run_file.SERVER_DEFAULTS))

    with cluster.joined(command) as leads, contextlib.ExitStack() as stack:
        terminal, gate, saved = Terminal(silent=not leads), Gate(server), command.save_adapter
        if ignored := sorted(generation.model_fields_set - run_file.SERVER_DEFAULTS):
            terminal.note(f"Each request gives its own {', '.join(ignored)}, so the run file's are ignored")
        if leads and saved:
            run_file.require_new(saved, "remove it")
        url = stack.enter_context(Listener(gate, server)).url if leads else None
        terminal.note(f"Listening on {url}")

        # Importing JAX takes seconds, so it waits until the port is known to be free.
        from tts_jax.api import Engine
        from tts_jax.server import routes
        from tts_jax.server.backend import Backend
        from tts_jax.server.service import Service

        engine = Engine(engine_options, terminal.status.task)
        # Defaults that no request could be answered with are refused now.
        engine.requests.make(Record("Hello"), 0, defaults.seeded())
        engine.warm_up()
        _settle_garbage_collection()
        service = Service(engine.scheduler)
        _on_first_signal(service.stop)
        gate.app = routes.application(Backend(engine, service, defaults, server.max_queue))
        terminal.note(f"Serving {engine.options.model}, with the drafter {engine.drafter_name}, at {url}/v1")
        service.run()
        if saved:
            adapter.save(engine, saved, terminal)


def _settle_garbage_collection() -> None:
    """Has garbage collected soon, with no pause to search all that loading made."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _on_first_signal(stop: Callable[[], None]) -> None:
    """A second one ends the process at once."""

    def handle(*_: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        stop()

    for each in _SIGNALS:
        signal.signal(each, handle)
