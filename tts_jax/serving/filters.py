"""Sampling settings are data, but the code for a filter has a price even where it is off."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tts_jax.core.sampling import Sampling, shortlist_for
from tts_jax.core.tree import NO_TOKEN
from tts_jax.loading import defaults
from tts_jax.serving.request import Request

_FILTERS = {name: off for name, off in defaults.SAMPLING.items() if name != "temperature"}
_FEWEST_END_TOKENS = 8


class Filters(NamedTuple):
    """The settings that one program can obey. By default that is all of them.

    Attributes:
        enabled: Whether it has anything but the temperature.
        shortlist: If not 0, it works on so many tokens, which is right only under a top-k that they hold.
    """

    enabled: bool = True
    shortlist: int = 0

    @classmethod
    def least_for(cls, request: Request) -> Self:
        values = request.terms.sampling
        if not request.coupled and all(values[name] == off for name, off in _FILTERS.items()):
            return cls(enabled=False)
        return cls(shortlist=shortlist_for(int(values["top_k"]) if values["temperature"] else 1))

    @classmethod
    def covering(cls, requests: Iterable[Request]) -> Self:
        """The cheapest that suit them all."""
        distinct = {(id(each.terms), each.coupled): each for each in requests}.values()
        candidates = sorted({*map(cls.least_for, distinct), cls()}, key=lambda each: each.price)
        return next(each for each in candidates if all(map(each.suit, distinct)))

    @classmethod
    def for_all_requests(cls, usual_top_k: int | None) -> list[Self]:
        """Between them they suit any batch, and the first is quick for the usual one."""
        return [cls(shortlist=shortlist_for(usual_top_k or 0) or shortlist_for(1)), cls()]

    @property
    def price(self) -> tuple[int, ...]:
        return self.enabled, not self.shortlist, self.shortlist

    def suit(self, request: Request) -> bool:
        least = self.least_for(request)
        if not self.enabled:
            return not least.enabled
        is_greedy = not request.terms.sampling["temperature"]
        return is_greedy or not self.shortlist or 0 < least.shortlist <= self.shortlist

    def sampling(
        self, rows: Sequence[Request | None], end_tokens: int, suppressed: Sequence[int]
    ) -> Sampling:
        """For rows that have at most so many `end_tokens`. None is an empty row."""
        values = [each.terms.sampling if each else defaults.SAMPLING for each in rows]
        columns: dict[str, Any] = {
            name: np.array([each[name] for each in values], np.int32 if name == "top_k" else np.float32)
            for name in ("temperature", *(_FILTERS if self.enabled else ()))
        }
        if self.enabled:
            columns["coupled"] = np.array([bool(each and each.coupled) for each in rows])
        if suppressed:
            columns["suppressed"] = np.tile(np.array(suppressed, np.int32), (len(rows), 1))
        ends = np.full((len(rows), max(end_tokens, _FEWEST_END_TOKENS)), NO_TOKEN, np.int32)
        for row, each in zip(ends, rows, strict=True):
            if each:
                row[: len(each.terms.end_tokens)] = each.terms.end_tokens
        caps = np.array([each.max_tokens if each else 0 for each in rows], np.int32)
        return Sampling(max_tokens=caps, end_tokens=ends, **columns).among_likeliest(self.shortlist)
