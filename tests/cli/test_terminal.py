"""Progress and notes, beside the text. No model is loaded."""

import logging
import sys
import time
import types

import pyte
import pytest

from tts_jax.cli import status, terminal
from tts_jax.cli.status import Count
from tts_jax.cli.terminal import Terminal


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(status, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def on_a_screen(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")


def test_a_log_has_one_line_for_start_up(capsys):
    shown = Terminal().status
    for _ in range(3):
        with shown.task("Compiling for this machine"), shown.task("Loading target"):
            pass
    with shown.task("Training"):
        pass
    first, second = capsys.readouterr().err.splitlines()
    assert (first.startswith("Loading and compiling"), second) == (True, "Training")


@pytest.mark.usefixtures("on_a_screen")
def test_a_screen_has_one_line_for_start_up_and_then_none(capsys):
    screen, shown = pyte.Screen(80, 10), Terminal().status
    screen.set_mode(pyte.modes.LNM)

    def lines():
        pyte.Stream(screen).feed(capsys.readouterr().err)
        return [line for line in screen.display if line.strip()]

    with shown.task("Compiling"), shown.task("Loading [b]target"):
        time.sleep(0.15)
        (line,) = lines()
        assert line.startswith("Loading [b]target")
    assert lines() == []


@pytest.mark.parametrize("screen", [False, True])
def test_nothing_is_written_into_an_answer(screen, request, capsys, monkeypatch):
    if screen:
        request.getfixturevalue("on_a_screen")
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    both = Terminal()
    with terminal.reporting_errors():
        both.write("Once upon")
        with both.status.task("Compiling"):
            logging.getLogger("tts_jax.any").warning("a warning")
        both.write(" a time")
        both.end()
    answer, *_, last = capsys.readouterr().out.splitlines()
    assert (answer, last) == ("Once upon a time", "a warning")


def test_an_answer_that_is_cut_short_ends_its_line(capsys):
    def interrupted():
        with (shown := Terminal()).answering():
            shown.write("Once")
            shown.note("held")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert capsys.readouterr() == ("Once\n", "held\n")


def test_the_time_left_ignores_start_up_and_waits_for_a_batch_to_end(clock, capsys):
    """Each batch of four takes 40 seconds."""
    shown = Terminal().status
    with shown.counter(Count(16, "answers", at_once=4)) as count:
        with shown.task("Compiling"), shown.task("Loading target"):
            clock.now += 500
        for seconds in (5, 1, 1, 33):
            clock.now += seconds
            count("fast")
    assert capsys.readouterr().err.splitlines()[1:] == [
        "1/16 answers, fast",
        "4/16 answers, fast, about 0:02:00 left",
    ]


def test_a_command_prints_each_notice_once_and_then_leaves_the_logger_alone(capsys, caplog):
    log = logging.getLogger("tts_jax.any")
    with terminal.reporting_errors():
        log.info("during\x1b")
    log.warning("after")
    assert (capsys.readouterr().err, caplog.messages) == ("during\\x1b\n", ["after"])


def test_a_terminal_is_not_sent_escape_codes():
    assert terminal.inert("[b]\x1b[2J\r\n\t\x9b") == "[b]\\x1b[2J\n\t\\x9b"
