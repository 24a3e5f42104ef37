"""The bodies of requests. Null is the same as absent, and unknown fields are ignored."""

import abc
import reprlib
from typing import Annotated, Any, Self

import pydantic
from pydantic import AliasChoices, Field, StrictInt

from tts_jax.errors import InputError, validated
from tts_jax.options import GenerationOptions, SamplingOptions, Strings
from tts_jax.server import limits
from tts_jax.text.tokenizer import Prompt, TokenIds

_TOKENS_OF_A_COMPLETION = 16  # The default of OpenAI and of vLLM.

# Fields that would change the reply and are not implemented, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "reasoning_effort": (),
    # vLLM's own.
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "chat_template": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}


class Body(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: x for key, x in given.items() if x is not None} if isinstance(given, dict) else given


class Tokenize(Body, frozen=True):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body, frozen=True):
    tokens: list[StrictInt] = Field(fail_fast=True)


class _StreamOptions(Body, frozen=True):
    include_usage: bool = False


class _TemplateArguments(Body, frozen=True, extra="forbid"):
    enable_thinking: bool | None = None


class Generation(Body, abc.ABC, frozen=True, extra="allow"):
    """What the two completion routes share. `GenerationOptions` checks the sampling settings."""

    n: int = Field(default=1, ge=1)
    seed: int | None = None
    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stop: Strings = ()
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str | None = Field(default=None, min_length=1, max_length=limits.LONGEST_SALT)

    @property
    @abc.abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abc.abstractmethod
    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]: ...

    def options(self, defaults: GenerationOptions) -> GenerationOptions:
        """The request's settings, laid over the server's."""
        extra = self.model_extra or {}
        given = self.model_dump(include={"max_tokens", "stop", "ignore_eos"}, exclude_unset=True)
        given |= {name: extra[name] for name in SamplingOptions.model_fields if name in extra}
        if self.seed is not None:
            given["seed"] = self.seed % 2**64
        return validated(GenerationOptions, defaults.model_dump() | self._options_of_route(defaults) | given)

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _stops_are_bounded(cls, given: Any) -> Any:
        stops = given if isinstance(given, list) else [given]
        if len(stops) > limits.MOST_STOPS:
            raise ValueError(f"there are {len(stops)} stop strings, and the limit is {limits.MOST_STOPS}")
        if any(isinstance(stop, str) and len(stop) > limits.LONGEST_STOP for stop in stops):
            raise ValueError(f"a stop string is over the limit of {limits.LONGEST_STOP} characters")
        return given

    @pydantic.model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL and value not in _NEUTRAL[name]:
                raise ValueError(f"{name} cannot be {reprlib.repr(value)}: the server does not support that")
        if (choices := len(self.prompts) * self.n) > limits.MOST_CHOICES:
            raise ValueError(f"n times the prompts is {choices}, and the limit is {limits.MOST_CHOICES}")
        return self


class Chat(Generation, frozen=True):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()

    @property
    def prompts(self) -> list[Prompt]:
        # A reply comes back with its reasoning under our name, and templates read the other.
        return [[{"reasoning_content": message.get("reasoning"), **message} for message in self.messages]]

    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]:
        thinking = self.chat_template_kwargs.enable_thinking
        return {"logprobs": self.logprobs, "thinking": defaults.thinking if thinking is None else thinking}


def _each_prompt(given: Any) -> list[Prompt]:
    def are_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is int for each in value)

    prompts = given if isinstance(given, list) and not are_ids(given) else [given]
    if not all(isinstance(prompt, str) or are_ids(prompt) for prompt in prompts):
        raise InputError("prompt must be text, a list of token ids, or a list of either")
    return [prompt if isinstance(prompt, str) else TokenIds(prompt) for prompt in prompts]


class Completion(Generation, frozen=True):
    prompt: Annotated[list[Prompt], pydantic.PlainValidator(_each_prompt)]
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        return self.prompt

    @pydantic.field_validator("logprobs")
    @classmethod
    def _no_alternatives(cls, count: int) -> int:
        if count:
            raise ValueError("logprobs must be 0, which gives those of the generated tokens and no others")
        return count

    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]:
        cap = defaults.max_tokens or _TOKENS_OF_A_COMPLETION
        return {"logprobs": self.logprobs is not None, "raw": True, "thinking": None, "max_tokens": cap}
