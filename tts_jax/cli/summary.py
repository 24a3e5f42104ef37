"""The lines before and after the text: the settings in force, and the speed."""

import dataclasses
from typing import TYPE_CHECKING

from tts_jax.options import EngineOptions, SamplingOptions

if TYPE_CHECKING:
    from tts_jax.api import Engine
    from tts_jax.serving.answer import Stats
    from tts_jax.serving.request import Request


def opening_line(request: "Request", engine: "Engine") -> str:
    from tts_jax.loading import defaults

    settings = request.settings
    sampling = ", ".join(
        f"{name} {settings[name]:g}"
        for name in SamplingOptions.model_fields
        if name == "temperature" or settings.get(name) != defaults.SAMPLING.get(name)
    )
    drafter = "no drafter" if settings["drafter"] == "none" else f"drafter {settings['drafter']}"
    if settings["drafter"] != "none":
        drafts, length = settings["drafts"], settings["draft_length"]
        details = [
            drafts and f"{drafts} draft{'s' * (drafts > 1)} a round",
            length and f"drafts of length {length}",
            settings["verify"] != EngineOptions.model_fields["verify"].default
            and f"rule {settings['verify']}",
            {True: "learning", False: "", None: "learning while that saves time"}[settings["adapt"]],
        ]
        drafter += f" ({', '.join(filter(None, details))})" if any(details) else ""
    template = ", no chat template" if settings["raw"] else ""
    mesh = f" on {engine.budget.shape}" if engine.mesh else ""
    models = f"{settings['model']} in {settings['quantize'] or settings['dtype']}{mesh}, {drafter}"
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
