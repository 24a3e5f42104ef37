import gc
import shutil
import weakref

import jax
import pytest
import torch
import transformers

import tts_jax
from tests.support import reference, tiny
from tts_jax.api import Engine
from tts_jax.jobs.prompts import Record
from tts_jax.loading import defaults
from tts_jax.options import EngineOptions, GenerationOptions

RAW = {"raw": True, "temperature": 0}
ENDLESS = {**RAW, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(target, drafter):
    return tts_jax.load(target, drafter=drafter, adapt="off", batch_size=1)


def prepared(engine, prompt, **options):
    return engine.prepare([Record(prompt)], GenerationOptions(**options))[0]


def test_a_seed_repeats_and_equal_prompts_differ(engine):
    first, second = ([r.text for r in engine.generate(["hi"] * 4, seed=7, max_tokens=30)] for _ in range(2))
    assert first == second
    assert len(set(first)) == 4
    engine.forget()
    unseeded = engine.generate("hi", max_tokens=30)
    assert engine.generate("hi", max_tokens=30, seed=unseeded.seed).text == unseeded.text
    assert "".join(engine.stream("hi", seed=7, max_tokens=30)) == first[0]


def test_a_new_prompt_seed_temperature_or_cap_compiles_nothing(engine, compilations):
    engine.generate("warm", max_tokens=5)
    compilations.clear()
    result = engine.generate("longer " * 20, seed=3, temperature=0, max_tokens=77, stop="x", ignore_eos=True)
    assert not compilations
    assert result.stats.compile_seconds == 0


@pytest.mark.parametrize("device", ["cpu", "accelerator"])
@pytest.mark.full
def test_batches_stay_right_beside_a_long_row(device, engine, monkeypatch):
    if device == "accelerator":
        monkeypatch.setattr(defaults, "for_device", lambda *facts, sparse: defaults.DeviceDefaults())
    prompts = ["a", "long " * 90, "xyz"]
    results = engine.replace(batch_size=2, adapt="on" if device == "accelerator" else "off").generate(
        prompts, max_tokens=120, **ENDLESS
    )
    for place, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        assert (result.id, len(result.token_ids), result.finish_reason) == (place, 120, "length")
        assert (result.stats.updates > 0) == (device == "accelerator")
        reference.assert_greedy(tiny.model(), list(prompt.encode()), result.token_ids)


def test_a_long_prompt_is_read_right_in_wide_pieces(engine):
    prompt = "".join(map(str, range(330)))
    result = engine.generate(prompt, max_tokens=20, **ENDLESS)
    reference.assert_greedy(tiny.model(), list(prompt.encode()), result.token_ids)


@pytest.mark.parametrize("top_k", [0, 20])
@pytest.mark.full
def test_coupled_text_does_not_depend_on_the_drafter(top_k, engine):
    options = {"temperature": 0.8, "top_k": top_k, "max_tokens": 200, "ignore_eos": True}
    arms = [{"drafter": "none"}, {"drafter": "ngram"}, {"adapt": "off"}, {"adapt": "on", "drafts": 3}]
    engines = [engine.replace(verify="coupled", **arm) for arm in arms]
    plain, *others = (each.generate("hi", seed=0, **options) for each in engines)
    assert len(plain.token_ids) == 200
    assert all(result.token_ids == plain.token_ids for result in others)
    assert others[-1].stats.updates > 0
    assert others[-2].stats.acceptance_length > 1.5
    assert engines[0].generate("hi", seed=1, **options).token_ids != plain.token_ids


def test_a_dropped_engine_frees_its_weights_without_the_collector(target):
    engine = tts_jax.load(target, drafter="none")
    engine.generate("hi", max_tokens=2)
    table = weakref.ref(engine.weights.target["model.embed_tokens.weight"])
    gc.disable()
    try:
        del engine
        assert table() is None
    finally:
        gc.enable()


def test_a_replaced_engine_shares_the_weights_that_it_uses_and_keeps_no_others(target, drafter):
    name, engine = "model.embed_tokens.weight", tts_jax.load(target, drafter=drafter, int8_drafter=False)
    big, small = weakref.ref(engine.weights.target[name]), weakref.ref(engine.weights.drafter[name])
    engine = engine.replace(drafter="ngram")
    assert (small(), engine.weights.target[name] is big()) == (None, True)
    engine = engine.replace(dtype="bfloat16")
    assert big() is None


@pytest.mark.full
def test_memory_stays_flat_across_loads(target, drafter):
    live = []
    for _ in range(3):
        engine = tts_jax.load(target, drafter=drafter, adapt="on")
        engine.generate("hi", max_tokens=20, temperature=0, ignore_eos=True)
        live.append(sum(array.nbytes for array in jax.live_arrays()))
    assert live[2] <= live[1] <= live[0]


def test_the_template_and_its_switches_come_from_the_checkpoint(engine):
    def text(prompt, **options):
        return engine.tokenizer.backend.decode(
            prepared(engine, prompt, **options).tokens.tolist(), skip_special_tokens=False
        )

    assert text("hi") == text([{"role": "user", "content": "hi"}]) == "<s>user:hi\nassistant:"
    assert text("hi", system="be", thinking=False) == "<s>system:be\nuser:hi\nterse assistant:"
    assert text("hi", raw=True) == "hi"


def test_defaults_come_from_the_checkpoint(engine, target, tmp_path):
    assert prepared(engine, "hi").terms.sampling == defaults.SAMPLING
    folder = shutil.copytree(target, tmp_path / "model")
    tiny.edit_json(
        folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.95, eos_token_id=[7, 8]
    )
    (folder / "chat_template.jinja").unlink()
    request = prepared(tts_jax.load(folder), "hi", top_k=0)
    assert request.terms.sampling == {**defaults.SAMPLING, "temperature": 0.6, "top_p": 0.95}
    assert (request.terms.end_tokens, request.tokens.tolist()) == ([7, 8, tiny.END], list(b"hi"))


def test_a_generation_config_is_obeyed(target, tmp_path):
    folder, banned = shutil.copytree(target, tmp_path / "model"), [x for x in range(256) if x not in b"abc"]
    config = {"suppress_tokens": banned, "stop_strings": "c", "max_new_tokens": 30, "num_beams": 1}
    tiny.edit_json(folder / "generation_config.json", **config)
    engine = tts_jax.load(folder, drafter="none")
    endless, stopped = (engine.generate("hi", temperature=9, seed=0, ignore_eos=x) for x in (True, False))
    assert (len(endless.text), set(endless.text)) == (30, set("abc"))
    assert (stopped.text, stopped.finish_reason) == (endless.text.partition("c")[0], "stop")
    assert prepared(engine, "hi", max_tokens=40).max_tokens == 40


def test_a_generation_config_that_cannot_be_obeyed_is_refused_by_name(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", max_length=50, bad_words_ids=[])
    assert prepared(Engine(EngineOptions(model=folder)), "hi", raw=True).max_tokens == 48
    tiny.edit_json(folder / "generation_config.json", no_repeat_ngram_size=3, forced_eos_token_id=0)
    with pytest.raises(tts_jax.CheckpointError, match="no_repeat_ngram_size, forced_eos_token_id"):
        tts_jax.load(folder)
    lenient = Engine(EngineOptions(model=folder, generation_config="sampling"))
    assert prepared(lenient, "hi", raw=True).max_tokens == 2046


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (" \n", {}, "empty"),
        (["fine", ""], {}, "prompt 1: the prompt is empty"),
        ([{"role": "user"}], {}, "role and content"),
        (5, {}, "a prompt is text"),
        ("\udc80", {}, "UTF-8"),
        ("a" * 10**6, {}, "characters"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"stop": ""}, "stop"),
        ("hi", {"temprature": 1}, "unknown option 'temprature'"),
    ],
    ids=range(10),
)
def test_bad_input_is_named(prompt, options, cause, engine):
    with pytest.raises(tts_jax.InputError, match=cause):
        engine.generate(prompt, **options)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A target that recites the alphabet after ">", and ends its turn after "f"."""
    script = [*b">abcdef", tiny.END_OF_TURN, *b"ghijklmnopqrstuvwxyz"]
    built = tiny.reciting(script, max_position_embeddings=128, eos_token_id=[tiny.END, tiny.END_OF_TURN])
    folder = tiny.save(built, tmp_path_factory.mktemp("reciter"))
    return tts_jax.load(folder, drafter=folder, draft_length=8)


def test_an_end_token_in_the_middle_of_a_block(reciter):
    result = reciter.generate(">", logprobs=True, **RAW)
    assert (result.text, result.finish_reason, result.stats.rounds) == ("abcdef", "stop", 1)
    assert result.token_ids == [*b"abcdef", tiny.END_OF_TURN]
    assert len(result.logprobs) == 7
    assert "".join(reciter.stream(">", **RAW)) == "abcdef"


def test_a_stop_string_may_be_a_special_token(reciter):
    result = reciter.generate(">", stop="<eot>", **ENDLESS)
    assert (result.text, result.token_ids[-1], result.finish_reason) == ("abcdef", tiny.END_OF_TURN, "stop")


def test_a_rejected_end_token_ends_nothing(reciter, tmp_path):
    hasty = tiny.save(tiny.reciting([*b">ab", tiny.END]), tmp_path)
    assert reciter.replace(drafter=hasty).generate(">", **RAW).text == "abcdef"


@pytest.mark.parametrize("cap", [1, 2, 8, 9, 10])
def test_a_cap_is_exact(cap, reciter):
    result = reciter.generate("g", max_tokens=cap, **RAW)
    assert (result.text, result.finish_reason) == ("hijklmnopq"[:cap], "length")
    assert (result.stats.tokens, len(result.token_ids), result.stats.rounds) == (cap, cap, 1 + (cap > 9))


@pytest.mark.parametrize(
    ("stop", "cap", "text", "ids", "reason"),
    [
        ("jk", 6, "hi", b"hijk", "stop"),
        ("lm", 3, "hij", b"hij", "length"),
        ("jk", 3, "hij", b"hij", "length"),
        (["z", "opqr"], 20, "hijklmn", b"hijklmnopqr", "stop"),
    ],
)
def test_the_earlier_of_a_stop_string_and_the_cap_wins(stop, cap, text, ids, reason, reciter):
    result = reciter.generate("g", stop=stop, max_tokens=cap, **RAW)
    assert (result.text, bytes(result.token_ids), result.finish_reason) == (text, ids, reason)
    assert "".join(reciter.stream("g", stop=stop, max_tokens=cap, **RAW)) == text


def test_the_end_of_the_context(reciter):
    result = reciter.generate("g" * 124, **RAW)
    assert (result.text, result.finish_reason) == ("hijk", "length")
    with pytest.raises(tts_jax.InputError, match=r"129 tokens.* 128"):
        reciter.generate("g" * 129, **RAW)


@pytest.mark.parametrize("rows", [(272, 256), pytest.param((256, 272), marks=pytest.mark.full)])
@pytest.mark.full
def test_embedding_tables_of_different_sizes(rows, tmp_path):
    models = [tiny.model(vocab_size=size) for size in rows]
    target, drafter = (
        tiny.save(built, tmp_path / str(size)) for built, size in zip(models, rows, strict=True)
    )
    result = tts_jax.load(target, drafter=drafter, adapt="on").generate("hi", max_tokens=150, **ENDLESS)
    reference.assert_greedy(models[0], list(b"hi"), result.token_ids)
    assert (max(result.token_ids) >= 256) == (rows[0] == 272)
    assert result.stats.updates == -(-result.stats.rounds // 5)


def test_nan_from_the_target_is_an_error(tmp_path):
    built = tiny.model()
    built.lm_head.weight[5] = torch.nan
    with pytest.raises(tts_jax.NumericalError):
        tts_jax.load(tiny.save(built, tmp_path)).generate("hi")


@pytest.mark.real
@pytest.mark.parametrize(
    ("dtype", "near_tie"), [pytest.param("float32", 1e-3, marks=pytest.mark.full), ("bfloat16", 0.125)]
)
def test_a_real_pair_says_what_transformers_says(dtype, near_tie):
    name, messages = (
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        [{"role": "user", "content": "Count to ten in Chinese."}],
    )
    engine = tts_jax.load(name, drafter="HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    result = engine.generate(messages, temperature=0, max_tokens=40)

    words = transformers.AutoTokenizer.from_pretrained(name)
    prompt = words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    built = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    reference.assert_greedy(built, prompt, result.token_ids, near_tie)
    assert result.text == words.decode(result.token_ids, skip_special_tokens=True).rstrip("\ufffd")
    assert result.stats.acceptance_length > 1.5
