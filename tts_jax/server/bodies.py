"""The bodies of requests. Null is the same as absent, and unknown fields are ignored."""

import abc
import reprlib
from typing import Annotated, Any, Self

import pydantic
from pydantic import AliasChoices, Field, StrictInt

from tts_jax.errors import InputError, validated
from tts_jax.options import MAX_TOP_LOGPROBS, GenerationOptions, SamplingOptions, Strings
from tts_jax.server import limits
from tts_jax.text.messages import TokenIds, are_ids
from tts_jax.text.tokenizer import Prompt

_TOKENS_OF_A_COMPLETION = 16  # The default of OpenAI and of vLLM.

# These are passed on as they come, for `GenerationOptions` to check.
_OPTIONS = (*SamplingOptions.model_fields, "logit_bias", "response_format", "json_schema", "regex")

# Fields that would change the reply and are not implemented, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "best_of": (1,),
    "function_call": ("auto", "none"),
    "functions": ([],),
    "reasoning_effort": (),
    # vLLM's own.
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


class _StructuredOutputs(Body, frozen=True, extra="forbid"):
    """vLLM's form."""

    json_schema: Any = Field(default=None, alias="json")
    regex: Any = None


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
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: Any = None
    guided_regex: Any = None

    @property
    @abc.abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abc.abstractmethod
    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]: ...

    def options(self, defaults: GenerationOptions) -> GenerationOptions:
        """The request's settings, laid over the server's."""
        extra = self.model_extra or {}
        given = self.model_dump(include={"max_tokens", "stop", "ignore_eos"}, exclude_unset=True)
        given |= {"json_schema": self.guided_json, "regex": self.guided_regex}
        given |= self.structured_outputs.model_dump(exclude_none=True)
        given |= {name: extra[name] for name in _OPTIONS if name in extra}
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
    top_logprobs: Any = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None

    @property
    def prompts(self) -> list[Prompt]:
        # A reply comes back with its reasoning under our name, and templates read the other.
        return [[{"reasoning_content": message.get("reasoning"), **message} for message in self.messages]]

    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]:
        if (self.model_extra or {}).get("echo"):
            raise InputError("echo is for /v1/completions")
        names = {"logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"}
        variables = (defaults.chat_template_kwargs or {}) | self.chat_template_kwargs
        thinking = variables.pop("enable_thinking", None)
        return self.model_dump(include=names, exclude_none=True) | {
            "thinking": defaults.thinking if thinking is None else thinking,
            "chat_template_kwargs": variables or None,
        }


def _each_prompt(given: Any) -> list[Prompt]:
    prompts = given if isinstance(given, list) and given and not are_ids(given) else [given]
    if not all(isinstance(prompt, str) or are_ids(prompt) or prompt == [] for prompt in prompts):
        raise InputError("prompt must be text, a list of token ids, or a list of either")
    return [prompt if isinstance(prompt, str) else TokenIds(prompt) for prompt in prompts]


class Completion(Generation, frozen=True):
    prompt: Annotated[list[Prompt], pydantic.PlainValidator(_each_prompt)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        return self.prompt

    def _options_of_route(self, defaults: GenerationOptions) -> dict[str, Any]:
        return {
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs or 0,
            "echo": self.echo,
            "raw": True,
            "thinking": None,
            "chat_template_kwargs": None,
            "max_tokens": defaults.max_tokens or _TOKENS_OF_A_COMPLETION,
        }
