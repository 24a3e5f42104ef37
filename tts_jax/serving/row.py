"""A request while it has pages of the cache."""

from collections.abc import Hashable

import jax
import numpy as np
from jaxtyping import Array, Float

from tts_jax.adapt.learner import Adapter
from tts_jax.core.tree import NO_TOKEN
from tts_jax.models.cache import PAGE_SIZE, SPARE_PAGE, pages_for
from tts_jax.serving.device import Device
from tts_jax.serving.pool import Match, Pool, Prefix
from tts_jax.serving.steps import Rows, Seats, Start
from tts_jax.serving.submission import Job
from tts_jax.serving.windows import Window

# A shorter start that two prompts share is not worth a copy of a recurrent model's state.
_SHORTEST_BRANCH = 64


class Row:
    """It reads its text in a stripe of its own, and then joins a batch.

    Attributes:
        reused: The entries that it found in the cache.
        length: The most tokens that the device can have given it so far.
        unread: How many of those the drafter has yet to read.
        stripe: Its state, while that is not in a batch.
    """

    def __init__(self, job: Job, scope: Hashable, device: Device, pool: Pool, match: Match) -> None:
        """The pool must have room for the job's text."""
        self.job, self.shard, self.pool, self._scope, self._device = job, job.shard, pool, scope, device
        (prefix, length, shares), text = match, job.text
        self.reused = self.length = length
        self.unread = length - min(prefix.drafted, length) if prefix else 0
        self._is_recurrent = bool(device.decoder.target.config.recurrent_layers)
        marks = (job.answer.request.lasting, shares if shares >= length + _SHORTEST_BRANCH else 0)
        self._marks = set(marks) if self._is_recurrent else set()

        matched = list(prefix.pages[: pages_for(length)]) if prefix else []
        self.pages = matched[: length // PAGE_SIZE]
        pool.hold(self.pages)
        source, copy = np.full((2, device.dimensions.shards), SPARE_PAGE, np.int32)
        # Even if the pool gives that page away now, nothing is written to it before it is copied.
        source[job.shard] = matched[-1] if length % PAGE_SIZE else SPARE_PAGE
        window_source = device.in_windows(source)
        self._window = pool.windows and Window(pool.windows, marks=(shares, len(text)))
        self.grow(len(text))
        self.slide(0)
        copy[job.shard] = self.pages[len(matched) - 1] if length % PAGE_SIZE else SPARE_PAGE

        like = prefix.snapshot if prefix and prefix.snapshot else device.blank
        lengths = np.int32(length), np.int32(length - self.unread)
        padded = np.pad(text, (0, device.dimensions.capacity - len(text)))
        start = Start(padded, *lengths, source, copy, (window_source, device.in_windows(copy)))
        self.stripe: Rows | None = device.begin(
            like._replace(adapter=job.adapter or device.blank.adapter), start
        )

    def lacks(self, length: int) -> int:
        """The further pages that it needs to grow so long."""
        return max(pages_for(min(length, self.job.answer.request.reach)) - len(self.pages), 0)

    def grow(self, length: int) -> None:
        if count := self.lacks(length):
            self.pages += self.pool.take(count)

    def slide(self, tokens: int) -> None:
        """Moves its window on, to have room for so many more tokens. It must have their pages."""
        if self._window:
            # The device may be ahead of the host's text, but never behind it once the prompt has been read.
            known = min(self.length, self.job.length)
            self._window.slide(self.pages, max(known - 1, self.reused), self.length + tokens)

    def read(self, adapter: Adapter | bool) -> int:
        """Has the target read one more piece of the text. Returns its tokens."""
        assert self.stripe is not None
        text = self.job.text
        end = min([len(text), *(mark for mark in self._marks if mark > self.length)])
        width = width_for(end - self.length, *self._device.dimensions.widths)
        piece = text[self.length : end][:width]
        self.slide(len(piece))
        self.stripe, hidden = self._device.prefill(self.stripe, self._seats, adapter, piece, width)
        # The last token that a row has is read with the next piece.
        first = max(self.length, self.reused + 1)
        self.length += len(piece)
        self.slide(0)
        self._score(hidden, first)
        self.unread += len(piece) * self._device.lags
        return len(piece)

    def catch_up(self, adapter: Adapter | bool) -> None:
        assert self.stripe is not None
        while self.unread:
            width = width_for(self.unread, *self._device.dimensions.widths)
            self.stripe = self._device.catch_up(self.stripe, self._seats, adapter, width)
            self.unread = max(self.unread - width, 0)

    def offer_prompt(self) -> None:
        """Lets other requests begin with what it has read, if that is the whole text or reaches a mark."""
        if self.length in (self._marks if self._is_recurrent else [len(self.job.text)]):
            assert self.stripe is not None
            self._offer(self.length, self._device.take(self.stripe, 0) if self._is_recurrent else None)

    def leave(self, is_level: bool) -> None:
        """Gives back its pages. `is_level` says that the device's text is no longer than the host's."""
        assert self.stripe is not None
        self.job.adapter = self.stripe.adapter
        if is_level or not self._is_recurrent:
            self._offer(min(self.length, len(self.job.text)), self.stripe if self._is_recurrent else None)
        if self._window:
            self._window.close(self.pages, self.job.length)
        self.pool.release(self.pages)

    def _score(self, hidden: Float[Array, "W H"], first: int) -> None:
        """The first of the `hidden` states predicts the token at `first`."""
        answer = self.job.answer
        if wanted := range(answer.unscored.start, min(answer.unscored.stop, self.length)):
            places = np.arange(first, wanted.stop)
            tokens = np.where(places < wanted.start, NO_TOKEN, answer.request.tokens[places])
            scores = jax.device_get(self._device.score(hidden, tokens))
            logprobs, likeliest = jax.tree.map(lambda x: x[wanted.start - first : len(places)], scores)
            answer.prompt_scores.extend(logprobs.tolist(), likeliest)

    def _offer(self, length: int, snapshot: Rows | None) -> None:
        if length > max(self.reused, 1):
            drafted, snapshot = max(length - 1 - self.unread, 0), snapshot and snapshot._replace(adapter=None)
            self.pool.remember(Prefix(self._scope, self.job.text[:length], self.pages, drafted, snapshot))

    @property
    def _seats(self) -> Seats:
        own = np.arange(self._device.dimensions.shards) == self.shard
        seats = self._device.seats([self.job.answer.request if each else None for each in own])
        return seats._replace(table=self._device.table([self.pages if each else () for each in own]))


def width_for(tokens: int, narrow: int, wide: int) -> int:
    """Of the next pass over so many tokens. A wide one that is mostly padding does not pay."""
    return wide if tokens > max(narrow, wide // 4) else narrow
