"""Continuous batching, conversations, and admission against memory."""

import jax
import pytest

import tts_jax
from tests.support import reference, tiny
from tts_jax.api import Engine
from tts_jax.jobs.prompts import Record
from tts_jax.loading import buckets, hardware
from tts_jax.options import EngineOptions, GenerationOptions
from tts_jax.serving import entry_points
from tts_jax.serving.programs import Programs

GREEDY = {"temperature": 0, "ignore_eos": True}


def run(engine, records, **options):
    """The results in the order in which they ended, and as they were yielded."""
    ended = []
    events = engine.begin().answer(
        engine.prepare(records, GenerationOptions(**GREEDY, **options)), ended.append
    )
    return ended, [event for event in events if isinstance(event, tts_jax.Result)]


def rendered(*turns):
    lines = [
        f"{role}:{text}\n" for role, text in zip(["user", "assistant"] * len(turns), turns, strict=False)
    ]
    return [tiny.START, *"".join([*lines, "assistant:"]).encode()]


@pytest.fixture
def calls(monkeypatch):
    """The calls that are run."""
    seen, call = [], Programs.run
    monkeypatch.setattr(Programs, "run", lambda self, each: seen.append(each) or call(self, each))
    return seen


def tokens_read(calls):
    count = sum(arguments[-1].length for function, arguments, _ in calls if function is entry_points.prefill)
    calls.clear()
    return count


@pytest.fixture(scope="module")
def engine(target, drafter):
    options = {"adapt": "on", "adapt_scope": "request", "learning_rate": 1e-2, "stride": 1}
    return tts_jax.load(target, drafter=drafter, drafts=1, draft_length=3, batch_size=2, **options)


@pytest.mark.full
def test_a_long_answer_holds_up_no_other_and_a_refill_compiles_nothing(engine, compilations):
    prompts = ["long", "abc", "abd", "x" * 70, "abc", "b"]
    records = [Record(text, options={"max_tokens": 200 if text == "long" else 9}) for text in prompts]
    run(engine, records[1:4], raw=True)
    compilations.clear()
    ended, results = run(engine, records, raw=True)
    assert not compilations
    assert [result.place for result in ended] == [1, 2, 3, 4, 5, 0]
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(tiny.model(), list(prompt.encode()), result.token_ids)


def test_each_request_learns_from_a_fresh_adapter(engine):
    """A prompt of one token has no prefix to reuse, whose other rounding the training would magnify."""
    results = run(engine, [Record("a")] * 5, raw=True, max_tokens=120)[1]
    assert len({result.stats.rounds for result in results}) == 1
    frozen = engine.replace(adapt="off").generate("a", raw=True, max_tokens=120, **GREEDY)
    assert frozen.stats.rounds != results[0].stats.rounds


def test_turns_are_answered_in_order_until_the_context_is_full(engine):
    records = [Record("a", later_turns=("b", "c")), Record("z"), Record("y", later_turns=("x",))]
    results = run(engine, records, max_tokens=6)[1]
    assert [(each.place, each.turn) for each in results] == [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (2, 1)]
    prompt = rendered("a", results[0].text, "b", results[1].text, "c")
    reference.assert_greedy(tiny.model(), prompt, results[2].token_ids)

    first, full = run(engine, [Record("a", later_turns=("b" * 2005,))] * 2, max_tokens=40)[1][:2]
    assert (len(first.token_ids), full.token_ids, full.finish_reason) == (40, [], "error")
    assert "no room" in full.to_dict()["error"]
    assert "error" not in first.to_dict()
    with pytest.raises(tts_jax.InputError, match="turn 2 is empty"):
        run(engine, [Record("a", later_turns=(" ",))])


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_chat_reads_each_turn_once(recurrent, target, drafter, hybrid, calls):
    """These answers are not UTF-8, so the template changes them, as it does a thinking model's."""
    built, models = (
        (hybrid.built, [hybrid.folder, "none"]) if recurrent else (tiny.model(), [target, drafter])
    )
    chat = tts_jax.load(models[0], drafter=models[1], adapt="off").chat(max_tokens=12, **GREEDY)
    turns = []
    for text in ["one " * 20, "two", "three", "four"]:
        if text == "three":
            next(chat.stream("abandoned"))
            with pytest.raises(tts_jax.InputError, match="empty"):
                chat.send("")
            calls.clear()
        result = chat.send(text)
        reference.assert_greedy(built, rendered(*turns, text), result.token_ids)
        unread = len(rendered(*turns[-2:], text)) - (
            len(rendered(turns[-2])) - len("assistant:") if turns else 0
        )
        assert tokens_read(calls) <= unread or (recurrent and text == "three")
        turns += [text, result.text]
    assert [message["content"] for message in chat.messages] == turns


def test_a_drafter_is_as_good_after_a_reused_prefix(target):
    engine = tts_jax.load(target, drafter=target, drafts=1, draft_length=3, adapt="off", batch_size=1)
    results = engine.generate(
        ["abcdef", "abcxyz", "abc", "a" * 65, "a" * 129], raw=True, max_tokens=12, **GREEDY
    )
    assert [result.stats.rounds for result in results] == [3] * 5


def test_requests_wait_for_the_memory_that_they_may_need(target, monkeypatch, calls):
    budget = tts_jax.load(target, drafter="none").budget
    monkeypatch.setattr(hardware, "memory_bytes", lambda devices: budget.footprint(2, 256).total)
    engine = tts_jax.load(target, drafter="none", batch_size=4)
    records = [Record("a", options={"max_tokens": cap}) for cap in (5, 6, 7)]
    assert [len(result.token_ids) for result in run(engine, records)[1]] == [5, 6, 7]
    assert [static["size"] for function, _, static in calls if function is entry_points.empty] == [2]

    with pytest.raises(
        tts_jax.DeviceMemoryError, match=r"1 × 2048 tokens.*a prompt and answer of 256 tokens"
    ):
        engine.generate("a", max_tokens=2000)
    assert engine.prepare([Record("a")], GenerationOptions(raw=True))[0].max_tokens == 255


@pytest.mark.parametrize(("context", "capacity"), [(2048, 2048), (100_000, 8192)])
def test_prompts_and_caps_share_one_size_of_cache(context, capacity, tmp_path, calls):
    engine = tts_jax.load(tiny.save(tiny.model(max_position_embeddings=context), tmp_path), drafter="none")
    for prompt, cap in [("a", 1), ("a" * 600, 700)]:
        next(engine.stream(prompt, max_tokens=cap, stop="never", raw=True), None)
    sizes = [static["capacity"] for _, _, static in calls if "capacity" in static]
    assert sizes == [capacity] * 2


def test_a_turn_that_outgrows_the_cache_waits_until_no_answer_is_under_way(target, monkeypatch, calls):
    """Its first answer is not UTF-8, and so has more tokens when it is read back."""
    monkeypatch.setattr(buckets, "_USUAL", 256)
    engine = tts_jax.load(target, drafter="none", batch_size=2)
    records = [Record("a", later_turns=("b",)), Record("c", options={"max_tokens": 230})]
    ended, results = run(engine, records, max_tokens=100)
    assert [(each.place, each.turn) for each in ended] == [(0, 0), (1, 0), (0, 1)]
    assert [static["capacity"] for _, _, static in calls if "capacity" in static] == [256, 512]
    reference.assert_greedy(tiny.model(), rendered("a", results[0].text, "b"), results[1].token_ids)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_the_shapes_that_are_compiled_for_are_those_that_are_then_read(options, target, drafter):
    engine = Engine(EngineOptions(model=target, drafter=drafter, **options))
    shapes = engine.pair.abstract_weights()
    assert shapes == jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), engine.weights)


def test_reasoning_is_given_apart_and_acceptance_by_position(tmp_path):
    folder = tiny.save(tiny.reciting([*b">ab</think", ord(">")]), tmp_path)
    result = tts_jax.load(folder, drafter=folder, draft_length=3, adapt="off").generate(
        "<think>", raw=True, max_tokens=300, **GREEDY
    )
    assert (result.reasoning, result.answer[:4], result.text[:6]) == ("ab", "ab</", "ab</th")
    assert result.to_dict()["acceptance_by_position"] == [4, 4]


def test_records_with_other_options_get_what_a_lone_request_gets(target):
    engine = tts_jax.load(target, drafter="none", verify="coupled", batch_size=1)
    own = [{"seed": 1}, {"seed": 2, "top_k": 1}, {"seed": 1}, {"seed": 3, "system": "be", "stop": ("e",)}]
    requests = engine.prepare([Record("a", options=each) for each in own], GenerationOptions(max_tokens=20))
    results = [event for event in engine.begin().answer(requests) if isinstance(event, tts_jax.Result)]
    for options, result in zip(own, results, strict=True):
        assert result.token_ids == engine.generate("a", max_tokens=20, **options).token_ids
    reference.assert_greedy(tiny.model(), rendered("a"), results[1].token_ids)


def test_a_chat_goes_on_after_ctrl_c_has_cut_a_call_short(target, monkeypatch):
    chat, call = tts_jax.load(target, drafter="none").chat(max_tokens=5, **GREEDY), Programs.run
    first = chat.send("a")

    def interrupted(self, each):
        outcome = call(self, each)
        if each.function is entry_points.rounds:
            raise KeyboardInterrupt
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(Programs, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            chat.send("lost")
    reference.assert_greedy(tiny.model(), rendered("a", first.text, "b"), chat.send("b").token_ids)
