"""One answer, as its client reads it."""

import contextlib
from collections.abc import Callable, Generator, Iterator

from tts_jax.errors import InputError
from tts_jax.serving.answer import Result
from tts_jax.serving.submission import Event
from tts_jax.text.stream import Piece


class Stream(Iterator[str]):
    """Yields the text as it is settled. To close it, or to drop it, cancels the rest."""

    def __init__(self, events: Generator[Event], *on_result: Callable[[Result], object]) -> None:
        # The generator must not refer to the stream, or dropping that would cancel nothing at once.
        self._results: list[Result] = []
        self._pieces = _pieces(events, self._results.append, *on_result)

    def __next__(self) -> str:
        while not (piece := next(self._pieces)).text:
            pass
        return piece.text

    def pieces(self) -> Iterator[Piece]:
        """In place of the text: each piece of it, with what that adds to the reasoning and the answer."""
        return self._pieces

    def close(self) -> None:
        self._pieces.close()

    @property
    def result(self) -> Result:
        """It reads whatever is left first."""
        for _ in self._pieces:
            pass
        if not self._results:
            raise InputError("the stream was cut short, so it has no result")
        return self._results[0]


def _pieces(
    events: Generator[Event], *on_result: Callable[[Result], object]
) -> Generator[Piece, None, Result | None]:
    """Returns None if the answer was cancelled."""
    result = None
    with contextlib.closing(events):
        for _, piece, result, _ in events:
            if result:
                result.or_raise()
            yield piece
    if result:
        for tell in on_result:
            tell(result)
    return result
