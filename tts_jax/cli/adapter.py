"""`--save-adapter`, for the commands that may end before anything is learned."""

from pathlib import Path
from typing import TYPE_CHECKING

from tts_jax.cli.terminal import Terminal

if TYPE_CHECKING:
    from tts_jax.api import Engine


def save(engine: "Engine", folder: Path, terminal: Terminal) -> None:
    if engine.scheduler.with_adapter(lambda adapter: adapter is None):
        terminal.note(f"The drafter has learned nothing, so no adapter was saved to {folder}")
        return
    engine.save_adapter(folder)
    terminal.note(f"Saved the adapter to {folder}")
