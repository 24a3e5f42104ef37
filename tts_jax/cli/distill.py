"""`tts-jax distill`."""

import time
from collections.abc import Mapping
from typing import Any

from tts_jax.cli import allocator
from tts_jax.cli.run_file import resolve_distill
from tts_jax.cli.terminal import Terminal, note


def run(flags: Mapping[str, Any]) -> None:
    started, options = time.monotonic(), resolve_distill(flags)
    allocator.keep_freed_memory()

    from tts_jax.distill.run import Distillation

    Distillation(options, Terminal().status.task, lambda report: note(str(report)), started).run()
    note(f"Wrote {options.output}")
