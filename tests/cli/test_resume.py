"""Runs that are killed, starved of disk or cut off, and then resumed."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tts_jax.cli.main import app
from tts_jax.cli.run_file import resolve
from tts_jax.jobs.results import ResultsFile
from tts_jax.loading import defaults

COMMAND = [sys.executable, "-c", "from tts_jax.cli.main import app; app()"]


@pytest.fixture
def arguments(target, tmp_path, monkeypatch, request):
    """A process that is to be stopped from outside needs a longer job."""
    count = 120 if request.node.get_closest_marker("full") else 30
    monkeypatch.chdir(tmp_path)
    records = [{"turns": [f"q{n}", "more"][: 1 + n % 2], "max_tokens": 1 + n * 7 % 40} for n in range(count)]
    Path("p.json").write_text(json.dumps(records))
    models = ["--model", str(target), "--drafter", "none", "--batch-size", "3"]
    return ["generate", *models, "--prompts", "p.json", "--verify", "coupled", "--output", "out", "--resume"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def answers(path="out"):
    return [
        (x["place"], x["turn"], x["token_ids"]) for x in map(json.loads, Path(path).read_text().splitlines())
    ]


def assert_as_if_uninterrupted(arguments):
    assert invoke(*arguments).exit_code == 0
    seed = json.loads(Path("out").read_text().splitlines()[0])["seed"]
    assert invoke(*arguments, "--output", "whole", "--seed", seed).exit_code == 0
    assert answers() == answers("whole")
    count = len(json.loads(Path("p.json").read_text()))
    assert [key[:2] for key in answers()] == [(n, turn) for n in range(count) for turn in range(1 + n % 2)]


@pytest.mark.parametrize("kills", [1, 6])
@pytest.mark.full
def test_kills_at_random_moments_lose_and_double_nothing(kills, arguments):
    rng, out = random.Random(0), Path("out")
    for sent in [signal.SIGKILL] * kills + [signal.SIGINT] * (kills > 1):
        before = out.read_bytes().rpartition(b"\n")[0] if out.exists() else b""
        with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
            wanted = len(before) + rng.randrange(2000, 9000)
            while process.poll() is None and not (out.exists() and out.stat().st_size > wanted):
                time.sleep(0.001)
            process.send_signal(sent)
        assert process.returncode != 0
        assert out.read_bytes().startswith(before)
    with out.open("ab") as file:
        file.write(b'{"id": 7, "pla')
    assert_as_if_uninterrupted(arguments)


def test_a_full_disk_leaves_whole_lines(arguments, monkeypatch):
    def fill_up(descriptor):
        if os.fstat(descriptor).st_size > 9000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        failed = invoke(*arguments)
    assert (failed.exit_code, "No space left on device" in failed.stderr) == (2, True)
    assert 0 < len(answers()) < 20

    kept = Path("out").read_bytes()
    for change, cause in [
        (["--top-k", 5], "top_k 0, not 5"),
        (["--seed", 1], "seed"),
        (["--samples", 2], "samples 1, not 2"),
        (["--drafter", "ngram"], "drafter 'none', not 'ngram'"),
        (["--prompts", "out", "--prompt-field", "finish_reason"], "other prompts"),
        (["--no-resume"], "exists already; add --resume"),
    ]:
        refused = invoke(*arguments, *change)
        assert (refused.exit_code, cause in refused.stderr, Path("out").read_bytes()) == (2, True, kept)
    assert_as_if_uninterrupted(arguments)


@pytest.mark.full
def test_a_closed_pipe_loses_nothing(arguments):
    with subprocess.Popen(
        [*COMMAND, *arguments, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert_as_if_uninterrupted(arguments)


@pytest.mark.parametrize(
    "contents",
    ["notes", '{"id": "a", "prompt": "mine"}', '{"id": 0, "text": "from a run that had no format"}\n'],
)
def test_another_file_is_never_touched(contents, arguments):
    Path("out").write_text(contents)
    assert "line 1 is not one that --resume" in invoke(*arguments).stderr
    assert Path("out").read_text() == contents


def test_two_runs_cannot_share_a_file_and_commits_are_restored(arguments, monkeypatch):
    settings = {"model": "org/big", "model_commit": "aa", "drafter": "org/small", "drafter_commit": "bb"}
    line = {"place": 0, "sample": 0, "turn": 0, "answer": "", "settings": settings}
    Path("out").write_text(json.dumps(line | {"run": {"format_version": 1, "seed": 9}}) + "\n")
    with contextlib.ExitStack() as stack:
        given = resolve({"model": "org/big"})
        engine, generation = ResultsFile(Path("out"), stack).restored(given.engine, given.generation)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another cache").resolve()))
        os.link("out", "alias")
        assert "another run is writing out" in invoke(*arguments).stderr
        assert "another run is writing alias" in invoke(*arguments, "--output", "alias").stderr
    assert (engine.model, engine.drafter, generation.seed) == ("org/big@aa", "org/small@bb", 9)


def test_a_folder_that_was_overwritten_is_refused(target, drafter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, "model")
    arguments = [
        "generate",
        "hi",
        "--model=model",
        "--drafter=none",
        "--max-tokens=3",
        "--output=out",
        "--resume",
    ]
    assert invoke(*arguments).exit_code == 0
    shutil.copy(drafter / "model.safetensors", "model")
    refused = invoke(*arguments)
    assert (refused.exit_code, "the files of the model model have changed" in refused.stderr) == (2, True)
    shutil.copy(target / "model.safetensors", "model")
    assert invoke(*arguments).exit_code == 0


def test_what_was_left_to_the_defaults_does_not_stop_a_resume(target, drafter, tmp_path, monkeypatch):
    """The target has gained a partner, and the file names the shape that another machine started from."""
    monkeypatch.chdir(tmp_path)
    arguments = ["generate", "hi", "--model", target, "--samples", 2, "--max-tokens", 3, "--output", "out"]
    assert invoke(*arguments, "--batch-size", 1).exit_code == 0
    first = json.loads(Path("out").read_text().splitlines()[0])
    first["settings"] |= {"drafts": 1, "draft_length": 5, "nodes": 5}
    Path("out").write_text(json.dumps(first) + "\n")
    monkeypatch.setitem(defaults.PARTNERS, str(target).lower(), str(drafter))
    assert "drafts 1, not 2" in invoke(*arguments, "--resume", "--drafts", 2).stderr
    assert invoke(*arguments, "--resume").exit_code == 0
    assert [json.loads(x)["settings"]["drafter"] for x in Path("out").read_text().splitlines()] == [
        "memory"
    ] * 2
