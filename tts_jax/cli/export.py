"""`tts-jax export`."""

from collections.abc import Mapping
from typing import Any

from tts_jax.cli.terminal import note
from tts_jax.errors import validated
from tts_jax.options import ExportOptions


def run(flags: Mapping[str, Any]) -> None:
    options = validated(ExportOptions, flags)

    from tts_jax.loading.export import export

    export(options.drafter, options.adapter, options.output)
    note(f"Wrote {options.output}")
