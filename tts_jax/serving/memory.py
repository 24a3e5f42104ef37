"""Divides the rows and the pages of the cache among requests."""

from collections.abc import Hashable

from tts_jax.loading import buckets
from tts_jax.loading.footprint import Budget
from tts_jax.models.cache import PAGE_SIZE, pages_for
from tts_jax.serving.device import Device
from tts_jax.serving.pool import Match, Pool
from tts_jax.serving.row import Row
from tts_jax.serving.submission import Job
from tts_jax.serving.windows import Windows
from tts_jax.verify import RuleWithMemory

_FEWEST_TOKENS = 8192


class Memory:
    """A row takes pages as it grows. When they run out, the row that came last has to give way.

    Attributes:
        rows: All that have pages, in the order in which they came.
        reserves: Whether rows take all of their pages at once, because they cannot be set aside.
    """

    def __init__(self, device: Device, budget: Budget, remembered_tokens: int, is_free: bool) -> None:
        """A cache that `is_free` takes up memory only where it is written to."""
        self._device, self._budget = device, budget
        self._remembered_tokens, self._is_free = remembered_tokens, is_free
        # Such a rule finishes a round's correction in later rounds, and to start afresh would not be exact.
        self.reserves = isinstance(device.decoder.rule, RuleWithMemory)
        self.resize(0)

    @property
    def share_in_use(self) -> float:
        size = sum(pool.size for pool in self._pools)
        return size and 1 - sum(pool.available for pool in self._pools) / size

    def resize(self, pages: int) -> None:
        """Drops every row and every prefix."""
        rows = self._budget.batch_size // self._budget.shards
        window, remembered = self._device.decoder.target.config.window, self._remembered_tokens
        self._device.resize(pages, size := self._budget.window_pages(pages))
        self._pools = [
            Pool(
                pages, remembered, max(rows, 2), Windows(window, table, size, remembered) if window else None
            )
            for table in self._device.window_tables
        ]
        self.rows: list[Row] = []

    def expect(self, tokens: float) -> None:
        """Enlarges the pools if rows may come to hold more than they can. There must be no rows."""
        most = self._budget.pool_tokens
        tokens = most if self._is_free or tokens >= most else buckets.holding(max(tokens, _FEWEST_TOKENS))
        if (pages := min(tokens, most) // PAGE_SIZE) > self._device.pages:
            self.resize(pages)

    def rest(self) -> None:
        """Gives back pools that are larger than any one row needs, since the process may want the room."""
        if not self._is_free and self._device.pages * PAGE_SIZE > buckets.holding(self._budget.longest_row):
            self.resize(0)

    def place(self, job: Job, scope: Hashable) -> Match | None:
        """Chooses a job's shard. If that has room for it now, returns the prefix that it finds there."""
        shards, request = range(len(self._pools)), job.answer.request
        company = [sum(row.shard == shard for row in self.rows) for shard in shards]
        job.shard = job.shard if job.stays else min(shards, key=company.__getitem__)
        pool, others = self._pools[job.shard], company[job.shard]
        if others == self._budget.batch_size // len(shards) or pages_for(request.reach) > pool.size:
            return None
        match = pool.match(scope, job.reusable) if job.reuses else Match()
        # A page to spare for each row, or the newcomer would be set aside at once.
        needed = pages_for(request.reach if self.reserves else job.length) + others
        return match if needed - pool.in_use(match) <= pool.available else None

    def admit(self, job: Job, scope: Hashable, match: Match) -> Row:
        job.stays = True
        self.rows.append(row := Row(job, scope, self._device, self._pools[job.shard], match))
        if self.reserves:
            row.grow(job.answer.request.reach)
        return row

    def victim(self, row: Row, tokens: int) -> Row | None:
        """Gives a row the pages for so many more tokens, or else names the row that must leave first."""
        if row.lacks(row.length + tokens) > row.pool.available:
            return next(each for each in reversed(self.rows) if each.pool is row.pool)
        row.grow(row.length + tokens)
        row.slide(tokens)
        return None

    def release(self, row: Row, is_level: bool = False) -> None:
        self.rows.remove(row)
        row.leave(is_level)

    def forget_prefixes(self) -> None:
        for pool in self._pools:
            pool.forget()
