"""What a scheduler reports of itself."""

import collections
import dataclasses
from typing import NamedTuple


@dataclasses.dataclass
class Totals:
    """Counts since the engine was loaded. A round counts once for each of its rows.

    Attributes:
        cached_tokens: Those of `prompt_tokens` that were not read again.
        accepted_by_position: For each depth from 0, the rounds in which a draft was accepted that far.
        preemptions: The times that a row was set aside for want of memory.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    rounds: int = 0
    drafted_rounds: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    updates: int = 0
    rollbacks: int = 0
    preemptions: int = 0
    accepted_by_position: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def count_round(self, tokens: int, draft_tokens: int) -> None:
        self.tokens += tokens
        self.rounds += 1
        if draft_tokens:
            self.drafted_rounds += 1
            self.draft_tokens += draft_tokens
            self.accepted_tokens += tokens - 1
            self.accepted_by_position.update(range(tokens - 1))


class Occupancy(NamedTuple):
    """Requests with a row and without one, and the share of the cache that rows are using."""

    running: int = 0
    waiting: int = 0
    cache_share: float = 0.0
