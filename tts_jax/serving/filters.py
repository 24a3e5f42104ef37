"""Sampling settings are data, but the code for a filter has a price even where it is off."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Shaped

from tts_jax.core.sampling import Sampling, shortlist_for
from tts_jax.core.tree import NO_TOKEN
from tts_jax.loading import defaults
from tts_jax.options import MAX_BIASED_TOKENS, GenerationOptions
from tts_jax.serving.request import Request

_FILTERS = {name: off for name, off in defaults.SAMPLING.items() if name != "temperature"}
_FEWEST_END_TOKENS = 8
_NO_OPTIONS = GenerationOptions()


class Filters(NamedTuple):
    """The settings that one program can obey. By default that is all but a grammar.

    Attributes:
        enabled: Whether it has anything but the temperature.
        shortlist: If not 0, it works on so many tokens, which is right only under a top-k that they hold.
            It then has no biases, and does not list the likeliest tokens.
        guided: Whether each round visits the host, for the masks of grammars.
    """

    enabled: bool = True
    shortlist: int = 0
    guided: bool = False

    @classmethod
    def least_for(cls, request: Request) -> Self:
        values, guided = request.terms.sampling, request.grammar is not None
        if _needs_all(request):
            return cls(guided=guided)
        if not request.is_matched and all(values[name] == off for name, off in _FILTERS.items()):
            return cls(enabled=False)
        return cls(
            shortlist=shortlist_for(int(values["top_k"]) if values["temperature"] else 1), guided=guided
        )

    @classmethod
    def covering(cls, requests: Iterable[Request]) -> Self:
        """The cheapest that suit them all."""
        distinct = {(id(each.terms), each.coupled): each for each in requests}.values()
        least = {*map(cls.least_for, distinct)}
        candidates = sorted({*least, cls.widest(least)}, key=lambda each: each.price)
        return next(each for each in candidates if all(map(each.suit, distinct)))

    @classmethod
    def widest(cls, others: Iterable["Filters"]) -> Self:
        """Suits whatever any of these do."""
        return cls(guided=any(each.guided for each in others))

    @classmethod
    def for_all_requests(cls, usual_top_k: int | None) -> list[Self]:
        """Between them they suit any batch, and the first is quick for the usual one."""
        return [cls(shortlist=shortlist_for(usual_top_k or 0) or shortlist_for(1)), cls(), cls(guided=True)]

    @property
    def price(self) -> tuple[int, ...]:
        return self.guided, self.enabled, not self.shortlist, self.shortlist

    @property
    def has_all(self) -> bool:
        return self.enabled and not self.shortlist

    def suit(self, request: Request) -> bool:
        least = self.least_for(request)
        if least.guided > self.guided or least.enabled > self.enabled or _needs_all(request) > self.has_all:
            return False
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
            columns["coupled"] = np.array([bool(each and each.is_matched) for each in rows])
        if self.has_all:
            options = [each.terms.options if each else _NO_OPTIONS for each in rows]
            biases = [each.logit_bias or {} for each in options]
            columns["biased_tokens"] = _padded(biases, MAX_BIASED_TOKENS, np.int32(NO_TOKEN))
            columns["biases"] = _padded([each.values() for each in biases], MAX_BIASED_TOKENS, np.float32(0))
            columns["lists_likeliest"] = np.array([each.top_logprobs > 0 for each in options])
        if suppressed:
            columns["suppressed"] = np.tile(np.array(suppressed, np.int32), (len(rows), 1))
        ends = [each.terms.end_tokens if each else () for each in rows]
        columns["end_tokens"] = _padded(ends, max(end_tokens, _FEWEST_END_TOKENS), np.int32(NO_TOKEN))
        caps = np.array([each.max_tokens if each else 0 for each in rows], np.int32)
        return Sampling(max_tokens=caps, **columns).among_likeliest(self.shortlist)


def _needs_all(request: Request) -> bool:
    return bool(request.terms.options.logit_bias or request.terms.options.top_logprobs)


def _padded(lists: Sequence[Collection[float]], width: int, padding: np.generic) -> Shaped[np.ndarray, "B E"]:
    padded = np.full((len(lists), width), padding)
    for row, values in zip(padded, lists, strict=True):
        row[: len(values)] = [*values]
    return padded
