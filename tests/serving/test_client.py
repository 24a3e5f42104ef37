"""What a call may ask for beside text: scores, the likeliest tokens, biases, and prompts in every form."""

import json

import jax
import numpy as np
import pytest

import tts_jax
from tests.support import reference, tiny
from tests.support.serving import GREEDY
from tts_jax.serving import steps

RAW = {"raw": True, **GREEDY}
LONG = "The quick brown fox jumps over the lazy dog. " * 14


@pytest.fixture(scope="module")
def engine(target, drafter):
    return tts_jax.load(target, drafter=drafter, adapt="off", batch_size=1, drafts=2, draft_length=3)


def log_softmax(tokens, built=None):
    """Row i is the distribution of token i + 1."""
    scores = reference.logits(built or tiny.model(), tokens)[:-1]
    return scores - np.logaddexp.reduce(scores, -1, keepdims=True)


def expected(prompt, continuation, built=None):
    rows = log_softmax([*prompt, *continuation], built)[len(prompt) - 1 :]
    return rows[range(len(continuation)), list(continuation)]


def assert_likeliest(listed, rows, count):
    assert [[x["id"] for x in each] for each in listed] == np.argsort(-rows)[:, :count].tolist()
    values = [[x["logprob"] for x in each] for each in listed]
    np.testing.assert_allclose(values, -np.sort(-rows)[:, :count], atol=2e-3)


def test_scores_are_those_of_transformers_whatever_the_cache_holds(engine):
    before = engine.scheduler.totals.cached_tokens
    for prompt in ("a", LONG[:255], LONG[:256], LONG, LONG):
        continuations = ["b", LONG[:300], "", [3, 200]]
        for given, scores in zip(continuations, engine.score(prompt, continuations, raw=True), strict=True):
            ids = given.encode() if isinstance(given, str) else given
            np.testing.assert_allclose(scores, expected(prompt.encode(), ids), atol=2e-3)
    assert engine.scheduler.totals.cached_tokens - before > 7 * (len(LONG) - 2)


def test_a_scored_prompt_goes_through_the_template_and_its_continuation_stays_text(engine):
    prompt = [tiny.START, *b"system:S\nuser:a\nassistant:"]
    np.testing.assert_allclose(engine.score("a", "<end>", system="S"), expected(prompt, b"<end>"), atol=2e-3)
    assert [*map(len, engine.score(["a", [5, 6]], ["bc", "d"]))] == [2, 1]


def test_a_text_that_fills_the_context_is_scored_and_a_longer_one_is_refused(engine):
    assert len(engine.score([1], [2] * 2047)) == 2047
    with pytest.raises(tts_jax.InputError, match="2049 tokens"):
        engine.score([1], [2] * 2048)


def test_scoring_holds_the_logits_of_few_positions():
    model, tensors = reference.in_memory(tiny.model(vocab_size=8192))
    hidden, tokens = np.zeros((4096, 32), np.float32), np.zeros(4096, np.int32)
    memory = steps.score.lower(tensors, hidden, tokens, target=model).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4096 * 8192 * 4 / 8


@pytest.mark.full
def test_a_recurrent_target_is_scored_on_a_mesh(hybrid, eight_devices):
    engine = tts_jax.load(hybrid.folder, mesh="data=2,tensor=4", batch_size=2)
    for scores in engine.score(LONG[:100], [LONG[:90]] * 3, raw=True):
        np.testing.assert_allclose(
            scores, expected(LONG[:100].encode(), LONG[:90].encode(), hybrid.built), atol=2e-3
        )


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_echo_and_the_likeliest_tokens(engine, max_tokens):
    result = engine.generate(LONG, echo=True, top_logprobs=4, max_tokens=max_tokens, **RAW)
    assert (result.prompt_token_ids, result.finish_reason) == ([*LONG.encode()], "length")
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    tokens = result.prompt_token_ids + result.token_ids
    assert len(tokens) == len(LONG) + max_tokens
    scores = result.prompt_logprobs[1:] + result.logprobs
    np.testing.assert_allclose(scores, expected(tokens[:1], tokens[1:]), atol=2e-3)
    assert_likeliest(result.prompt_top_logprobs[1:] + result.top_logprobs, log_softmax(tokens), 4)
    assert result.logprobs == [each[0]["logprob"] for each in result.top_logprobs]
    assert json.loads(json.dumps(result.to_dict()))["prompt_logprobs"] == result.prompt_logprobs


def test_biases_and_the_frequency_penalty_count_at_every_node(engine):
    biases = {65: 9.0, 66: 8.5, 7: -100}
    result = engine.generate("a", logit_bias=biases, frequency_penalty=0.4, max_tokens=60, **RAW)
    assert min(result.token_ids.count(65), result.token_ids.count(66)) > 3
    assert result.stats.acceptance_length > 1.5
    for place, scores in enumerate(reference.logits(tiny.model(), [97, *result.token_ids])[:-1]):
        scores[[*biases]] += [*biases.values()]
        scores -= 0.4 * np.bincount(result.token_ids[:place], minlength=256)
        assert scores[result.token_ids[place]] > scores.max() - 1e-3


def test_prompts_may_be_ids_or_records_with_settings_of_their_own(engine):
    options = {"top_logprobs": 1, "max_tokens": 6, **RAW}
    text, ids = engine.generate("ab", **options).text, [97, 98]
    for prompt in (ids, np.array(ids), jax.numpy.array(ids), {"prompt_token_ids": ids}):
        assert engine.generate(prompt, **options).text == text
    results = engine.generate([ids, {"prompt": "ab", "max_tokens": 2, "gold": 1}], samples=2, **options)
    described = [(each.place, each.sample, len(each.token_ids), each.record) for each in results]
    assert described == [(0, 0, 6, {}), (0, 1, 6, {}), (1, 0, 2, {"gold": 1}), (1, 1, 2, {"gold": 1})]


def test_a_stream_ends_with_its_result_unless_it_is_closed(engine):
    options = {"top_logprobs": 1, "max_tokens": 20, **RAW}
    stream = engine.stream("ab", **options)
    assert "".join(stream) == stream.result.text == engine.generate("ab", **options).text
    assert len(stream.result.logprobs) == 20
    next(stream := engine.stream("ab", **options))
    stream.close()
    with pytest.raises(tts_jax.InputError, match="cut short"):
        _ = stream.result


def test_a_chat_goes_on_from_its_messages_and_takes_the_results_of_tools(engine):
    options = {"top_logprobs": 1, "max_tokens": 8, "seed": 3, "temperature": 1}
    chat, result = engine.chat(**options), [{"role": "tool", "content": "7"}]
    chat.send("One")
    restored = engine.chat(chat.messages, **options)
    assert restored.send(result).token_ids == chat.send(result).token_ids
    assert [each["role"] for each in chat.messages] == ["user", "assistant", "tool", "assistant"]
    next(abandoned := chat.stream("Two"))
    chat.send("Three")
    list(abandoned)
    assert [each["content"] for each in chat.messages[4::2]] == ["Three"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.generate("a", max_tokens=0), "without echo"),
        (lambda engine: engine.generate("a", samples=0), "samples cannot be 0"),
        (lambda engine: engine.generate([1, 256]), "no token 256"),
        (lambda engine: engine.generate([1], system="S"), "token ids skip"),
        (lambda engine: engine.generate("a", logit_bias={256: 1}), "token 256"),
        (lambda engine: engine.generate("a", top_logprobs=21), "top_logprobs cannot be 21"),
        (lambda engine: engine.generate("a", regex="a", json_schema={}), "not both"),
        (lambda engine: engine.generate("a", regex="a", ignore_eos=True), "ignore_eos"),
        (lambda engine: engine.generate("a", tools=[{"name": "a b"}]), "needs a name"),
        (lambda engine: engine.generate("a", response_format={"type": "xml"}), "response_format"),
        (lambda engine: engine.generate(["a", {"prompt": "b", "regex": "("}]), "prompt 1: cannot compile"),
        (lambda engine: engine.stream(["a", "b"]), "one prompt"),
        (lambda engine: engine.score(["a", "b"], ["c"]), "2 prompts and 1 continuations"),
        (lambda engine: engine.score("a", "b", temperature=0), "not 'temperature'"),
        (lambda engine: engine.score("a", 3), "a continuation is text"),
        (lambda engine: engine.score("", "b"), "empty"),
    ],
)
def test_a_bad_call_is_refused(engine, call, message):
    with pytest.raises(tts_jax.InputError, match=message):
        call(engine)
