"""The prompt of a chat, with editing, history and paste."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import is_dumb_terminal


@contextlib.contextmanager
def opened(words: Sequence[str]) -> Iterator[Callable[[], str]]:
    """Yields a function that reads one entry, or raises `EOFError` or `KeyboardInterrupt`.

    Tab completes the `words`. The history is kept in memory alone, since prompts may be private.
    """
    keys, output = KeyBindings(), create_output(always_prefer_tty=True)

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    def mark_pastes() -> None:
        """The library does so only while it prompts, but one may paste during an answer."""
        if not is_dumb_terminal():
            output.enable_bracketed_paste()
            output.flush()

    def read() -> str:
        try:
            return session.prompt(handle_sigint=False)
        finally:
            mark_pastes()

    with create_app_session(output=output), _holding_keys():
        session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            prompt_continuation="  ",
            key_bindings=keys,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            completer=WordCompleter([*words], sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            enable_suspend=True,
        )
        mark_pastes()
        try:
            yield read
        finally:
            if not is_dumb_terminal():
                output.disable_bracketed_paste()
                output.flush()


@contextlib.contextmanager
def _holding_keys() -> Iterator[None]:
    """Keeps what is typed between prompts for the next. A terminal would echo it, and cut a long line."""
    if sys.platform == "win32":
        yield
        return
    import termios
    import tty

    before = tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
