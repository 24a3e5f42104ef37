"""Requests that join and leave, conversations, shared prefixes, and what a failure leaves intact."""

import concurrent.futures
import signal
import threading

import jax
import pytest
import torch

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import GREEDY, assert_greedy, finish, rendered, run, submit
from tts_jax.api import Engine
from tts_jax.jobs.prompts import Record
from tts_jax.options import EngineOptions, GenerationOptions
from tts_jax.serving import steps
from tts_jax.serving.programs import Programs


@pytest.fixture(scope="module")
def loaded(target, drafter):
    return tts_jax.load(target, drafter=drafter, drafts=2, draft_length=3, batch_size=4, adapt="off")


@pytest.fixture
def engine(loaded):
    loaded.forget()
    return loaded


def after_each_round(monkeypatch, act):
    call = Programs.run

    def run(self, each):
        outcome = call(self, each)
        if each.function is steps.decode:
            act()
        return outcome

    monkeypatch.setattr(Programs, "run", run)


def test_a_long_answer_holds_up_no_other_and_a_refill_compiles_nothing(engine, compilations):
    prompts = ["long", "abc", "abd", "x" * 70, "abc", "b"]
    records = [Record(text, options={"max_tokens": 200 if text == "long" else 9}) for text in prompts]
    run(engine, records[1:4], raw=True)
    compilations.clear()
    ended, results = run(engine, records, raw=True)
    assert not compilations
    assert ended[-1].place == 0
    assert_greedy(prompts, results)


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
def test_a_chat_reads_each_turn_once(recurrent, target, drafter, hybrid):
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
        result = chat.send(text)
        reference.assert_greedy(built, rendered(*turns, text), result.token_ids)
        unread = len(rendered(*turns[-2:], text)) - (
            len(rendered(turns[-2])) - len("assistant:") if turns else 0
        )
        assert result.stats.prompt_tokens - result.stats.cached_tokens <= unread + 1
        turns += [text, result.text]
    assert [message["content"] for message in chat.messages] == turns


def test_a_drafter_is_as_good_after_a_reused_prefix(target):
    engine = tts_jax.load(target, drafter=target, drafts=1, draft_length=3, adapt="off", batch_size=1)
    results = engine.generate(
        ["abcdef", "abcxyz", "abc", "a" * 65, "a" * 129], raw=True, max_tokens=12, **GREEDY
    )
    assert [result.stats.rounds for result in results] == [3] * 5
    assert [result.stats.cached_tokens for result in results] == [0, 2, 1, 0, 76], (
        "the fourth answer is all a"
    )


def test_a_prefix_of_any_recent_request_is_not_read_again_unless_its_salt_differs(engine):
    system = "".join(map(str, range(60)))
    asked = [(system + "ab", None), ("other", None), (system + "cd", None), (system + "ef", "x")]
    asked += [(system + "gh", "y"), (system + "ij", "x")]
    results = [finish(engine, submit(engine, text, salt=salt, max_tokens=9))[0] for text, salt in asked]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 109, 0, 0, 109]
    assert_greedy([text for text, _ in asked], results)


def test_a_recurrent_model_keeps_its_state_where_prompts_part(hybrid):
    engine, prompts = (
        tts_jax.load(hybrid.folder, drafter="none"),
        ["s" * 100 + end for end in ("ab", "cd", "ef")],
    )
    results = [engine.generate(prompt, raw=True, max_tokens=5, **GREEDY) for prompt in prompts]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 99]
    assert_greedy(prompts, results, hybrid.built)


def test_a_long_prefill_is_interleaved_with_the_rounds_of_others(engine):
    short, long = submit(engine, "a", max_tokens=200), submit(engine, "b" * 1000, max_tokens=3)
    for _ in range(12):
        engine.scheduler.step()
    assert (short.events[-1].answer.stats.rounds, len(long.events), long.is_under_way) == (12, 0, True)
    assert_greedy(["a", "b" * 1000], finish(engine, short) + finish(engine, long))


def test_a_large_call_does_not_hold_up_a_later_one(engine):
    large = submit(engine, *"abcdefghijklmnopqrstuvwxyz", max_tokens=20)
    engine.scheduler.step()
    assert_greedy("!", finish(engine, submit(engine, "!", max_tokens=3)))
    assert large.unfinished > 15
    engine.scheduler.cancel(large)


def test_threads_share_rounds_and_each_gets_its_own_text(engine, monkeypatch):
    prompts, together, running = [f"{n}" * (n + 1) for n in range(8)], threading.Barrier(8), []
    after_each_round(monkeypatch, lambda: running.append(len(engine.scheduler.shared.rows)))

    def ask(prompt):
        together.wait()
        return engine.generate(prompt, raw=True, max_tokens=150, **GREEDY)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert_greedy(prompts, threads.map(ask, prompts, timeout=300))
    assert max(running) == 4


@pytest.mark.full
def test_coupled_text_depends_on_neither_the_drafter_nor_the_other_rows(engine):
    own = [{"top_k": 0}, {"top_k": 9, "presence_penalty": 1}, {"top_p": 0.8}]
    asked = [{"temperature": 0.9, "seed": 5, "max_tokens": 60} | each for each in own]
    beside = submit(engine, "other", temperature=1, max_tokens=99)
    submissions = [submit(engine, "hi", coupled=True, **each) for each in asked]
    results = [finish(engine, each)[0] for each in (*submissions, beside)][:-1]
    plain = engine.replace(drafter="none", verify="coupled")
    for result, each in zip(results, asked, strict=True):
        assert result.token_ids == plain.generate("hi", raw=True, ignore_eos=True, **each).token_ids
        assert result.stats.acceptance_length > 1.5


@pytest.mark.parametrize("steps_before", [0, 1, 30])
def test_a_cancelled_request_frees_its_row_at_the_next_step(steps_before, engine):
    """It is waiting, being read, or being decoded."""
    kept, cancelled = submit(engine, "a", max_tokens=200), submit(engine, "b" * 500, max_tokens=900)
    for _ in range(steps_before):
        engine.scheduler.step()
    engine.scheduler.cancel(cancelled)
    engine.scheduler.step()
    assert (cancelled.done, engine.scheduler.occupancy[:2]) == (True, (1, 0))
    assert_greedy("a", finish(engine, kept))
    assert (engine.scheduler.busy, engine.scheduler.occupancy) == (False, (0, 0, 0))


def test_logits_that_are_not_finite_end_only_their_own_request(tmp_path):
    """The damage reaches the entries of the tokens before it, which the second prompt would share."""
    built = tiny.model()
    built.model.embed_tokens.weight[ord("!")] = torch.nan
    built.lm_head.weight[ord("!")] = 0
    engine = tts_jax.load(tiny.save(built, tmp_path), drafter="none")
    records = [Record("abcdef!g", later_turns=("more",)), Record("abcdefgh"), Record("z")]
    failed, later, *others = run(engine, records, max_tokens=9)[1]
    assert [each.finish_reason for each in (failed, later, *others)] == ["error"] * 2 + ["length"] * 2
    assert ("not finite" in failed.error, "earlier turn" in later.error) == (True, True)
    for record, result in zip(records[1:], others, strict=True):
        reference.assert_greedy(built, rendered(record.prompt), result.token_ids)
    with pytest.raises(tts_jax.NumericalError):
        engine.generate(["a", "!"], max_tokens=9)


def test_a_program_that_fails_ends_the_rows_but_not_the_engine(engine, monkeypatch):
    def fail():
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        after_each_round(patch, fail)
        with pytest.raises(RuntimeError, match="out of memory"):
            engine.generate("abc", max_tokens=9)
    assert_greedy(["abc"], finish(engine, submit(engine, "abc", max_tokens=9)))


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
    engine = tts_jax.load(target, drafter="none", verify="coupled")
    own = [{"seed": 1}, {"seed": 2, "top_k": 1}, {"seed": 1}, {"seed": 3, "system": "be", "stop": ("e",)}]
    requests = engine.prepare([Record("a", options=each) for each in own], GenerationOptions(max_tokens=20))
    results = finish(engine, engine.submit(requests))
    for options, result in zip(own, results, strict=True):
        assert result.token_ids == engine.generate("a", max_tokens=20, **options).token_ids
    reference.assert_greedy(tiny.model(), rendered("a"), results[1].token_ids)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_signal", [True, False])
def test_ctrl_c_leaves_a_chat_and_other_requests_intact(is_signal, engine, monkeypatch, request):
    """A real one waits for the end of the step, so even the cache survives it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    chat = engine.chat(max_tokens=5, **GREEDY)
    first, other = chat.send("a"), submit(engine, "z", max_tokens=50)
    with monkeypatch.context() as patch:
        after_each_round(patch, (lambda: signal.raise_signal(signal.SIGINT)) if is_signal else interrupt)
        with pytest.raises(KeyboardInterrupt):
            chat.send("lost")
    second = chat.send("b")
    reference.assert_greedy(tiny.model(), rendered("a", first.text, "b"), second.token_ids)
    assert (second.stats.cached_tokens > 0) == is_signal
    assert_greedy("z", finish(engine, other))


@pytest.mark.full
def test_forgetting_waits_for_a_row_whose_rule_has_a_memory(target, drafter):
    engine = tts_jax.load(target, drafter=drafter, verify="gbv", draft_length=2)
    running = submit(engine, "a", max_tokens=30)
    engine.scheduler.step()
    assert running.unfinished == 1
    engine.forget()
    assert running.unfinished == 0
    assert_greedy(["a"], finish(engine, running))
