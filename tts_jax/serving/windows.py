"""The smaller pool of pages in which sliding-window layers keep their entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from tts_jax.models.cache import PAGE_SIZE, SPARE_PAGE, pages_for

_MARKED = 2**62


class Windows:
    """Each page of one shard may have a window page, which has those layers' entries for the same tokens.

    A row holds only those that it can still see. The others serve prefixes until they are needed,
    and the ones that were marked go last.

    Attributes:
        window: The most tokens that such a layer sees.
        table: The window page of each page, or the spare one. The device reads it in place.
    """

    def __init__(self, window: int, table: Int[np.ndarray, " pages"], size: int, most_idle: int) -> None:
        self.window, self.table, self._size, self._most_idle = window, table, size, pages_for(most_idle)
        self._rows, self._ranks = np.zeros((2, len(table)), np.int64)
        self._clock = 0

    def first_seen(self, length: Any) -> Any:
        """The place in its row of the first page that a token sees after so many entries."""
        return np.maximum(length + 1 - self.window, 0) // PAGE_SIZE

    def usable(self, pages: Sequence[int], length: int) -> int:
        """The most entries, up to `length`, that end with a whole window."""
        places = np.arange(pages_for(length))
        is_missing = self.table[list(pages[: len(places)])] == SPARE_PAGE
        last_missing = np.maximum.accumulate(np.where(is_missing, places, -1))
        ends = np.minimum((places + 1) * PAGE_SIZE, length)
        return int(ends[last_missing < self.first_seen(ends)].max(initial=0))

    def hold(self, pages: Sequence[int]) -> None:
        """Those that have no window page get one. Low ones go first, so few are ever touched."""
        self._rows[list(pages)] += 1
        if lacking := [page for page in pages if self.table[page] == SPARE_PAGE]:
            taken = self.table != SPARE_PAGE
            idle = np.flatnonzero(taken & (self._rows == 0))
            short = max(len(lacking) + taken.sum() - self._size, len(idle) - self._most_idle, 0)
            self.table[idle[np.argsort(self._ranks[idle], stable=True)[:short]]] = SPARE_PAGE
            free = np.ones(self._size + 1, bool)
            free[self.table] = free[SPARE_PAGE] = False
            self.table[lacking] = np.flatnonzero(free)[: len(lacking)]

    def release(self, page: int, is_marked: bool) -> None:
        self._rows[page] -= 1
        self._clock += 1
        self._ranks[page] = self._clock + _MARKED * (is_marked or self._ranks[page] >= _MARKED)

    def drop(self, pages: Bool[np.ndarray, " pages"]) -> None:
        """These pages belong to no text any more."""
        self.table[pages], self._ranks[pages] = SPARE_PAGE, 0


class Window:
    """The window pages that one row holds."""

    def __init__(self, windows: Windows, marks: Sequence[int]) -> None:
        """`marks` are the lengths from which a later prompt is likely to go on."""
        self._windows, self._marks = windows, [*marks]
        self._held = range(0)

    def slide(self, pages: Sequence[int], length: int, reach: int) -> None:
        """Holds what a row of at least `length` entries reads and writes until it has `reach`."""
        wanted = range(self._windows.first_seen(length), min(pages_for(reach), len(pages)))
        if wanted != self._held:
            for place in (place for place in self._held if place not in wanted):
                self._windows.release(pages[place], self._is_marked(place))
            self._windows.hold([pages[place] for place in wanted if place not in self._held])
            self._held = wanted

    def close(self, pages: Sequence[int], length: int) -> None:
        self._marks.append(length)
        self.slide(pages, 0, 0)

    def _is_marked(self, place: int) -> bool:
        """With a page to spare on each side, since a template may rewrite the tokens around a mark."""
        return any(self._windows.first_seen(x - PAGE_SIZE) <= place <= pages_for(x) for x in self._marks if x)
