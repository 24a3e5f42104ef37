"""The chat in a real pseudo-terminal, whose screen is read as a person would. The tests share one process."""

import json
import os
import signal
import termios
import time

import pexpect
import pyte
import pytest
import torch

import tts_jax
from tests.cli.test_cluster import free_address
from tests.cli.test_resume import COMMAND
from tests.support import tiny
from tts_jax.cli import transcripts
from tts_jax.errors import InputError
from tts_jax.jobs.prompts import read_prompts

# The child is replaced by another program at once.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x1b\r"
# The model follows the template's last character with a fixed text, which after "forever" has no end.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    "{{ 'X' if messages[-1].content == 'forever' else '<think>\\n' }}"
)
REASONING, ANSWER = "um", "Yes\x1b[J"
CONTEXT = 32_768


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    logits, words = torch.zeros(256, 256), tiny.tokenizer()
    for tokens in ([*f"\n{REASONING}</think>{ANSWER}".encode(), tiny.END], [*b"XZX"]):
        logits[tokens[:-1], tokens[1:]] = 100
    words.chat_template = TEMPLATE
    built = tiny.bigram(logits, max_position_embeddings=CONTEXT)
    return tiny.save(built, tmp_path_factory.mktemp("reciter"), words)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Person:
    """`raw` is what the terminal has been sent since the latest `send`."""

    def __init__(self, folder, *options):
        self.folder, self.screen, self.raw, self._saves = folder, pyte.Screen(100, 40), "", 0
        self._stream = pyte.Stream(self.screen)
        variables = {"TERM": "xterm", "HOME": str(folder), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        program, *words = map(str, [*COMMAND, "chat", *options])
        self.process = pexpect.spawn(
            program, words, cwd=folder, env=os.environ | variables, dimensions=(40, 100), encoding="utf-8"
        )
        self.screen.write_process_input = self.process.send

    @property
    def lines(self):
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.lines
            try:
                more = self.process.read_nonblocking(2**16, timeout=1)
            except pexpect.TIMEOUT:
                continue
            self.raw += more
            self._stream.feed(more)

    def send(self, keys, until):
        self.raw = ""
        self.process.send(keys)
        self.wait_until(lambda: until in self.raw)

    def enter(self, keys, until="tokens/s"):
        """Also waits for the next prompt."""
        self.send(keys + "\r", until)
        self.wait_for_prompt(until)

    def wait_for_prompt(self, after):
        self.wait_until(
            lambda: after in self.raw and ">" in self.raw.rpartition(after)[2] and self.lines[-1] == ">"
        )

    def turns(self):
        """The user's, as the chat has them."""
        self._saves += 1
        self.enter(f"/save {self._saves}.json", until="Saved the conversation")
        said = json.loads((self.folder / f"{self._saves}.json").read_text())["messages"]
        return [each["content"] for each in said if each["role"] == "user"]

    def leave(self):
        self.send(CTRL_D, until="")
        self.process.expect(pexpect.EOF, timeout=60)
        self.raw += self.process.before
        return self.process.wait()


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.full)])
def learns(request):
    return request.param


@pytest.fixture(scope="module")
def shared(reciter, learns, tmp_path_factory):
    learning = [reciter, "--drafts", 1, "--draft-length", 2, "--save-adapter", "learned"]
    options = ["--model", reciter, "--system", "Be brief.", "--drafter", *(learning if learns else ["none"])]
    person = Person(tmp_path_factory.mktemp("home"), *options)
    try:
        person.wait_for_prompt("/help lists")
        person.start_up = person.raw, person.lines
        yield person
    finally:
        person.process.close(force=True)


@pytest.fixture
def person(shared):
    shared.enter("/reset", until="new conversation")
    return shared


def test_it_compiles_before_the_first_prompt_and_dims_reasoning(person):
    raw, (*_, settings, hint, prompt) = person.start_up
    assert "Compiling" in raw
    assert (settings.startswith("temperature"), hint.startswith("/help"), prompt) == (True, True, ">")
    person.enter("hi")
    assert "Compiling" not in person.raw
    dimmed = "".join(part.partition("\x1b[22m")[0] for part in person.raw.split("\x1b[2m")[1:])
    assert dimmed == REASONING
    assert person.lines[-5:-2] == ["> hi", REASONING, "Yes\\x1b[J"]


def test_a_paste_is_one_whole_turn(person):
    long = "international " * 430 + "QUESTION"
    person.enter(pasted("/one\r\ttwo\r\x1b[2Jthree"))
    assert person.lines[-7:-4] == ["> /one", "      two", "  ^[[2Jthree"]
    person.enter(pasted(long))
    assert person.turns() == ["/one\n\ttwo\n\x1b[2Jthree", long]


def test_editing_history_and_several_lines(person):
    person.enter(f"abd{LEFT}c{CTRL_A}é")
    person.send(UP, until="éabcd")
    person.enter(f"{ALT_ENTER}more")
    person.send(f"dropped{CTRL_C}", until="To leave")
    person.wait_for_prompt("To leave")
    assert person.turns() == ["éabcd", "éabcd\nmore"]


def test_ctrl_c_stops_only_the_answer(person):
    person.enter("before")
    person.send("forever\r", until="ZXZX")
    person.send(CTRL_C, until="Stopped")
    person.wait_for_prompt("Stopped")
    assert set(person.lines[-3]) <= set("XZ")
    assert person.lines[-2].startswith("Stopped")
    person.enter("after")
    assert person.turns() == ["before", "after"]


def test_what_is_typed_during_an_answer_waits_for_the_prompt(person):
    person.send("forever\r", until="ZXZX")
    person.send(pasted("a" * 4500 + "\rxz") + f"{LEFT}y\r", until="ZXZX")
    # The key would also have the terminal drop what is waiting.
    person.process.kill(signal.SIGINT)
    person.wait_for_prompt("tokens/s")
    assert set(person.raw.partition("Stopped")[0]) <= set("XZ\r\n")
    assert person.turns() == ["a" * 4500 + "\nxyz"]


def test_a_saved_conversation_can_be_used_again(person):
    person.enter("first")
    person.enter("/save ~/trip.json", until="Saved the conversation")
    written = (path := person.folder / "trip.json").read_bytes()
    person.enter("/reset", until="new conversation")
    assert person.turns() == []
    person.enter("/save trip.json", until="exists already")
    assert path.read_bytes() == written
    person.enter("/load trip.json", until="Loaded 2 messages")
    person.enter("second")
    assert person.turns() == ["first", "second"]

    (record,) = read_prompts(path)
    assert record.prompt == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "first"}]
    assert record.fields == {"reference": ANSWER}


def test_commands_and_mistakes_do_not_reach_the_model(person):
    person.enter("/help", until="Alt-Enter")
    person.enter("/rest", until="the commands are")
    person.enter("/load absent.json", until="cannot read absent.json")
    person.enter("/save absent/chat.json", until="cannot write")
    person.enter("/save", until="Saved the conversation to chat-")
    person.enter("/etc/hosts is what?")
    person.enter(" /reset")
    person.enter(pasted("a" * CONTEXT), until="start again with /reset")
    assert person.turns() == ["/etc/hosts is what?", " /reset"]


def test_leaving_saves_the_adapter_and_no_history_and_restores_the_terminal(person, reciter, learns):
    """It ends the shared process."""
    person.send("forever\r", until="ZXZX")
    person.send(CTRL_C, until="Stopped")
    person.wait_for_prompt("Stopped")
    assert person.leave() == 0
    assert person.raw.rfind("\x1b[?2004l") > person.raw.rfind("\x1b[?2004h")
    modes = termios.tcgetattr(person.process.child_fd)[3]
    assert (bool(modes & termios.ECHO), bool(modes & termios.ICANON)) == (True, True)
    assert [path.name for path in person.folder.iterdir() if path.suffix != ".json"] == ["learned"] * learns
    if learns:
        tts_jax.load(reciter, drafter=reciter, adapter=person.folder / "learned")


@pytest.mark.full
def test_several_hosts_stop_an_answer_together(reciter, tmp_path):
    options = ["--model", reciter, "--drafter", "none", "--coordinator", free_address(), "--processes", 2]
    leader, other = (Person(tmp_path, *options, "--process-id", number) for number in (0, 1))
    try:
        leader.wait_for_prompt("/help lists")
        leader.enter("dropped")
        leader.enter("/reset", until="new conversation")
        leader.send("forever\r", until="ZXZX")
        other.process.sendintr()
        leader.send(CTRL_C, until="Stopped")
        leader.wait_for_prompt("Stopped")
        leader.enter("after")
        assert leader.turns() == ["after"]
        assert leader.leave() == 0
        assert "ZX" not in other.process.read()
        assert other.process.wait() == 0
    finally:
        for each in (leader, other):
            each.process.close(force=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "as JSON"), ('{"prompt": "a"}', "not a conversation"), ('[{"role": 1}]', "a list of messages")],
)
def test_another_file_is_not_loaded(text, cause, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(InputError, match=f"other.json.*{cause}"):
        transcripts.load(tmp_path / "other.json", None)
