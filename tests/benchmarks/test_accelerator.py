"""The command for a borrowed accelerator, rehearsed on a CPU."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import accelerator, deadline, device_tests
from tts_jax import InputError

ROOT = Path(__file__).parents[2]

_WORK = """
import os, subprocess, sys, time

def hang(send):
    send({"child": subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid})
    time.sleep(99)

def crash(send):
    os._exit(1)

def fail(send):
    raise MemoryError("no room")
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "borrowed_work.py").write_text(_WORK)
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("borrowed_work")


def test_work_that_hangs_is_ended_with_its_children_and_keeps_its_rows(work, tmp_path, monkeypatch):
    rows, now = deadline.within(60, work.hang, tmp_path / "log"), time.monotonic()
    child = psutil.Process(next(rows)["child"])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now + 61)
        with pytest.raises(deadline.OutOfTimeError):
            next(rows)
    try:
        child.wait(2)
    except psutil.TimeoutExpired:
        assert child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("name", "cause"), [("crash", "its process died"), ("fail", "MemoryError: no room")])
def test_work_that_fails_says_why(name, cause, work, tmp_path):
    with pytest.raises(deadline.StoppedError, match=cause):
        list(deadline.within(60, getattr(work, name), tmp_path / "log"))


def test_earlier_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.jsonl").write_text("")
    with pytest.raises(InputError, match="exists already"):
        next(accelerator.measure(tmp_path))


def test_the_tests_for_a_device_exist():
    assert all((ROOT / name).exists() for name in device_tests.FILES)


def rehearse(output, *arguments):
    command = [sys.executable, "-m", "benchmarks.accelerator", "--output", output, *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.full
def test_a_cpu_is_not_taken_for_an_accelerator(tmp_path):
    done = rehearse(tmp_path)
    assert (done.returncode, "found no GPU or TPU" in done.stderr) == (2, True)


@pytest.mark.full
def test_a_rehearsal_fills_the_table_and_saves_profiles(tmp_path):
    done = rehearse(tmp_path, "--tiny", "--seconds", "3600")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {row["value"] for row in rows if row["part"] == "tests"} == {"passed"}
    measured = [row["value"] for row in rows if row["target"] and row["part"] != "tests"]
    assert len(measured) == 13
    assert all(map(math.isfinite, measured))
    assert len([*tmp_path.glob("profiles/*/**/perfetto_trace.json.gz")]) == 3
