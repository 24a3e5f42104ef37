import json
import os
import subprocess
import sys
import unittest.mock
from pathlib import Path

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import tts_jax
from tests.support import tiny
from tts_jax.api import Engine
from tts_jax.cli import serve, transcripts, turns
from tts_jax.cli.main import app
from tts_jax.jobs import named_sets
from tts_jax.jobs.prompts import Record
from tts_jax.loading.tensors import TensorFiles
from tts_jax.server.service import Service

ONE_SHAPE = ("--drafts", 1, "--draft-length", 2)
KEYS = {
    *("id", "sample", "record", "text", "token_ids", "finish_reason", "prompt_tokens", "rounds", "updates"),
    *("seed", "settings", "acceptance_length", "compile_seconds", "prefill_seconds", "decode_seconds"),
}


@pytest.fixture
def generate(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, stdin=None):
        command = ["generate", "--model", target, "--max-tokens", 12, *arguments]
        return CliRunner().invoke(app, list(map(str, command)), input=stdin, catch_exceptions=False)

    return invoke


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(generate):
    streamed = generate("hi", "--seed", 0)
    (answer,) = lines(generate("-", "--seed", 0, "--json", stdin="hi").stdout)
    assert streamed.stdout_bytes.decode() == answer["text"] + "\n"
    assert answer.keys() >= KEYS
    models, sampling, start_up, speed = streamed.stderr.splitlines()
    assert models.endswith("in float32, drafter memory")
    assert sampling == "temperature 0.7, seed 0, up to 12 tokens"
    assert start_up.startswith("Loading and compiling")
    assert "tokens/s, acceptance" in speed


def test_a_file_of_prompts(generate):
    Path("p.jsonl").write_text('{"id": "x", "q": "a", "gold": 1}\n{"q": "b", "max_tokens": 3}\n')
    done = generate(
        *("--prompts", "p.jsonl", "--prompt-field", "q", "--samples", 2, "--batch-size", 3),
        *("--drafter", "none", "--ignore-eos", "--logprobs", "--output", "out.jsonl"),
    )
    answers = lines(Path("out.jsonl").read_text())
    assert (done.exit_code, done.stdout) == (0, "")
    assert [(a["id"], a["sample"], a["record"], len(a["logprobs"])) for a in answers] == [
        ("x", 0, {"gold": 1}, 12), ("x", 1, {"gold": 1}, 12), (1, 0, {}, 3), (1, 1, {}, 3),
    ]  # fmt: skip
    assert "1/4 answers" in done.stderr
    assert answers[0]["token_ids"] != answers[1]["token_ids"]
    assert {a["acceptance_length"] for a in answers} == {1}


def test_a_limit_takes_the_first_records_and_a_resumed_run_may_change_it(generate):
    Path("p.txt").write_text("a\nb\nc\n")
    arguments = ("--prompts", "p.txt", "--drafter", "none", "--batch-size", 1, "--output", "out", "--resume")
    written = b""
    for limit, places in [(["--limit", 2], [0, 1]), (["--limit", 1], [0, 1]), ([], [0, 1, 2])]:
        assert generate(*arguments, *limit).exit_code == 0
        assert Path("out").read_bytes().startswith(written)
        written = Path("out").read_bytes()
        assert [each["place"] for each in lines(written)] == places
    Path("p.txt").write_text("a\nb\nanother\n")
    assert "answers other prompts" in generate(*arguments, "--limit", 2).stderr


def test_a_limit_reads_no_more_of_a_dataset(generate, monkeypatch):
    rows = (Record("a", number) for number in range(100))
    monkeypatch.setattr(named_sets, "_records", lambda name, chosen: rows)
    done = generate("--dataset", "gsm8k", "--limit", 2, "--drafter", "none", "--batch-size", 1, "--json")
    assert ([each["id"] for each in lines(done.stdout)], next(rows).id) == ([0, 1], 2)


def test_a_schema_and_scores_reach_the_results(generate):
    Path("schema.json").write_text('{"enum": ["yes", "no"]}')
    options = ("--json-schema", "schema.json", "--echo", "--top-logprobs", 2, "--drafter", "none", "--json")
    (answer,) = lines(generate("hi", "--raw", *options).stdout)
    assert json.loads(answer["text"]) in ("yes", "no")
    assert [len(each) for each in answer["top_logprobs"]] == [2] * len(answer["token_ids"])
    (scored,) = lines(generate("hi", "--raw", *options, "--max-tokens", 0).stdout)
    assert (scored["text"], scored["prompt_token_ids"]) == ("", [*b"hi"])
    assert scored["prompt_logprobs"] == answer["prompt_logprobs"]
    assert scored["prompt_logprobs"][1] < 0


def test_a_server_that_had_no_requests_saves_no_adapter_and_succeeds(target, drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "warm_up", lambda engine: None)
    monkeypatch.setattr(Service, "run", lambda service: None)
    # The effects of these would outlast the test.
    monkeypatch.setattr("uvicorn.Config.configure_logging", lambda config: None)
    monkeypatch.setattr(serve, "_on_first_signal", lambda stop: None)
    monkeypatch.setattr(serve, "_settle_garbage_collection", lambda: None)
    options = ["--model", target, "--drafter", drafter, "--port", 0, "--save-adapter", tmp_path / "kept"]
    done = CliRunner().invoke(app, ["serve", *map(str, options)], catch_exceptions=False)
    assert (done.exit_code, "no adapter was saved" in done.stderr, [*tmp_path.iterdir()]) == (0, True, [])


def test_a_chat_takes_a_turn_from_each_line(target):
    command = ["chat", "--model", str(target), "--max-tokens", "5", "--ignore-eos", "--json"]
    done = CliRunner().invoke(app, command, input="\ufeffhi\r\n\nagain\n", catch_exceptions=False)
    first, second = lines(done.stdout)
    assert (first["turn"], first["prompt_tokens"], second["turn"]) == (0, len("<user:hi\nassistant:"), 1)
    assert second["prompt_tokens"] == first["prompt_tokens"] + len(
        f"{first['text']}\nuser:again\nassistant:".encode()
    )


def test_a_chat_goes_on_with_a_saved_conversation_under_another_system_prompt(target, tmp_path):
    said = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    transcripts.save(tmp_path / "saved.json", said, system="replaced")
    options = [
        "--model",
        target,
        "--max-tokens",
        5,
        "--json",
        "--load",
        tmp_path / "saved.json",
        "--system",
        "s",
    ]
    (answer,) = lines(CliRunner().invoke(app, ["chat", *map(str, options)], input="/reset\n").stdout)
    assert answer["prompt_tokens"] == len("<system:s\nuser:a\nassistant:b\nuser:/reset\nassistant:")


def test_flags_override_a_run_file(generate):
    Path("run.toml").write_bytes(
        b'\xef\xbb\xbfprompt = "hi"\r\ntop-k = 5\r\ntop_p = 0.5\r\njson = true\r\nstop = "q"'
    )
    (answer,) = lines(generate("--config", "run.toml", "--top-k", 0, "--drafter", "none").stdout)
    assert [answer["settings"][key] for key in ("top_k", "top_p", "stop")] == [0, 0.5, ["q"]]


@pytest.mark.parametrize(
    "text",
    ["stop = " + "[" * 2000 + "]" * 2000, "stop = " + "[" * 102 + "]" * 102, "stop" + ".a" * 10**5 + "=1"],
    ids=range(3),
)
def test_a_deeply_nested_run_file_is_refused(text, generate):
    Path("deep.toml").write_text(text)
    done = generate("hi", "--config", "deep.toml")
    assert (done.exit_code, "deep.toml is nested past the limit" in done.stderr) == (2, True)


def test_a_turn_with_no_room_is_an_error_and_the_rest_are_answered_in_strict_json(generate):
    records = [{"turns": ["a", "b" * 2012]}, {"prompt": "c", "gold": [float("nan"), float("inf")]}]
    Path("p.json").write_text(json.dumps(records))
    arguments = ("--prompts", "p.json", "--drafter", "none", "--ignore-eos", "--output", "out", "--resume")
    done = generate(*arguments, "--batch-size", 1)
    answers = lines(Path("out").read_text())
    assert (done.exit_code, [x["finish_reason"] for x in answers]) == (1, ["length", "error", "length"])
    assert answers[1]["error"] in done.stderr
    assert "prompt from 'turns', 'prompt'; only copies 'gold'" in done.stderr
    assert answers[2]["record"] == {"gold": [None, None]}
    assert generate(*arguments).exit_code == 1


@pytest.mark.parametrize("goes_on", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_adapter_is_written_only_on_request(goes_on, generate, drafter):
    arguments = (
        "hi",
        "--drafter",
        drafter,
        *ONE_SHAPE,
        "--json",
        "--output",
        "out",
        "--resume",
        "--save-adapter",
    )
    (learning,) = lines(generate(*arguments, "kept").stdout)
    again = generate(*arguments, "none")
    assert (again.exit_code, "no adapter to save" in again.stderr) == (2, True)
    assert learning["updates"] > 0
    if goes_on:
        assert generate("hi", "--drafter", drafter, "--adapter", "kept", "--adapt", "on").exit_code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["kept", "out"]


def test_ctrl_c_in_a_piped_chat_saves_the_adapter(target, drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "piped", unittest.mock.Mock(side_effect=["hi", KeyboardInterrupt]))
    models = [
        "--model",
        target,
        "--drafter",
        drafter,
        *ONE_SHAPE,
        "--max-tokens",
        12,
        "--save-adapter",
        tmp_path / "kept",
    ]
    done = CliRunner().invoke(app, ["chat", *map(str, models)])
    assert (done.exit_code, "Saved the adapter" in done.stderr) == (130, True)
    tts_jax.load(target, drafter=drafter, adapter=tmp_path / "kept")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hi", "--model", "./absent"], "./absent is not a folder"),
        ([""], "the prompt is empty"),
        (["a" * 3000], "holds 2048"),
        ([], "give one of a prompt"),
        (["hi", "--temperature", -1], "temperature cannot be -1"),
        (["hi", "--top-p", 2], "top_p cannot be 2"),
        (["hi", "--verify", "published"], "'spectr' or 'gbv'"),
        (["hi", "--verify", "gbv"], "gbv would not be exact: it needs a drafter that samples"),
        (["hi", "--drafts", 32, "--draft-length", 32], "the limit is 512"),
        (["hi", "--config", "typo.toml"], "typo.toml: unknown key 'temprature'; did you mean 'temperature'?"),
        (["hi", "--config", "prompts.jsonl"], "not valid TOML"),
        (["hi", "--config", "absent.toml"], "cannot read absent.toml"),
        (["hi", "--drafter", "other"], "other has another tokenizer"),
        (["hi", "--drafter", "ngram", "--join-memory"], "name memory as the drafter"),
        (["hi", "--drafter", "ngram", "--adapt", "on"], "'ngram' has no weights to adapt"),
        (["hi", "--output", "typo.toml"], "exists already"),
        (["hi", "--save-adapter", "absent/adapter"], "absent is not a folder"),
        (["hi", "--raw", "--system", "be"], "raw skips the chat template"),
        (["--prompts", "prompts.jsonl"], "prompts.jsonl, line 2: temperature"),
        (["--prompts", "many.txt", "--samples", 100_000], "limit of 1,000,000 answers"),
        (["hi", "--output", "same", "--save-adapter", "./same"], "need different names"),
    ],
    ids=range(21),
)
def test_bad_input_exits_with_2_before_any_weights_are_read(arguments, cause, generate, monkeypatch):
    Path("typo.toml").write_text("temprature = 1")
    Path("many.txt").write_text("a\n" * 1000)
    Path("prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "temperature": "hot"}')
    tiny.save(tiny.model(), Path("other"), tiny.tokenizer(order=range(252, -1, -1)))
    monkeypatch.delattr(TensorFiles, "read")
    done = generate(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_second_process_reuses_compiled_programs_and_needs_no_pytorch(target, tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    script = "import sys; sys.modules['torch'] = None; from tts_jax.cli.main import app; app()"
    options = ["--model", target, "--drafter=none", "--seed=1", "--max-tokens=9"]
    command = [sys.executable, "-c", script, "generate", "hi", *options]
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, check=True) for _ in range(2)
    )
    assert b"Compiling jit(decode)" in first.stderr
    assert b"Compiling jit(" not in second.stderr
    assert first.stdout == second.stdout


def test_options_are_checked_without_importing_jax():
    script = "import sys; sys.modules['jax'] = None; from tts_jax.cli.main import app; app()"
    done = subprocess.run(
        [sys.executable, "-c", script, "generate", "hi", "--top-k", "-2"], capture_output=True
    )
    assert done.returncode == 2
    assert done.stderr.startswith(b"error: top_k cannot be -2")


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak size from /proc")
def test_reading_parquet_leaves_the_addresses_that_a_capped_run_needs(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", None]}), tmp_path / "p.parquet")
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    script += "; from tts_jax.cli.main import app; app()"
    # Each thread takes addresses too, and BLAS starts one for each core.
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    variables.pop("ARROW_DEFAULT_MEMORY_POOL", None)
    command = [sys.executable, "-c", script, "generate", "--prompts", tmp_path / "p.parquet"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "row 2: its 'prompt' is empty" in done.stderr
    assert int(done.stdout.partition("VmPeak:")[2].split()[0]) < 2**20
