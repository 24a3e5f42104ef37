"""Who uses each page of the KV cache, and which recent texts the pages still hold."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from tts_jax.models.cache import PAGE_SIZE, SPARE_PAGE, pages_for
from tts_jax.serving.windows import Windows
from tts_jax.text.tokenizer import shared_prefix

_MOST_PREFIXES = 256


@dataclasses.dataclass(eq=False)
class Prefix:
    """A text whose `pages` hold the entries of all but its last token.

    Attributes:
        scope: Only requests of an equal one may use it.
        drafted: How many of those entries the drafter has too.
        snapshot: A recurrent model's state at its end, which cannot go back to any earlier token.
    """

    scope: Hashable
    tokens: Int[np.ndarray, " P"]
    pages: Sequence[int]
    drafted: int
    snapshot: Any = None


class Match(NamedTuple):
    """A prompt can use `length` entries of a `prefix`. It `shares` so many tokens with any of them."""

    prefix: Prefix | None = None
    length: int = 0
    shares: int = 0


class Pool:
    """The pages of one shard. Those of a prefix are given up, oldest first, when a row needs them.

    Attributes:
        size: The pages that rows can use.
        windows: The pages of a target's sliding-window layers, if it has any.
    """

    def __init__(
        self, size: int, remembered_tokens: int, most_snapshots: int, windows: Windows | None = None
    ) -> None:
        self.windows = windows
        self.size, self._most_idle, self._most_snapshots = size, pages_for(remembered_tokens), most_snapshots
        self._rows, self._keepers = np.zeros((2, size + 1), np.int32)
        self._rows[SPARE_PAGE] = 1
        self._prefixes: list[Prefix] = []

    @property
    def available(self) -> int:
        """The pages that no row is using."""
        return int(np.count_nonzero(self._rows == 0))

    def in_use(self, match: Match) -> int:
        """How many of its whole pages some row is using already."""
        pages = match.prefix.pages[: match.length // PAGE_SIZE] if match.prefix else ()
        return int(np.count_nonzero(self._rows[list(pages)]))

    def hold(self, pages: Sequence[int]) -> None:
        self._rows[list(pages)] += 1

    def release(self, pages: Sequence[int]) -> None:
        self._rows[list(pages)] -= 1
        self._trim()

    def take(self, count: int) -> list[int]:
        """Holds so many more pages, which must be `available`. Low ones go first, so few are ever touched."""
        while (short := count - len(free := np.flatnonzero(self._rows + self._keepers == 0))) > 0:
            self._shorten(self._prefixes[0], short)
        if self.windows:
            self.windows.drop(self._rows + self._keepers == 0)
        self.hold(pages := free[:count].tolist())
        return pages

    def match(self, scope: Hashable, tokens: Int[np.ndarray, " P"]) -> Match:
        """Two tokens are always left to read, since a drafter may start from the features of the first."""
        best, shares = Match(), 0
        for prefix in self._prefixes:
            if prefix.scope == scope:
                shared = shared_prefix(prefix.tokens, tokens[:-1])
                shares = max(shares, shared)
                length = self.windows.usable(prefix.pages, max(shared - 1, 0)) if self.windows else shared - 1
                if length >= max(best.length, 1) and (not prefix.snapshot or shared == len(prefix.tokens)):
                    best = Match(prefix, length)
        if best.prefix:
            self._prefixes.remove(best.prefix)
            self._prefixes.append(best.prefix)
        return best._replace(shares=shares)

    def remember(self, prefix: Prefix) -> None:
        prefix.pages = prefix.pages[: pages_for(len(prefix.tokens) - 1)]
        self._keepers[list(prefix.pages)] += 1
        for older in [each for each in self._prefixes if _is_superseded(each, prefix)]:
            self._drop(older)
        self._prefixes.append(prefix)
        self._trim()

    def forget(self) -> None:
        self._prefixes.clear()
        self._keepers[:] = 0

    def _trim(self) -> None:
        """The latest prefix stays however long it is, for the next turn of a chat."""
        prefixes = self._prefixes
        most = self._most_snapshots if prefixes and prefixes[0].snapshot else _MOST_PREFIXES
        while len(prefixes) > most or (len(prefixes) > 1 and self._idle > self._most_idle):
            self._drop(prefixes[0])

    @property
    def _idle(self) -> int:
        return int(np.count_nonzero((self._rows == 0) & (self._keepers > 0)))

    def _shorten(self, prefix: Prefix, pages: int) -> None:
        if prefix.snapshot or (kept := len(prefix.pages) - pages) < 1:
            self._drop(prefix)
        else:
            self._keepers[list(prefix.pages[kept:])] -= 1
            prefix.pages, prefix.tokens = prefix.pages[:kept], prefix.tokens[: kept * PAGE_SIZE + 1]

    def _drop(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self._keepers[list(prefix.pages)] -= 1


def _is_superseded(older: Prefix, newer: Prefix) -> bool:
    start = newer.tokens if older.snapshot else newer.tokens[: len(older.tokens)]
    return older.scope == newer.scope and np.array_equal(older.tokens, start)
