"""Tokens to text as they arrive, up to the first stop string."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from tts_jax.text.call_formats import Call
from tts_jax.text.calls import CallSplitter, Toolbox
from tts_jax.text.harmony import Channels
from tts_jax.text.reasoning import CLOSE, OPEN, Splitter, has_channels, split_reasoning
from tts_jax.text.vocabulary import BYTE


class Piece(NamedTuple):
    """What has been added to an answer's text, and to its parts. `answer` leaves out the `calls`."""

    text: str
    reasoning: str
    answer: str
    calls: tuple[Call, ...] = ()


class TextStream:
    """Releases text once no later token can change it, and it cannot be the start of a stop string.

    The text is what the tokenizer decodes, less special tokens and a character that the end cuts short.
    A stop string sees the special tokens that it spells out, and the tags of calls are always text.

    The library's `DecodeStream` would hold back the whole characters of a token that ends in part
    of another, and it raises on a stray byte.
    """

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        stops: Sequence[str],
        end_of_prompt: str = "",
        toolbox: Toolbox | None = None,
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Some tokenizers drop the space before a first word, so tokens are decoded after another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._text = ""
        self._specials: list[tuple[int, str]] = []
        self._unfinished: list[int] = []
        # Places in the text: where the unfinished tokens begin, what is final, and what has been given out.
        self._start = self._settled = self._released = 0
        self.stopped = self._ended = False
        self._end_of_prompt, self._splitter = end_of_prompt, Splitter(end_of_prompt)
        # The tags that are special tokens and are yet to be taken, and how much of the text has been.
        self._tags: list[tuple[int, str]] = []
        self._taken = self._answered = 0
        self._toolbox, self._calls = toolbox, toolbox and CallSplitter(toolbox)
        self._channels = Channels(tokenizer) if has_channels(end_of_prompt) else None

    def push(self, token: int) -> str:
        self._decode(token)
        safe, found = self._settled, []
        for stop in self._stops:
            text, places = self._seen_by(stop, self._released)
            found += [places[text.index(stop)]] if stop in text else []
            starts = range(max(len(text) - len(stop), 0), len(text))
            safe = min([safe, *(places[start] for start in starts if stop.startswith(text[start:]))])
        if found:
            self.stopped, self._text = True, self._text[: min(found)]
        return self.flush() if found else self._release(safe)

    def flush(self) -> str:
        """All that was held back."""
        self._ended = True
        if self._channels and not self.stopped:
            self._insert(self._channels.close())
        return self._release(len(self._text))

    def take(self) -> Piece:
        """What has been released since the last call."""
        start, end = self._taken, self._released
        tags = [tag for tag in self._tags if self._ended or tag[0] <= end]
        self._taken, self._tags = end, [tag for tag in self._tags if tag not in tags]
        reasoning, answer = self._splitter.feed(self._interleaved(tags, start, end)[0], self._ended)
        if self._splitter.thinks is False:
            answer, self._answered = self._text[self._answered : end], end
        if not self._calls:
            return Piece(self._text[start:end], reasoning, answer)
        before, words = len(self._calls.calls), self._calls.feed(answer, self._ended)
        return Piece(self._text[start:end], reasoning, words, tuple(self._calls.calls[before:]))

    def parts(self) -> tuple[str | None, str, list[Call]]:
        """The whole reasoning, or None if the model did not think, the whole answer and its calls."""
        reasoning, answer = split_reasoning(self._end_of_prompt, self.with_reasoning_tags())
        answer = self._text if reasoning is None else answer
        if not self._toolbox:
            return reasoning, answer, []
        splitter = CallSplitter(self._toolbox)
        return reasoning, splitter.feed(answer, last=True), splitter.calls

    def with_reasoning_tags(self) -> str:
        """The whole text, with those tags even if they are special tokens."""
        return self._seen_by(OPEN + CLOSE, 0)[0]

    def _release(self, end: int) -> str:
        start, self._released = self._released, max(end, self._released)
        return self._text[start:end]

    def _seen_by(self, marker: str, start: int) -> tuple[str, list[int]]:
        """The text from `start` with the special tokens in `marker`, and each character's place."""
        specials = [(place, text) for place, text in self._specials if place >= start and text in marker]
        return self._interleaved(specials, start, len(self._text))

    def _interleaved(self, specials: list[tuple[int, str]], start: int, end: int) -> tuple[str, list[int]]:
        characters = [(place, character) for place, text in specials for character in text]
        characters += enumerate(self._text[start:end], start)
        characters.sort(key=operator.itemgetter(0))
        return "".join(character for _, character in characters), [place for place, _ in characters]

    def _insert(self, text: str) -> None:
        self._text += text
        self._unfinished, self._start, self._settled = [], len(self._text), len(self._text)

    def _decode(self, token: int) -> None:
        if self._channels and (rewritten := self._channels.rewrite(token)) is not None:
            self._insert(rewritten)
            return
        if (piece := self._tokenizer.id_to_token(token)) is None:
            return
        if not self._tokenizer.decode([token]) and self._tokenizer.decode([token], skip_special_tokens=False):
            form = self._toolbox and self._toolbox.format
            if form and piece in (form.opening, form.closing, *form.inner_tags):
                self._insert(piece)
            elif any(piece in marker for marker in (*self._stops, OPEN, CLOSE)):
                self._specials.append((len(self._text), piece))
                self._tags += self._specials[-1:] if piece in OPEN + CLOSE else []
            return
        self._unfinished.append(token)
        text = self._tokenizer.decode(self._anchor + self._unfinished)[self._anchor_length :]
        whole, is_byte = text.rstrip("\ufffd"), BYTE.fullmatch(piece)
        # SentencePiece's bytes are decoded by the run, so one that is invalid changes those before it.
        if not is_byte or self._start + len(whole) > len(self._text):
            self._text = self._text[: self._start] + whole
        if not is_byte:
            self._settled = len(self._text)
            if whole == text:
                self._unfinished, self._start = [], len(self._text)
