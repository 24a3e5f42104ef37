"""Engines whose tensors come from the caller, at the start or later."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import tts_jax
from tests.support import reference, tiny
from tts_jax.jobs.prompts import Record
from tts_jax.ops import Quantised
from tts_jax.options import GenerationOptions

PROMPT = "Once upon a time there was a prompt that filled a page"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "raw": True}
FIXED = {"drafts": 1, "draft_length": 2, "batch_size": 1}


def assert_follows(built, result):
    reference.assert_greedy(built, list(PROMPT.encode()), result.token_ids)


def assert_same(ours, theirs):
    def check(one, other):
        assert one.dtype == other.dtype
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)
        if one.dtype == np.int8:
            # XLA and NumPy round a value that lies halfway between two steps differently.
            apart = np.abs(np.int32(one) - np.int32(other))
            assert (apart.max() <= 1, apart.mean() < 0.01) == (True, True)
        else:
            np.testing.assert_allclose(np.float32(one), np.float32(other), rtol=1e-6)

    jax.tree.map(check, dict(ours), dict(theirs))


def test_new_tensors_compile_nothing_and_leave_no_trace_of_the_old(compilations):
    first, second = tiny.model(), tiny.model(seed=5)
    model, tensors = reference.in_memory(first)
    engine = tts_jax.load((model, tensors), tokenizer=tiny.tokenizer(), drafter="none", batch_size=1)
    assert_follows(first, engine.generate(PROMPT, **GREEDY))
    assert engine.generate(PROMPT, **GREEDY).stats.cached_tokens > 32

    old, newer = weakref.ref(engine.weights.target["model.norm.weight"]), reference.in_memory(second)[1]
    del tensors
    compilations.clear()
    engine.update_weights(newer)
    result = engine.generate(PROMPT, **GREEDY)
    assert (compilations, result.stats.cached_tokens) == ([], 0)
    assert_follows(second, result)
    gc.collect()
    assert old() is None


@pytest.mark.full
def test_the_drafter_keeps_what_it_learned_and_a_running_answer_goes_on(target, drafter, compilations):
    engine, second = tts_jax.load(target, drafter=drafter, adapt="on", stride=2, **FIXED), tiny.model(seed=5)
    before = engine.generate(PROMPT, **GREEDY, seed=0)
    engine.generate(PROMPT, **GREEDY)
    learned = jax.device_get(engine.scheduler.shared.adapter.parameters)
    newer = reference.in_memory(second)[1]
    compilations.clear()
    engine.update_weights(newer)
    jax.tree.map(np.testing.assert_array_equal, engine.scheduler.shared.adapter.parameters, learned)
    after = engine.generate(PROMPT, **GREEDY, seed=0)
    assert_follows(second, after)
    assert (before.settings["model"], after.settings["model"]) == (str(target), f"{target} (in memory)")
    assert compilations == []

    requests = engine.prepare([Record(PROMPT)], GenerationOptions(**GREEDY))
    running = engine.scheduler.submit(requests)
    for _ in range(3):
        engine.scheduler.step()
    (row,) = engine.scheduler.shared.rows
    begun = [*row.job.answer.token_ids]
    engine.update_weights(reference.in_memory(tiny.model())[1])
    for _ in engine.scheduler.follow(running):
        pass
    whole = row.job.answer.token_ids
    assert 0 < len(begun) < len(whole)
    assert begun == after.token_ids[: len(begun)]
    reference.assert_greedy(tiny.model(), [*PROMPT.encode(), *begun], whole[len(begun) :])


def test_replace_keeps_the_latest_tensors_and_other_engines_keep_theirs(target):
    engine = tts_jax.load(target, drafter=target, adapt="off", int8_drafter=False)
    sibling, original = engine.replace(drafter="none"), engine.weights.target
    model, newer = reference.in_memory(tiny.model(seed=5))
    engine.update_weights(newer)
    later = engine.replace(drafts=2)
    assert_same(later.weights.target, newer)
    assert_same(later.weights.drafter, original)
    assert_same(sibling.weights.target, original)
    assert_same(sibling.replace(model=(model, newer)).weights.target, newer)
    assert_same(later.replace(model=target).weights.target, original)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        pytest.param(
            {"dtype": "bfloat16", "quantize": "int8", "mesh": "tensor=4,data=2"}, marks=pytest.mark.full
        ),
    ],
)
def test_masters_take_the_form_that_files_would(options, target, request):
    if "mesh" in options:
        request.getfixturevalue("eight_devices")
    expected = tts_jax.load(target, drafter="none", **options).weights.target
    model, masters = tts_jax.load_model(target, jnp.float32)
    engine = tts_jax.load((model, jax.device_get(masters)), tokenizer=target, drafter="none", **options)
    assert_same(engine.weights.target, expected)
    engine.update_weights(masters)
    assert_same(engine.weights.target, expected)


@pytest.mark.full
def test_an_engine_on_a_mesh_runs_new_tensors_with_its_old_programs(target, eight_devices, compilations):
    engine, second = tts_jax.load(target, drafter="none", mesh="tensor=4,data=2"), tiny.model(seed=5)
    engine.generate(PROMPT, **GREEDY)
    engine.update_weights(reference.in_memory(second)[1])
    compilations.clear()
    assert_follows(second, engine.generate(PROMPT, **GREEDY))
    assert compilations == []


@pytest.mark.full
def test_an_mtp_head_stays_and_reads_the_new_target(hybrid):
    engine = tts_jax.load(hybrid.folder, drafter="mtp", dtype="float32", adapt="off", **FIXED)
    engine.update_weights(newer := engine.decoder.target.random_tensors(jax.random.key(1)))
    tokens = engine.generate(PROMPT, **GREEDY).token_ids
    logits = engine.decoder.target.logits(newer, [[*PROMPT.encode(), *tokens]])
    assert tokens == logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist()
    assert engine.replace(drafts=2).decoder.drafter == engine.decoder.drafter


def test_tensors_that_do_not_suit_are_refused_and_change_nothing(tmp_path):
    built = tiny.model(tie_word_embeddings=True)
    engine = tts_jax.load(tiny.save(built, tmp_path), drafter="none")
    tensors, table = engine.weights.target, engine.weights.target["model.embed_tokens.weight"]
    int8 = Quantised.of(np.asarray(table))
    for given, cause in [
        (built.state_dict(), "array of JAX or NumPy, not Tensor"),
        ({name: x.numpy() for name, x in built.state_dict().items()}, "model.arrange"),
        ([table], "dictionary"),
        ({**tensors, "model.norm.weight": np.ones(3)}, "has shape"),
        ({name: x for name, x in tensors.items() if x is not table}, "missing tensor"),
        ({**tensors, "lm_head.weight": table}, "tied"),
        ({**tensors, "model.embed_tokens.weight": int8}, "in int8"),
    ]:
        with pytest.raises(tts_jax.Error, match=cause):
            engine.update_weights(given)
    assert (engine.weights.target is tensors, engine.options.model) == (True, str(tmp_path))
    pair = engine.decoder.target, tensors
    for model, options, cause in [
        (pair, {}, "needs tokenizer="),
        (tmp_path, {"tokenizer": tmp_path}, "goes with a model in memory"),
        (pair[0], {"tokenizer": tmp_path}, "its tensors as a pair"),
        (pair, {"tokenizer": tmp_path, "drafter": "mtp"}, "no MTP head"),
    ]:
        with pytest.raises(tts_jax.Error, match=cause):
            tts_jax.load(model, **options)


@pytest.mark.parametrize("like", ["target", pytest.param("hybrid", marks=pytest.mark.full)])
def test_a_saved_model_is_read_back_by_us_and_by_transformers(like, tmp_path, request):
    like = getattr(fixture := request.getfixturevalue(like), "folder", fixture)
    model, tensors = tts_jax.load_model(like, jnp.float32)
    tensors = {name: 0.9 * x for name, x in jax.device_get(tensors).items()}
    tts_jax.save_model(tmp_path / "saved", tensors, like=like)
    assert_same(tts_jax.load(tmp_path / "saved", drafter="none").weights.target, jax.device_put(tensors))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    expected = reference.logits(theirs, [1, 2, 3])
    np.testing.assert_allclose(model.logits(tensors, [[1, 2, 3]])[0], expected, atol=2e-4)
    with pytest.raises(tts_jax.InputError, match="exists already"):
        tts_jax.save_model(tmp_path / "saved", tensors, like=like)
