"""A checkpoint's tokenizer and chat template."""

import filecmp
import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int
from numpy.typing import ArrayLike

from tts_jax.errors import CheckpointError, InputError, TooLongError
from tts_jax.options import GenerationOptions
from tts_jax.text import calls, vocabulary
from tts_jax.text import messages as spellings
from tts_jax.text.limits import LONGEST_RECORD
from tts_jax.text.messages import TokenIds
from tts_jax.text.reasoning import split_reasoning

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | TokenIds

_LONGEST_TOKEN = 256
# Llama 3.1's. The template of 3.2 would write today's, and a seed would then give other text on another day.
_DATE = "26 Jul 2024"

_log = logging.getLogger(__name__)


def shared_prefix(first: ArrayLike, second: ArrayLike) -> int:
    size = min(np.size(first), np.size(second))
    return int(np.cumprod(np.asarray(first)[:size] == np.asarray(second)[:size]).sum())


def _require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid UTF-8: {error}") from None


class Tokenizer:
    def __init__(self, name: str, file: Path, template: str | None = None) -> None:
        import transformers  # Late, so that an engine can import it while it waits for the Hub.

        self.name, self._file = name, file
        self._ignored_thinking = False
        try:
            # The first takes tokenizer.json as it stands. AutoTokenizer goes by a class name,
            # which DeepSeek-Coder's checkpoints give wrongly.
            kind = (
                transformers.PreTrainedTokenizerFast
                if file.suffix == ".json"
                else transformers.LlamaTokenizer
            )
            self._tokenizer = kind.from_pretrained(file.parent)
            # transformers drops `add_bos_token`, which DeepSeek-Coder's tokenizer.json does not repeat.
            config = file.with_name("tokenizer_config.json")
            self._config = json.loads(config.read_bytes()) if config.is_file() else {}
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CheckpointError(f"cannot read the tokenizer of {name}: {error}") from error
        self._size = len(self._tokenizer)
        self._tokenizer.chat_template = template or self._tokenizer.chat_template

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return self._tokenizer.backend_tokenizer

    @property
    def end_tokens(self) -> set[int]:
        return {self._tokenizer.eos_token_id} - {None}

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def template(self) -> str:
        """Of a checkpoint that has several, the text of them all."""
        template = self._tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @property
    def description(self) -> dict[str, Any]:
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return {name: getattr(self._tokenizer, name) for name in names}

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """With no template, and of any length."""
        if add_special_tokens:
            return self._encode_raw(text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def continuation(self, given: str | TokenIds, obeys_control_tokens: bool) -> list[int]:
        """The ids of a text that follows another. Nothing is added, not even SentencePiece's first space."""
        if isinstance(given, TokenIds):
            return self._known(given)
        _require_utf8(given)
        options = {"add_special_tokens": False, "split_special_tokens": not obeys_control_tokens}
        anchor, alone, after = self._tokenizer(
            ["\n", given, "\n" + given], **options, verbose=False
        ).input_ids
        gains_a_space = self.detokenize(anchor + alone) != self.detokenize(after)
        return after[len(anchor) :] if gains_a_space and after[: len(anchor)] == anchor else alone

    def end_of(self, ids: Int[np.ndarray, " P"]) -> str:
        """Enough of a prompt's end to tell whether the model is about to think."""
        return self.backend.decode(ids[-16:].tolist(), skip_special_tokens=False)

    def detokenize(self, ids: Sequence[int]) -> str:
        # Unlike `decode`, this lets other threads run.
        return self.backend.decode_batch([self._known(ids)], skip_special_tokens=False)[0]

    def spell(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters."""
        return vocabulary.bytes_of(self.backend, token)

    def encode(self, prompt: Prompt, options: GenerationOptions, context: int, version: int = 2) -> list[int]:
        """The ids of a prompt, which must leave room in `context` for an answer. `version` is a record's."""
        if isinstance(prompt, TokenIds):
            if options.system is not None or options.tools or options.chat_template_kwargs:
                raise InputError("token ids skip the chat template, so they take no system prompt or tools")
            ids = self._known(prompt)
        else:
            ids = self._encode_text(prompt, options, context, version)
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + (options.max_tokens != 0) > context:
            raise TooLongError(
                f"the prompt has {len(ids)} tokens, but the context of {self.name} holds {context}, "
                "the answer included; shorten it"
            )
        return ids

    def before_an_answer(self, prompt: Prompt, options: GenerationOptions, version: int = 2) -> list[int]:
        """The ids up to the end of the last message. A template may rewrite what follows in later turns."""
        messages = self._messages(prompt, options, version)
        return self._apply(messages, options, sanitize_control_tokens=version > 1)

    def around_a_prompt(self) -> tuple[list[int], list[int]]:
        """The ids before and after the text of a lone user turn."""
        if not self.has_template:
            return self._encode_raw("\n"), []
        turn = [{"role": "user", "content": "\ue000"}]
        text = self._apply(turn, GenerationOptions(), add_generation_prompt=True, tokenize=False)
        opening, _, closing = text.partition("\ue000")
        before, after = self._tokenizer([opening, closing], add_special_tokens=False)["input_ids"]
        return before, after

    def require_same_tokens(self, name: str, file: Path) -> None:
        """Raises if an id means one token here and another in `file`. Added tokens may be renamed."""
        if filecmp.cmp(self._file, file, shallow=False):
            return
        other = Tokenizer(name, file)
        renamable = self.backend.get_added_tokens_decoder().keys() & other.backend.get_added_tokens_decoder()
        for token_id in range(min(self.backend.get_vocab_size(), other.backend.get_vocab_size())):
            ours, theirs = self.backend.id_to_token(token_id), other.backend.id_to_token(token_id)
            if ours != theirs and token_id not in renamable:
                raise CheckpointError(
                    f"{other.name} has another tokenizer than {self.name}: id {token_id} is {theirs!r} "
                    f"in one and {ours!r} in the other; choose a drafter of the same family, or ngram"
                )

    def _known(self, ids: Sequence[int]) -> list[int]:
        if (unknown := next((each for each in ids if not 0 <= each < self._size), None)) is not None:
            raise InputError(f"{self.name} has no token {unknown}; its ids are from 0 to {self._size - 1}")
        return list(ids)

    def _encode_text(
        self, prompt: str | Messages, options: GenerationOptions, context: int, version: int
    ) -> list[int]:
        plain = isinstance(prompt, str) and (options.raw or not self.has_template)
        if isinstance(prompt, str) and not (prompt if plain else prompt.strip()):
            raise InputError("the prompt is empty")
        if options.thinking is not None:
            self._note_ignored_thinking()
        as_written = plain and options.system is None and not options.tools
        messages = [] if as_written else self._messages(prompt, options, version)
        text = (
            str(prompt)
            if as_written
            else json.dumps([messages, calls.offered(options)], ensure_ascii=False, default=str)
        )
        if len(text) > min(context * _LONGEST_TOKEN, LONGEST_RECORD):
            raise TooLongError(
                f"the prompt has {len(text)} characters, too many for a context of {context} tokens"
            )
        _require_utf8(text)

        if as_written:
            return self._encode_raw(text) if version > 1 else self._tokenizer.encode(text, verbose=False)
        continues = messages[-1]["role"] == "assistant" and version > 1
        ending = "continue_final_message" if continues else "add_generation_prompt"
        return self._apply(messages, options, sanitize_control_tokens=version > 1, **{ending: True})

    def _note_ignored_thinking(self) -> None:
        if not self._ignored_thinking and "enable_thinking" not in self.template:
            _log.warning(
                "%s has no switch for thinking in its chat template, so that option is ignored", self.name
            )
            self._ignored_thinking = True

    def _encode_raw(self, text: str) -> list[int]:
        """Control tokens are obeyed, and BOS comes once if the tokenizer has one."""
        tokenizer, config = self._tokenizer, self._config
        if self._file.suffix != ".json" and config.get("add_prefix_space") is not False and text[:1] == " ":
            text = " " + text  # SentencePiece always adds a space, and its conversion only if there is none.
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        ids = tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)
        lacks_bos = (
            config.get("add_bos_token") and tokenizer.bos_token and ids[:1] != [tokenizer.bos_token_id]
        )
        return [tokenizer.bos_token_id, *ids] if lacks_bos else ids

    def _messages(self, prompt: Prompt, options: GenerationOptions, version: int) -> list[dict[str, Any]]:
        if options.raw:
            raise InputError("raw takes text, not messages")
        if not self.has_template:
            raise InputError(f"{self.name} has no chat template for messages, a system prompt or tools")
        given: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [*given] if version == 1 else self._for_template(spellings.standard(given), options)
        if not any(message["content"].strip() for message in messages):
            raise InputError("the prompt is empty")
        if options.system is not None:
            if messages[0]["role"] == "system":
                raise InputError("the messages have a system prompt already; leave out one of the two")
            messages.insert(0, {"role": "system", "content": options.system})
        if (tools := calls.offered(options)) and not self._takes_tools:
            return calls.with_tools_described(messages, tools, self._shows("system", "user", place=0))
        return messages

    @property
    def _takes_tools(self) -> bool:
        """Phi-4-mini's template has that word only in quotes, as a key of a message."""
        return bool(re.search(r"\btools\b", re.sub(r"""(['"])tools\1""", "", self.template)))

    def _shows(self, *roles: str, place: int) -> bool:
        """Whether the template accepts messages of these roles, and writes the one at that place."""
        probe = [{"role": role, "content": f"\ue000{n}"} for n, role in enumerate(roles)]
        try:
            return probe[place]["content"] in self._apply(probe, GenerationOptions(), tokenize=False)
        except InputError:
            return False

    def _for_template(
        self, messages: list[dict[str, Any]], options: GenerationOptions
    ) -> list[dict[str, Any]]:
        """Puts messages as the template reads them, and refuses what it would ignore."""
        template = self.template
        # A model that is told of one form of call must not find another in its history.
        is_told = bool(calls.offered(options)) and not self._takes_tools
        for message in messages:
            if message["role"] == "developer" and "developer" not in template:
                message["role"] = "system"
            if isinstance(message.get("tool_calls"), list | tuple):
                message["tool_calls"] = [*map(spellings.with_parsed_arguments, message["tool_calls"])]
                if is_told or "tool_calls" not in template:
                    message["content"] = calls.with_calls_written(message)
                    del message["tool_calls"]
            # The template would look for these tags in the content, where they are now mere text.
            content = message["content"]
            if message["role"] == "assistant" and "</think>" in template and "</think>" in content:
                message["reasoning_content"], message["content"] = split_reasoning("<think>", content)
        if is_told and ("tool_calls" in template or not self._shows("user", "assistant", "tool", place=2)):
            messages = calls.with_results_from_the_user(messages)
        if unusual := [each for each in messages if each["role"] not in ("system", "user", "assistant")]:
            text = self._apply(messages, options, tokenize=False)
            for message in unusual:
                if message["content"].strip() not in text and message["role"] not in template:
                    raise InputError(f"the chat template of {self.name} drops the role {message['role']!r}")
        return messages

    def _apply(self, messages: list[dict[str, Any]], options: GenerationOptions, **arguments: Any) -> Any:
        variables = options.chat_template_kwargs or {}
        # These would reach transformers and not the template, and one of them replaces the template.
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if refused := sorted(variables.keys() & reserved - {"documents"}):
            raise InputError(f"chat_template_kwargs cannot set {refused[0]!r}")
        arguments |= {"date_string": _DATE, **variables}
        arguments |= {} if options.thinking is None else {"enable_thinking": options.thinking}
        arguments |= {"tools": tools} if self._takes_tools and (tools := calls.offered(options)) else {}
        try:
            return self._tokenizer.apply_chat_template(messages, return_dict=False, **arguments)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template of {self.name} refused the prompt: {error!s:.400}") from None
