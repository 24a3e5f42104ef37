"""The pool's bookkeeping, against a simulated cache that records what is written to each slot."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tts_jax.models.cache import PAGE_SIZE, SPARE_PAGE, pages_for
from tts_jax.serving.pool import Pool, Prefix

TEXTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70)), min_size=1, max_size=3).map(
    lambda runs: np.concatenate([np.full(length, token, np.int32) for token, length in runs])
)
MOVES = st.lists(st.tuples(st.sampled_from("ab"), TEXTS) | st.integers(0, 9), max_size=40)


@settings(max_examples=150)
@given(MOVES, st.integers(7, 20), st.sampled_from([64, 10**6]))
def test_rows_read_only_their_own_text_and_no_page_is_lost(moves, size, remembered):
    pool, slots, rows = Pool(size, remembered, most_snapshots=2), {}, []

    def places(pages, count):
        return [(pages[place // PAGE_SIZE], place % PAGE_SIZE) for place in range(count)]

    def entries(scope, text):
        return [(scope, text[: place + 1].tobytes()) for place in range(len(text) - 1)]

    for move in moves:
        if isinstance(move, int):
            if rows:
                pool.release(rows.pop(move % len(rows))[2])
            continue
        scope, text = move
        match = pool.match(scope, text)
        if pages_for(len(text)) - pool.in_use(match) > pool.available:
            continue
        found = [slots[each] for each in places(match.prefix.pages, match.length)] if match.prefix else []
        assert found == entries(scope, text)[: match.length]
        pool.hold(pages := list(match.prefix.pages[: match.length // PAGE_SIZE]) if match.prefix else [])
        shared = len(pages) * PAGE_SIZE
        pages += pool.take(pages_for(len(text)) - len(pages))
        slots.update(zip(places(pages, len(text) - 1)[shared:], entries(scope, text)[shared:], strict=True))
        rows.append((scope, text, pages))
        if len(text) > 1:
            pool.remember(Prefix(scope, text, pages, drafted=0))
        for scope, text, pages in rows:
            assert SPARE_PAGE not in pages
            assert [slots[each] for each in places(pages, len(text) - 1)] == entries(scope, text)

    for *_, pages in rows:
        pool.release(pages)
    assert sorted(pool.take(size)) == list(range(1, size + 1))


def remembering(pool, text, snapshot=None):
    pool.remember(Prefix("", text, pages := pool.take(pages_for(len(text))), 0, snapshot))
    pool.release(pages)


def test_the_oldest_prefix_gives_up_its_end_first():
    pool, (old, new) = Pool(8, 10**6, 2), np.arange(256, dtype=np.int32).reshape(2, -1)
    for text in (old, new):
        remembering(pool, text)
    pool.take(1)
    assert [pool.match("", np.pad(text, (0, 1))).length for text in (old, new)] == [96, 127]


def test_idle_pages_are_bounded_but_the_latest_text_stays():
    pool, texts = Pool(100, 64, 2), np.arange(600, dtype=np.int32).reshape(3, -1)
    for text in texts:
        remembering(pool, text)
    assert [pool.match("", text).length for text in texts] == [0, 0, 198]


def test_a_snapshot_serves_only_a_text_that_has_all_of_it():
    pool, text = Pool(8, 10**6, 2), np.arange(100, dtype=np.int32)
    remembering(pool, text[:50], snapshot="state")
    assert [pool.match("", each)[1:] for each in (text, np.delete(text, 49))] == [(49, 50), (0, 49)]
