"""Sliding-window layers keep only their window, and every answer is still that of transformers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import GREEDY, assert_greedy, rendered
from tts_jax.bench import stand_ins
from tts_jax.loading import defaults, hardware
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.models.cache import PAGE_SIZE, SPARE_PAGE, WindowPages, pages_for
from tts_jax.options import EngineOptions, MeshShape
from tts_jax.serving.pool import Pool, Prefix
from tts_jax.serving.windows import Window, Windows

full = pytest.mark.full

WINDOW = 40
LONG = str(stand_ins.prompts([900])[0].prompt)
ASKED = {"raw": True, "max_tokens": 70, **GREEDY}

TEXTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 120)), min_size=1, max_size=3).map(
    lambda runs: np.concatenate([np.full(length, token, np.int32) for token, length in runs])
)


@settings(max_examples=60)
@given(st.lists(TEXTS | st.integers(0, 1), max_size=60), st.sampled_from([1, 32, 33, 70]), st.booleans())
def test_a_row_sees_its_own_window_in_the_fewest_pages(moves, window, keeps_idle):
    """Against a simulated cache. A text starts a row, and a number has that row read a piece, or end."""
    piece, table, slots, rows = 50, np.zeros(31, np.int32), {}, []
    windows = Windows(window, table, 2 * (pages_for(window + piece) + 1), 10**6 * keeps_idle)
    pool = Pool(30, 10**6, 2, windows)

    def slot(pages, place):
        assert table[pages[place // PAGE_SIZE]] != SPARE_PAGE
        return table[pages[place // PAGE_SIZE]], place % PAGE_SIZE

    for move in moves:
        if not isinstance(move, int) and len(rows) < 2:
            prefix, length, shares = pool.match("", move)
            matched, whole = prefix.pages if prefix else [], length // PAGE_SIZE
            copied = {place: slots[slot(matched, place)] for place in range(whole * PAGE_SIZE, length)}
            pool.hold(matched[:whole])
            pages = [*matched[:whole], *pool.take(pages_for(len(move)) - whole)]
            (own := Window(windows, [shares])).slide(pages, length, length)
            slots |= {slot(pages, place): entry for place, entry in copied.items()}
            rows.append((move, pages, own, length))
        elif isinstance(move, int) and rows:
            text, pages, own, length = rows.pop(move % len(rows))
            if places := range(length, min(length + piece, len(text) - 1)):
                own.slide(pages, length, places.stop)
                slots |= {slot(pages, place): text[: place + 1].tobytes() for place in places}
                rows.append((text, pages, own, places.stop))
            else:
                pool.remember(Prefix("", text, pages, drafted=0))
                own.close(pages, len(text))
                pool.release(pages)
        for text, pages, _, length in rows:
            for place in range(max(length + 1 - window, 0), length):
                assert slots[slot(pages, place)] == text[: place + 1].tobytes()


def load(folder, family="gemma3_text", drafts_itself=False, **options):
    """Untied, a random model does not just repeat its last token."""
    sizes = {"sliding_window": WINDOW, "tie_word_embeddings": False}
    tiny.save(built := tiny.model(family, **sizes), folder / "target")
    drafter = tiny.save(tiny.model(family, **sizes, noise=0.05), folder / "drafter")
    shape = {"drafter": drafter, "drafts": 2, "draft_length": 3} if drafts_itself else {"drafter": "none"}
    return built, tts_jax.load(folder / "target", **{"batch_size": 1, "adapt": "off"} | shape | options)


def window_tokens(engine):
    layers = engine.scheduler.device._pools.cache.layers
    return max(each.keys.shape[2] * PAGE_SIZE for each in layers if isinstance(each, WindowPages))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return load(tmp_path_factory.mktemp("gemma"))


def test_a_text_is_longer_than_the_pool_of_windows_and_its_prefixes_are_reused(gemma):
    built, engine = gemma
    prompts = [LONG + "a", LONG + "bc", LONG[:100] + "d", LONG[:100] + "e"]
    results = [engine.generate(each, **ASKED) for each in prompts]
    assert_greedy(prompts, results, built)
    assert window_tokens(engine) < len(LONG)
    # The window before the third prompt's end is gone, so it is read again, and then it is kept.
    assert [each.stats.cached_tokens for each in results] == [0, 899, 0, 99]


def test_a_chat_goes_on_from_its_prompt_after_an_answer_that_filled_the_pool(gemma):
    """The history has another answer than the model's, as when a template drops the reasoning."""
    built, engine = gemma
    first = [{"role": "user", "content": LONG[200:400]}]
    engine.generate(first, max_tokens=700, **GREEDY)
    later = [*first, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
    result = engine.generate(later, max_tokens=20, **GREEDY)
    reference.assert_greedy(built, rendered(LONG[200:400], "Yes", "Why?"), result.token_ids)
    assert result.stats.cached_tokens >= len(rendered(LONG[200:400])) - 1


@full
def test_scores_across_the_window(gemma):
    built, engine = gemma
    tokens = list(LONG.encode())
    expected = torch.tensor(reference.logits(built, tokens)).log_softmax(-1)[np.arange(899), tokens[1:]]
    for cut in (300, 850):
        (scores,) = engine.score([LONG[:cut]], [LONG[cut:]], raw=True)
        np.testing.assert_allclose(scores, expected[cut - 1 :], atol=1e-3)


@full
@pytest.mark.parametrize(
    ("family", "kind"), [("gpt_oss", "runs ahead"), ("mistral", "gbv"), ("gemma3_text", "mesh")]
)
def test_trees_in_a_batch_whose_rows_wait_or_are_set_aside(family, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "pool_tokens", 1024)
    options = {"gbv": {"verify": "gbv", "drafts": 1}, "mesh": {"mesh": "data=2", "batch_size": 4}}
    if kind == "runs ahead":
        device = defaults.DeviceDefaults(prefill_chunk=64)
        monkeypatch.setattr(defaults, "for_device", lambda *_, **__: device)
    if kind == "mesh":
        monkeypatch.setattr(hardware, "device_count", lambda: 2)
    built, engine = load(tmp_path, family, kind != "mesh", **{"batch_size": 2} | options.get(kind, {}))
    prompts = [LONG[:450], LONG[50:480], LONG[1:440], LONG[2:430], LONG[2:420] + "a", "b"]
    results = engine.generate(prompts, **ASKED | {"max_tokens": 150})
    assert_greedy(prompts, results, built)
    assert kind == "mesh" or all(each.stats.acceptance_length > 1.2 for each in results)
    assert (engine.scheduler.totals.preemptions > 0) == (kind != "gbv")
    assert window_tokens(engine) < 900


GEMMA_27B = {
    **{
        "model_type": "gemma3_text",
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_hidden_layers": 62,
    },
    **{"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024},
}


def test_the_plan_counts_only_the_windows(tmp_path):
    options = EngineOptions(model=stand_ins.describe(tmp_path, GEMMA_27B), drafter="none", batch_size=4)
    budget = Budget(Pair(options, {}, on_cpu=False, fetches=False), MeshShape(), int(0.9 * 80e9))
    entry, context = 2 * 16 * 128 * 2, 131_072
    longer, shorter = (budget.footprint(1, tokens).cache for tokens in (context, 8192))
    assert longer - shorter == pytest.approx(10 * entry * (context - 8192), rel=1e-4)
    assert budget.footprint(1, 512).cache == pytest.approx(62 * entry * 512, rel=1e-4)
    assert budget.bytes_per_token(context) - budget.bytes_per_token(1024) == pytest.approx(
        10 * entry * (context - 1024), rel=1e-4
    )
    pages = budget.pool_tokens // PAGE_SIZE
    cache = (10 * pages + 52 * budget.window_pages(pages)) * PAGE_SIZE * entry
    needed = budget.footprint(4, context)._replace(cache=cache).total
    assert 0.97 * budget.memory < needed <= budget.memory
    assert budget.longest_row > 100_000
