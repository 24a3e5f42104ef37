"""The cache's memory follows the tokens that are held."""

import pytest

import tts_jax
from benchmarks import shapes
from tests.support import tiny
from tests.support.serving import GREEDY, assert_greedy, finish, submit
from tts_jax.bench import stand_ins
from tts_jax.jobs.prompts import Record
from tts_jax.loading import defaults
from tts_jax.loading.footprint import Budget
from tts_jax.loading.pair import Pair
from tts_jax.options import EngineOptions, GenerationOptions, MeshShape

SHAPE = {"drafts": 1, "draft_length": 3, "adapt": "off", "batch_size": 4}


@pytest.fixture
def small_pool(monkeypatch):
    monkeypatch.setattr(Budget, "pool_tokens", 256)


@pytest.mark.parametrize(
    "kind",
    [
        "runs ahead",
        "recurrent",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("cpu", "gbv", "request")),
    ],
)
def test_requests_wait_or_are_set_aside_and_none_fails(
    kind, target, drafter, hybrid, small_pool, monkeypatch
):
    if kind == "runs ahead":
        device = defaults.DeviceDefaults(prefill_chunk=64)
        monkeypatch.setattr(defaults, "for_device", lambda *_, **__: device)
    models = {"model": hybrid.folder, "drafter": "none"} if kind == "recurrent" else {"model": target}
    own = {"gbv": {"verify": "gbv"}, "request": {"adapt": "on", "adapt_scope": "request"}}.get(kind, {})
    engine = tts_jax.load(**{"drafter": drafter} | models | SHAPE | own)
    prompts = ["a" * 40, "b", "a" * 35 + "c", "d" * 100, "e", "b"]
    results = engine.generate(prompts, raw=True, max_tokens=150, presence_penalty=0, **GREEDY)
    assert [len(result.token_ids) for result in results] == [150] * 6
    assert_greedy(prompts, results, hybrid.built if kind == "recurrent" else None)
    assert (engine.scheduler.totals.preemptions > 0) == (kind != "gbv")
    assert engine.scheduler.occupancy == (0, 0, 0)


def test_a_row_that_was_set_aside_keeps_its_penalty_its_cap_and_its_noise(target, small_pool):
    engine, options = tts_jax.load(target, drafter="none", batch_size=4), {"presence_penalty": 2, "seed": 1}
    asked = {"coupled": True, "temperature": 1, "max_tokens": 120, **options}
    (alone,) = finish(engine, submit(engine, "hello", **asked))
    crowd = [submit(engine, "hello", **asked) for _ in range(4)]
    assert [finish(engine, each)[0].token_ids for each in crowd] == [alone.token_ids] * 4
    assert engine.scheduler.totals.preemptions > 0


def test_a_cap_that_was_given_is_refused_and_the_default_one_gives_way(target, small_pool):
    engine = tts_jax.load(target, drafter="none")
    with pytest.raises(tts_jax.DeviceMemoryError, match=r"2001 tokens need more than the 256"):
        engine.generate("a", raw=True, max_tokens=2000)
    assert engine.prepare([Record("a")], GenerationOptions(raw=True))[0].max_tokens == 255


def test_a_row_that_the_device_could_not_hold_is_refused_with_remedies(target, monkeypatch):
    memory = tts_jax.load(target, drafter="none").budget.footprint(1, 1024).total
    monkeypatch.setattr("tts_jax.loading.hardware.memory_bytes", lambda devices: memory)
    with pytest.raises(tts_jax.DeviceMemoryError, match=r"1 × 2001 tokens.*answer of 1024 tokens"):
        tts_jax.load(target, drafter="none").generate("a", raw=True, max_tokens=2000)


def test_qwen3_8b_on_80_gb_has_32_rows_under_the_default_cap(tmp_path):
    target = stand_ins.describe(tmp_path / "target", shapes.QWEN3_8B)
    drafter = stand_ins.describe(tmp_path / "drafter", shapes.dflash_for(shapes.QWEN3_8B))
    pair = Pair(EngineOptions(model=target, drafter=drafter), {}, on_cpu=False, fetches=False)
    budget = Budget(pair, MeshShape(), int(0.9 * 80e9))
    assert (budget.batch_size, budget.longest_row) == (32, 40_960)
    assert budget.pool_tokens > 32 * 8192
    assert budget.footprint(1, budget.pool_tokens).total < budget.memory


def test_rows_that_could_not_all_reach_their_caps_run_together(target, small_pool):
    engine = tts_jax.load(target, drafter="none", batch_size=4)
    submission = submit(engine, *"abcd")
    engine.scheduler.step()
    assert engine.scheduler.occupancy == (4, 0, 0.5)
    engine.scheduler.cancel(submission)


@pytest.mark.full
def test_an_accelerator_takes_the_pool_that_a_call_needs_and_gives_a_large_one_back(tmp_path, monkeypatch):
    monkeypatch.setattr("tts_jax.loading.hardware.on_cpu", lambda: False)
    monkeypatch.setattr("tts_jax.loading.hardware.has_bfloat16", lambda: False)
    folder = tiny.save(tiny.model(max_position_embeddings=8192), tmp_path)
    engine, pages = tts_jax.load(folder, drafter="none", batch_size=4), []
    for prompts in ("a", "bcde"):
        submission = submit(engine, *prompts)
        engine.scheduler.step()
        pages.append(engine.scheduler.device.pages)
        engine.scheduler.cancel(submission)
        engine.scheduler.step()
        pages.append(engine.scheduler.device.pages)
    assert pages == [256, 256, 1024, 0]
