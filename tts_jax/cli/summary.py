"""The lines before and after the text: the settings in force, and the speed."""

import dataclasses
from typing import TYPE_CHECKING

from tts_jax.options import SamplingOptions

if TYPE_CHECKING:
    from tts_jax.api import Engine
    from tts_jax.serving.answer import Stats
    from tts_jax.serving.request import Request


def opening_line(request: "Request", engine: "Engine") -> str:
    settings = request.settings
    sampling = ", ".join(f"{name} {settings[name]:g}" for name in SamplingOptions.model_fields)
    drafter = settings["drafter"]
    if drafter != "none":
        shape = f"K {settings['drafts'] or 'planned'}, L {settings['draft_length'] or 'planned'}"
        training = {True: "adapting", False: "frozen", None: "adapting while that pays"}[settings["adapt"]]
        drafter += f" ({settings['verify']}, {shape}, {training})"
    template = ", no chat template" if settings["raw"] else ""
    mesh = f" on {engine.budget.shape}" if engine.mesh else ""
    models = f"{settings['model']} in {settings['quantize'] or settings['dtype']}{mesh}, drafter {drafter}"
    cap = f"up to {request.max_tokens} tokens"
    own = " (for the first record)" if request.record.options else ""
    return f"{models}\n{sampling}, seed {request.terms.options.seed}, {cap}{template}{own}"


@dataclasses.dataclass
class Totals:
    tokens: int = 0
    rounds: int = 0

    def add(self, stats: "Stats") -> None:
        self.tokens += stats.tokens
        self.rounds += stats.rounds

    def speed(self, seconds: float) -> str:
        rate = self.tokens / seconds if seconds else 0
        return f"{rate:.1f} tokens/s, acceptance length {self.tokens / max(self.rounds, 1):.2f}"

    def closing_line(self, decoding: float, in_all: float) -> str:
        return f"{self.tokens} tokens, {self.speed(decoding)} ({in_all:.1f} s in all)"
