"""Compiles what an answer must look like, and follows an answer through it, with llguidance."""

import functools
import re
from collections.abc import Sequence

import llguidance
import numpy as np
import tokenizers
from jaxtyping import UInt32

from tts_jax.core.steering import WORD
from tts_jax.errors import InputError
from tts_jax.options import GenerationOptions
from tts_jax.text.calls import Toolbox
from tts_jax.text.lark import Lark
from tts_jax.text.limits import LONGEST_GRAMMAR
from tts_jax.text.reasoning import Thinking

_KEPT_GRAMMARS = 32


class Matcher:
    """An answer's place in its grammar. It can look ahead, and come back."""

    def __init__(
        self, matcher: llguidance.LLMatcher, usable: UInt32[np.ndarray, " W"], end_tokens: Sequence[int]
    ) -> None:
        self._matcher, self._usable, self.end_tokens = matcher, usable, end_tokens

    @property
    def fault(self) -> str | None:
        """Why it cannot go on, such as that the grammar has outgrown llguidance's limits."""
        return _cause(self._matcher.get_error()) if self._matcher.is_error() else None

    def allowed(self) -> UInt32[np.ndarray, " W"]:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._usable)] & self._usable

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def go_back(self, tokens: int = 1) -> None:
        self._matcher.rollback(tokens)


class Grammars:
    """Those of one model. A grammar is text, so that hosts can exchange it."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        vocabulary: int,
        end_tokens: Sequence[int],
        suppressed: Sequence[int],
    ) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens
        tokens = np.arange(-(-vocabulary // WORD) * WORD)
        usable = (tokens < vocabulary) & ~np.isin(tokens, suppressed)
        self._usable = np.packbits(usable, bitorder="little").view(np.uint32)
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def write(self, options: GenerationOptions, toolbox: Toolbox | None, thinking: Thinking) -> str:
        """The grammar of options that constrain an answer. It is compiled now, to refuse a bad one early."""
        lark, forms = Lark(self._special), []
        try:
            if toolbox:
                forms.append(toolbox.format.grammar(lark, toolbox.functions, toolbox.several))
            if not options.demands_a_call:
                answer = lark.regex(options.regex) if options.regex else lark.json(options.json_schema or {})
                forms.append(
                    f"{lark.header(lark.text('final'))} {answer}" if thinking == "channels" else answer
                )
            grammar = lark.grammar(f"{lark.reasoning(thinking)} ({' | '.join(forms)})")
            if len(grammar.encode()) > LONGEST_GRAMMAR:
                raise ValueError(f"it is over the limit of {LONGEST_GRAMMAR:,} bytes")
            self._compiled(grammar)
        except InputError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            subject = (
                "tools' schemas" if options.demands_a_call else "regex" if options.regex else "JSON schema"
            )
            raise InputError(f"cannot compile the {subject}: {_cause(str(error))}") from None
        return grammar

    def start(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), self._usable, self._end_tokens)

    @functools.cached_property
    def _trie(self) -> llguidance.LLTokenizer:
        """It takes about a second to build."""
        if not self._end_tokens:
            raise InputError("the model has no end token, so a constrained answer could not end")
        size = max(self._vocabulary, self._tokenizer.get_vocab_size())
        return llguidance.LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=[*self._end_tokens])

    def _special(self, tag: str) -> int | None:
        token = self._tokenizer.token_to_id(tag)
        return token if token is not None and self._trie.is_special_token(token) else None

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._trie, grammar, log_level=0)
        # Some faults show only in the first mask, such as that no text matches.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


def _cause(error: str) -> str:
    """llguidance goes on to quote our grammar and its own state, which would mean nothing to the user."""
    cause = re.split(r"\n\s*(?:\d+ \||<state>)|\n\n", error)[0]
    return " ".join(re.sub(r"\bat \d+\(\d+\): ", "", cause).split())[:400]
