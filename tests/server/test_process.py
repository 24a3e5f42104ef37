"""The real command on loopback, driven as a client would. The last test stops the shared server."""

import concurrent.futures
import json
import os
import signal
import subprocess
import time

import jsonschema
import numpy as np
import openai
import pytest

from benchmarks import servers
from benchmarks.servers import CHAT, COMPLETIONS
from tests.cli.test_cluster import free_address
from tests.support import reference, tiny
from tests.support.tools import PLACE, TOOLS
from tts_jax.server import limits

# The client calls the completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUICK = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
SHAPE = ["--dtype", "float32", "--drafts", 1, "--draft-length", 3, "--batch-size", 2]
CONTEXT, QUEUE = 8192, 24
SECRET = "a prompt that no log may hold"
ENDLESS = {"prompt": SECRET, "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    words = tiny.tokenizer()
    words.chat_template += "{% if enable_thinking %}<think>{% endif %}"
    return tiny.save(tiny.model(max_position_embeddings=CONTEXT), tmp_path_factory.mktemp("served"), words)


@pytest.fixture(scope="module")
def command(folder, drafter):
    return servers.ours("--model", folder, "--drafter", drafter, "--stride", 4, *SHAPE)


@pytest.fixture(scope="module", params=["ngram", pytest.param("learning", marks=pytest.mark.full)])
def server(request, command, folder):
    """A drafter that learns takes a minute to compile."""
    drafters = {
        "ngram": servers.ours("--model", folder, "--drafter", "ngram", *SHAPE),
        "learning": [*command, "--adapt", "on"],
    }
    options = ["--max-queue", str(QUEUE), "--temperature", "0"]
    with servers.started([*drafters[request.param], *options], QUICK, status=503) as started:
        assert started.fetch(COMPLETIONS, {"prompt": "early"})[0] == 503
        started.wait_for_health()
        yield started


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


def complete(client, prompt, **options):
    return client.completions.create(model="any", prompt=prompt, **options)


def chat(client, content, **options):
    return client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": content}], **options
    )


def texts(reply):
    return [choice.text for choice in reply.choices]


def wait_for(server, running, waiting=0):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        metrics = server.metrics()
        if (metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]) == (running, waiting):
            return metrics
        time.sleep(0.01)
    pytest.fail(f"the server never had {running} running and {waiting} waiting")


def test_a_greedy_answer_is_the_target_s_with_its_log_probabilities(client):
    prompt = b"user:Hello\nassistant:"
    reply = chat(client, "Hello", max_tokens=30, logprobs=True, extra_body={"ignore_eos": True})
    (choice,) = reply.choices
    ids = [tiny.START, *prompt]
    words, spelled = tiny.tokenizer(), choice.logprobs.content
    generated = [x.bytes[0] if len(x.bytes) == 1 else words.convert_tokens_to_ids(x.token) for x in spelled]
    reference.assert_greedy(tiny.model(), ids, generated)
    scores = reference.logits(tiny.model(), ids + generated)[len(prompt) : -1]
    expected = scores.max(-1) - np.logaddexp.reduce(scores, -1)
    np.testing.assert_allclose([each.logprob for each in spelled], expected, atol=1e-3)
    assert choice.message.content == words.decode(generated, skip_special_tokens=True).rstrip("\ufffd")
    assert (choice.finish_reason, choice.message.reasoning) == ("length", None)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (22, 30, 52)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "top_p": 0.95, "seed": -7}])
def test_text_under_load_equals_the_text_alone(client, options):
    def answer(number):
        return texts(
            complete(client, f"prompt {number} " * 3 * number, max_tokens=10 + 5 * number, **options)
        )

    def noise(number):
        complete(client, f"noise {number}", max_tokens=40, temperature=1.5, extra_body={"top_k": 5})

    alone = [answer(number) for number in range(1, 9)]
    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        noises = [threads.submit(noise, number) for number in range(4)]
        assert [*threads.map(answer, range(1, 9))] == alone
    assert [each.result() for each in noises] == [None] * 4
    assert len({text for (text,) in alone}) == 8


def test_prompts_are_texts_or_ids_and_each_has_n_choices(client):
    options = {"temperature": 1, "seed": 3, "n": 2, "extra_body": {"ignore_eos": True, "top_k": -1}}
    both = complete(client, ["one", [*b"three"]], **options)
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert texts(both) == texts(complete(client, [*b"one"], **options)) + texts(
        complete(client, "three", **options)
    )
    assert len({*texts(both)}) == 4
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (8, 4 * 16)


def test_requests_without_a_seed_differ(client):
    options = {"temperature": 2, "extra_body": {"ignore_eos": True}}
    assert len({text for _ in range(2) for text in texts(complete(client, ["same"] * 2, **options))}) == 4


def test_a_stream_joins_to_the_whole_reply(client):
    options = {"max_tokens": 40, "n": 2, "temperature": 1, "seed": 1, "logprobs": True}
    whole = chat(client, "Hello", **options)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    usage = {"include_usage": True}
    chunks = [
        *client.chat.completions.create(
            model="m", messages=parts, stream=True, stream_options=usage, **options
        )
    ]
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [x.bytes for x in own[-1].logprobs.content] == [x.bytes for x in choice.logprobs.content]


def test_events_are_framed_as_benchmarks_read_them_and_end_before_a_stop_string(server, client):
    (text,) = texts(complete(client, "Hello", max_tokens=60, extra_body={"ignore_eos": True}))
    stop = next(character for character in text[10:] if character not in text[:10])
    body = {"prompt": "Hello", "max_tokens": 60, "ignore_eos": True, "stop": stop, "stream": True}
    with server.sent(COMPLETIONS, body | {"logprobs": None, "user": "someone"}) as connection:
        response = connection.getresponse()
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.read().decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert all(choice["text"] for choice in choices[:-1])
    assert "".join(choice["text"] for choice in choices) == text.partition(stop)[0]
    assert choices[-1]["finish_reason"] == "stop"


def test_reasoning_that_the_template_opens_comes_apart(client):
    options = {"max_completion_tokens": 20, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    message = chat(client, "Hello", **options).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in chat(client, "Hello", stream=True, **options)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning != ""
    assert "".join(delta.content or "" for delta in deltas) == message.content == ""


def test_a_prefix_is_reused_only_under_the_same_salt(client):
    def cached(salt):
        reply = complete(
            client, "A long shared opening. " * 20, max_tokens=2, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) > 0 for salt in (None, None, "a", "a", "b")] == [False, True, False, True, False]


def test_models_and_the_tokenizer(server, client, folder):
    (model,) = client.models.list()
    assert model.id == model.root == complete(client, "a").model == str(folder)
    tokens = json.loads(server.fetch("/tokenize", {"prompt": "é<eot>", "add_special_tokens": False})[1])
    assert tokens == {"tokens": [0xC3, 0xA9, tiny.END_OF_TURN], "count": 3, "max_model_len": CONTEXT}
    assert json.loads(server.fetch("/detokenize", tokens)[1]) == {"prompt": "é<eot>"}
    assert json.loads(server.fetch("/tokenizer_info")[1])["eos_token"] == "<end>"


def test_neutral_values_change_nothing(client):
    neutral = {"tools": TOOLS, "tool_choice": "none", "frequency_penalty": 0.0, "logit_bias": {}}
    plain, other = (chat(client, "Hi", max_tokens=9, **each).choices[0].message for each in ({}, neutral))
    assert plain == other


def test_an_answer_follows_its_schema_or_regex(client):
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PLACE}}}
    for choice in chat(client, "Where?", n=3, temperature=1, **options).choices:
        jsonschema.validate(json.loads(choice.message.content), PLACE)
    assert texts(complete(client, "a", extra_body={"structured_outputs": {"regex": "yes"}})) == ["yes"]


def test_a_call_comes_whole_or_streamed_and_its_result_goes_back(client):
    tool = {"type": "function", "function": {"name": "go", "parameters": PLACE}}
    options = {"tools": [tool, TOOLS[1]], "tool_choice": tool, "temperature": 1, "seed": 5, "model": "any"}
    messages = [{"role": "user", "content": "Go"}]
    (whole,) = client.chat.completions.create(messages=messages, **options).choices
    with client.chat.completions.stream(messages=messages, **options) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,), (same,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert (call.function.name, whole.message.content, streamed.message.content) == ("go", None, "")
    assert (call.id, call.function.arguments) == (same.id, same.function.arguments)
    jsonschema.validate(json.loads(call.function.arguments), PLACE)
    messages += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Arrived"}]
    later = client.chat.completions.create(
        messages=messages, max_tokens=1, **options | {"tool_choice": "auto"}
    )
    assert later.usage.prompt_tokens_details.cached_tokens > len(json.dumps(tool))


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_prompt_as_evaluators_ask(client, stream):
    prompt = [*b"Scored \xc3\xa9"]
    reply = complete(client, [prompt], echo=True, logprobs=1, max_tokens=1, seed=1234, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    scored, rows = choices[-1].logprobs, reference.logits(tiny.model(), prompt)
    rows -= np.logaddexp.reduce(rows, -1, keepdims=True)
    assert "".join(each.text for each in choices).startswith("Scored é")
    assert (scored.token_logprobs[0], scored.top_logprobs[0], len(scored.tokens)) == (None, None, 10)
    expected = rows[range(9), [*prompt[1:], rows[-1].argmax()]]
    np.testing.assert_allclose(scored.token_logprobs[1:], expected, atol=2e-3)
    np.testing.assert_allclose(
        [max(each.values()) for each in scored.top_logprobs[1:]], rows.max(-1), atol=2e-3
    )
    assert scored.token_logprobs[-1] == max(scored.top_logprobs[-1].values())


def test_chat_lists_the_likeliest_tokens(client):
    (choice,) = chat(client, "Hi", logprobs=True, top_logprobs=3, max_tokens=5).choices
    for token in choice.logprobs.content:
        best, second, third = token.top_logprobs
        assert token.bytes == best.bytes
        assert token.logprob == best.logprob > second.logprob > third.logprob


HELLO = {"prompt": SECRET, "messages": [{"role": "user", "content": SECRET}]}
IMAGE = [{"role": "user", "content": [{"type": "image_url"}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b'{"messages": ', 400, "not valid JSON"),
        (CHAT, b'{"a": ' + b"[" * 5000, 400, "recursion limit"),
        (CHAT, b'{"temperature": NaN}', 400, "not valid JSON"),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (CHAT, b"[]", 400, "must be a JSON object"),
        (CHAT, {}, 400, "messages is missing"),
        (CHAT, {"messages": IMAGE}, 400, "part of type 'image_url'"),
        (CHAT, {"messages": [{"content": "Hi"}]}, 400, "role and content"),
        (CHAT, HELLO | {"temperature": -1}, 400, "temperature cannot be -1"),
        (CHAT, HELLO | {"max_tokens": 0}, 400, "max_tokens cannot be 0"),
        (CHAT, HELLO | {"max_tokens": CONTEXT, "stream": True}, 400, "context has room for"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "no such tool"),
        (CHAT, HELLO | {"min_tokens": 5}, 400, "min_tokens cannot be 5"),
        (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set"),
        (CHAT, HELLO | {"guided_json": {"type": "thing"}}, 400, "cannot compile the JSON schema"),
        (CHAT, HELLO | {"logit_bias": {"x": 1}}, 400, "logit_bias"),
        (CHAT, HELLO | {"tools": [3]}, 400, "not a function"),
        (CHAT, HELLO | {"stop": ["a"] * 33}, 400, "33 stop strings, and the limit is 32"),
        (CHAT, HELLO | {"stop": "a" * 129}, 400, "limit of 128 characters"),
        (CHAT, HELLO | {"n": 129}, 400, "the limit is 128"),
        (CHAT, HELLO | {"n": QUEUE + 1}, 400, f"the queue's limit is {QUEUE}"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, 400, "is 130, and the limit is 128"),
        (COMPLETIONS, {"prompt": ["a", ""]}, 400, "prompt 1: the prompt is empty"),
        (COMPLETIONS, {"prompt": []}, 400, "the prompt is empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, 400, "a list of token ids"),
        (COMPLETIONS, {"prompt": [2**40]}, 400, f"no token {2**40}"),
        (COMPLETIONS, {"prompt": "a" * CONTEXT}, 400, f"has {CONTEXT} tokens"),
        (CHAT, HELLO | {"echo": True}, 400, "echo is for"),
        (
            COMPLETIONS,
            {"prompt": "a" * 8000, "echo": True, "logprobs": 20, "n": 8},
            400,
            "limit is 1,048,576",
        ),
        (COMPLETIONS, HELLO | {"logprobs": 21}, 400, "logprobs cannot be 21"),
        ("/detokenize", {"tokens": [-1]}, 400, "no token -1"),
        (CHAT, None, 405, "Method Not Allowed"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_the_cause(server, path, body, status, cause):
    got, reply = server.fetch(path, body)
    assert got == status
    assert cause in json.loads(reply)["error"]["message"]


def test_a_large_body_is_refused_unread_or_as_its_chunks_come(server):
    unsent = server.fetch(CHAT, b"", {"Content-Length": str(limits.LARGEST_BODY + 1)})
    chunked = server.fetch(CHAT, iter([b" " * (limits.LARGEST_BODY // 8)] * 9))
    assert unsent == chunked
    assert (unsent[0], b"8,388,608 bytes" in unsent[1]) == (413, True)


def test_a_full_queue_refuses_until_a_client_leaves(server, client):
    with server.sent(COMPLETIONS, ENDLESS | {"n": QUEUE}):
        wait_for(server, running=2, waiting=QUEUE - 2)
        with pytest.raises(openai.RateLimitError, match=f"limit of {QUEUE}") as refusal:
            complete(client, "one more")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert server.fetch("/health")[0] == 200
    wait_for(server, running=0)
    assert len(complete(client, "room again", n=QUEUE, max_tokens=1).choices) == QUEUE


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_its_answer(server, stream):
    before = wait_for(server, running=0)["vllm:generation_tokens_total"]
    with server.sent(COMPLETIONS, ENDLESS | {"stream": stream}):
        wait_for(server, running=1)
    assert wait_for(server, running=0)["vllm:generation_tokens_total"] - before < ENDLESS["max_tokens"] / 2


def test_metrics_count_what_was_answered_and_nothing_has_compiled(server, client):
    before = wait_for(server, running=0)
    usage = complete(client, "Count", max_tokens=300, extra_body={"ignore_eos": True}).usage
    after = wait_for(server, running=0)

    def added(name):
        return after[name] - before.get(name, 0)

    assert (added("vllm:prompt_tokens_total"), added("vllm:generation_tokens_total")) == (
        usage.prompt_tokens,
        300,
    )
    accepted = added("vllm:spec_decode_num_accepted_tokens_total")
    assert 0 < accepted == 300 - added("tts_jax:rounds_total")
    assert accepted == added("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    drafted, drafts = (added(f"vllm:spec_decode_num_{name}_total") for name in ("draft_tokens", "drafts"))
    assert max(accepted, drafts) < drafted <= 3 * drafts
    assert added("vllm:request_success_total") == added("vllm:time_to_first_token_seconds_count") == 1
    assert after["tts_jax:compilations_total"] == 0


def stop_in_mid_answer(server):
    chunks = server.stream(COMPLETIONS, ENDLESS | {"max_tokens": 1000, "temperature": 1})
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    server.wait_for_health(503)
    assert server.fetch(COMPLETIONS, {"prompt": "late"})[0] == 503
    assert [*chunks][-1]["usage"]["completion_tokens"] == 1000
    assert server.process.wait(120) == 0, server.log.read_text()


@pytest.mark.full
def test_a_server_learns_from_unsalted_requests_and_another_starts_from_that(command, tmp_path):
    def updates_after(**fields):
        assert server.fetch(COMPLETIONS, ENDLESS | {"max_tokens": 300, "temperature": 1, **fields})[0] == 200
        return wait_for(server, running=0)["tts_jax:updates_total"]

    def acceptance(server):
        assert server.fetch(COMPLETIONS, ENDLESS | {"max_tokens": 200, "temperature": 1, "seed": 0})[0] == 200
        return server.metrics()["vllm:spec_decode_num_accepted_tokens_total"]

    learned = str(tmp_path / "learned")
    with servers.started([*command, "--save-adapter", learned, "--learning-rate", "3e-3"], QUICK) as server:
        assert updates_after(cache_salt="private") == 0 < updates_after(n=20)
        stop_in_mid_answer(server)
    with servers.started([*command, "--adapt", "off"], QUICK) as server:
        untrained = acceptance(server)
    with servers.started([*command, "--adapt", "off", "--adapter", learned], QUICK) as server:
        assert acceptance(server) > untrained


@pytest.mark.full
def test_two_hosts_serve_cancel_and_stop_together(command, tmp_path):
    cluster = [
        "--coordinator",
        free_address(),
        "--processes",
        "2",
        "--save-adapter",
        str(tmp_path / "learned"),
    ]
    with subprocess.Popen([*command, *cluster, "--process-id", "1"], env=os.environ | QUICK) as other:
        try:
            with servers.started([*command, *cluster, "--process-id", "0"], QUICK) as server:
                with server.sent(COMPLETIONS, ENDLESS):
                    wait_for(server, running=1)
                    body = {"prompt": "hello", "temperature": 0, "ignore_eos": True, "logprobs": 0}
                    (choice,) = json.loads(server.fetch(COMPLETIONS, body)[1])["choices"]
                wait_for(server, running=0)
                other.send_signal(signal.SIGTERM)
                stop_in_mid_answer(server)
            assert other.wait(60) == 0
        finally:
            other.kill()
    tokens, expected = [*b"hello"], []
    for _ in range(16):
        scores = reference.logits(tiny.model(), tokens)[-1]
        tokens.append(int(scores.argmax()))
        expected.append(scores.max() - np.logaddexp.reduce(scores))
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3)
    assert (tmp_path / "learned").is_dir()


def test_sigterm_finishes_what_is_running_and_no_prompt_was_logged(server):
    stop_in_mid_answer(server)
    log = server.log.read_text()
    assert f"at {server.url}/v1" in log
    assert [word for word in (SECRET, "Traceback", "failed") if word in log] == []
