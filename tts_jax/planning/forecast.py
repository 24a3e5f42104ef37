"""From the acceptance of the shapes that have run to that of any shape."""

from typing import NamedTuple, Self

import numpy as np

from tts_jax.drafters.base import Shape
from tts_jax.planning.plan import Cost, Outcome

# K drafts multiply the odds that a token is accepted by about K to this power, on SmolLM2.
_BREADTH = 0.35


class Forecast(NamedTuple):
    """Fading sums over rounds. The defaults are one round of a good drafter.

    Attributes:
        hits: Drafted tokens that were accepted.
        misses: Rejections, scaled to what one draft would have met.
        passes: Runs of the drafter.
        tokens: Tokens committed.
    """

    hits: float = 3.0
    misses: float = 1.0
    passes: float = 4.0
    tokens: float = 4.0

    @property
    def odds(self) -> float:
        """That a lone draft's next token is accepted."""
        return self.hits / max(self.misses, 0.01 * self.hits, 1e-300)

    def with_odds_times(self, factor: float) -> Self:
        return self._replace(hits=self.hits * factor)

    def at_best(self) -> Self:
        """With two standard errors more hits. The first earns none, as a useless drafter has one too."""
        return self._replace(hits=self.hits + 2 * max(self.hits - 1, 0) ** 0.5)

    def scaled(self, weight: float) -> Self:
        return type(self)(*(weight * each for each in self))

    def after(self, shape: Shape | None, outcome: Outcome, memory: float) -> Self:
        """A round multiplies the sums by `memory`. A plain one adds nothing to them."""
        sums = memory * np.array(self)
        if shape and (accepted := outcome.counts[outcome.counts > 0] - 1).size:
            hits = np.minimum(accepted, _reach(shape)).mean()
            misses = (accepted < _reach(shape)).mean() * shape.drafts**_BREADTH
            sums += (hits, misses, outcome.drafter_passes, accepted.mean() + 1)
        return type(self)(*sums.tolist())

    def tokens_per_round(self, shape: Shape) -> float:
        odds = self.odds * shape.drafts**_BREADTH
        return (1 + odds) * (1 - (odds / (1 + odds)) ** (_reach(shape) + 1))

    def seconds_per_round(self, shape: Shape, cost: Cost) -> float:
        passes = self.tokens_per_round(shape) * self.passes / max(self.tokens, 1e-300)
        return cost.fixed + cost.per_pass * min(passes, shape.length - 1)

    def speed(self, shape: Shape, cost: Cost) -> float:
        """Tokens per second in each row."""
        return self.tokens_per_round(shape) / self.seconds_per_round(shape, cost)


def _reach(shape: Shape) -> float:
    """The depth that a tree can afford, given that its drafts share part of their nodes."""
    return min(shape.length, shape.nodes / shape.drafts**0.5)
