"""Every option, declared once for Python, the command line and run files.

None means "not given": the checkpoint or the device decides. This module does not import JAX, so
a bad option is reported at once.
"""

import enum
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from tts_jax import spellings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_MAX_TOKENS = 32_768
MAX_DRAFTED_TOKENS = 512
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 300
PROMPT_FIELD = "The field of each record that holds its prompt."

_Name = Annotated[
    str, pydantic.BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)
]
Strings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    pydantic.BeforeValidator(lambda value: (value,) if isinstance(value, str) else value or ()),
]
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_FROM_JSON = pydantic.BeforeValidator(spellings.from_json)
_MODELS_OWN, _PLANNED = "the model's", "chosen as it runs"


class Section(enum.Enum):
    """A heading of `--help`. Calling one declares an option with a flag; any other has only its key."""

    FILES = "Input and output"
    SERVER = "Server"
    MODELS = "Models"
    SAMPLING = "Sampling"
    STRUCTURE = "Structured output and tools"
    SCORING = "Log-probabilities"
    SPECULATION = "Speculation"
    TRAINING = "Training"
    HOSTS = "Several hosts"

    def __call__(
        self, description: str, default: Any = None, *, value: str = "", unset: str = "", **limits: Any
    ) -> Any:
        """In the help, `value` is the word after the flag, and `unset` says what happens without it."""
        wording: dict[str, Any] = {"section": self.value, "value": value, "unset": unset}
        return Field(default, description=description, json_schema_extra=wording, **limits)


class Options(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A group of options."""


class MeshShape(Options, frozen=True):
    """How many ways the rows, the experts and each matrix are split, written as "tensor=4,expert=2"."""

    data: int = Field(default=1, ge=1, le=2**16)
    expert: int = Field(default=1, ge=1, le=2**16)
    tensor: int = Field(default=1, ge=1, le=2**16)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        axes = {name.strip(): size for name, _, size in (part.partition("=") for part in given.split(","))}
        if axes.keys() - cls.model_fields.keys() or len(axes) <= given.count(","):
            raise ValueError(f"the mesh {given!r} is not like tensor=4,expert=2,data=1, with each axis once")
        return axes

    @property
    def size(self) -> int:
        return self.data * self.expert * self.tensor

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in reversed([*self]) if size > 1) or "tensor=1"


class EngineOptions(Options, frozen=True):
    """The models, and how speculation runs. No option of the drafter or the rule changes the distribution."""

    model: _Name = Section.MODELS(
        "A Hub id, which @revision may follow, or a folder.", DEFAULT_MODEL, value="NAME"
    )
    drafter: _Name = Section.MODELS(
        "What guesses the next tokens: a Hub id, a folder, mtp, memory, ngram, none or auto.",
        "auto",
        value="NAME",
    )
    chat_template: str | None = Field(default=None, min_length=1)
    generation_config: Literal["all", "sampling"] = Section.MODELS(
        "How much of the model's generation_config.json to obey.", "all"
    )
    dtype: Literal["float32", "bfloat16"] | None = Section.MODELS("The precision.", unset="by device")
    quantize: Literal["int8"] | None = Section.MODELS(
        "Quantise the model, which changes its output a little.", unset="off"
    )
    mesh: MeshShape | None = Section.MODELS(
        "How to split the work, such as tensor=4,expert=2 or data=8.", value="AXES", unset="all devices"
    )
    drafter_window: int | None = Field(default=None, ge=1)
    drafter_taps: tuple[int, ...] | None = None
    int8_drafter: bool | None = Section.MODELS(
        "Quantise the drafter. The output's distribution stays the same.", unset="by device"
    )
    verify: Literal["spectr-gbv", "balanced", "coupled", "token", "spectr", "gbv"] = Section.SPECULATION(
        "The rule that accepts drafts.", "spectr-gbv"
    )
    drafts: int | None = Section.SPECULATION("Drafts in each round.", unset=_PLANNED, ge=1, le=32)
    draft_length: int | None = Section.SPECULATION("Tokens in each draft.", unset=_PLANNED, ge=1, le=64)
    stride: int | None = Section.SPECULATION(
        "Rounds between updates of the drafter.", unset=_PLANNED, ge=1, le=64
    )
    batch_size: int | None = Section.MODELS(
        "The most prompts decoded at once.", unset="by device and memory", ge=1, le=1024
    )
    adapt: Literal["auto", "on", "off"] = Section.SPECULATION(
        "Train the drafter while it drafts; auto does so while that saves time.", "auto"
    )
    adapt_scope: Literal["run", "request"] = Section.SPECULATION(
        "How long the drafter keeps what it learns.", "run"
    )
    join_memory: bool = Section.SPECULATION("Let the memory draft where it is confident.", False)
    adapt_weights: Literal["lora", "full"] | None = None
    adapt_timing: Literal["immediate", "pipelined"] = "immediate"
    adapt_rounds: Literal["all", "latest"] = "all"
    adapt_loss: Literal["kl", "acceptance"] = "kl"
    adapt_proximity: float = Field(default=0.0, ge=0)
    adapt_depth_decay: float | None = Field(default=None, gt=0, le=1)
    lora_rank: int | None = Field(default=None, ge=1, le=256)
    learning_rate: float | None = Section.SPECULATION("The drafter's step size.", unset="by drafter", gt=0)
    adapter: Path | None = Section.SPECULATION("Start from what --save-adapter saved.", value="DIR")

    @pydantic.model_validator(mode="after")
    def _tree_is_bounded(self) -> Self:
        if (size := (self.drafts or 1) * (self.draft_length or 1)) > MAX_DRAFTED_TOKENS:
            raise ValueError(f"drafts times draft_length is {size}; the limit is {MAX_DRAFTED_TOKENS}")
        if self.join_memory and self.adapt == "off":
            raise ValueError("the memory learns, so join_memory cannot go with adapt 'off'")
        return self


class SamplingOptions(Options, frozen=True):
    """The settings that a checkpoint's generation config can supply."""

    temperature: float | None = Section.SAMPLING(
        "Higher is more varied, and 0 is greedy.", unset=f"{_MODELS_OWN}, else 0.7", ge=0, le=1e6
    )
    top_k: Annotated[int | None, pydantic.BeforeValidator(spellings.top_k)] = Section.SAMPLING(
        "Keep the N likeliest tokens; 0 is off.", unset=_MODELS_OWN, ge=0, lt=2**31
    )
    top_p: float | None = Section.SAMPLING(
        "Keep the likeliest tokens whose probabilities add up to X; 1 is off.", unset=_MODELS_OWN, ge=0, le=1
    )
    min_p: float | None = Section.SAMPLING(
        "Keep tokens at least X times as likely as the best; 0 is off.", unset=_MODELS_OWN, ge=0, le=1
    )
    repetition_penalty: float | None = Section.SAMPLING(
        "Discourage the tokens of the prompt and the answer; 1 is off.", unset=_MODELS_OWN, ge=1e-3, le=1e3
    )
    presence_penalty: float | None = Section.SAMPLING(
        "Discourage the tokens of the answer; 0 is off.", unset=_MODELS_OWN, ge=-1e3, le=1e3
    )
    frequency_penalty: float | None = Section.SAMPLING(
        "Discourage a token more each time that the answer has it; 0 is off.",
        unset=_MODELS_OWN,
        ge=-1e3,
        le=1e3,
    )


class GenerationOptions(SamplingOptions, frozen=True):
    """What one call generates."""

    seed: int | None = Section.SAMPLING("The same seed repeats a run.", unset="random", ge=0)
    max_tokens: int | None = Section.SAMPLING(
        "The longest answer.", unset=f"{_MODELS_OWN}, else {DEFAULT_MAX_TOKENS}", ge=0
    )
    stop: Strings = Section.SAMPLING("End the answer before this text.", ())
    ignore_eos: bool = Section.SAMPLING("Go on past the model's end tokens.", False)
    raw: bool = Section.FILES("Skip the chat template.", False)
    system: str | None = Section.FILES("A system prompt.")
    thinking: bool | None = Section.FILES("Switch a reasoning model's thinking on or off.", unset=_MODELS_OWN)
    chat_template_kwargs: Annotated[dict[str, Any], _FROM_JSON] | None = Section.FILES(
        'Arguments for the chat template, such as {"reasoning_effort": "low"}.', value="JSON"
    )
    logprobs: bool = Section.SCORING("Add each token's log-probability to the results.", False)
    top_logprobs: int = Section.SCORING(
        "Add the N likeliest tokens at each position to the results.", 0, ge=0, le=MAX_TOP_LOGPROBS
    )
    echo: bool = Section.SCORING(
        "Add the prompt's log-probabilities to the results. With --max-tokens 0, only score the prompt.",
        False,
    )
    logit_bias: Annotated[dict[_TokenId, _Bias], Field(max_length=MAX_BIASED_TOKENS), _FROM_JSON] | None = (
        Section.SAMPLING('What to add to the logits of token ids, such as {"198": -100}.', value="JSON")
    )
    json_schema: Annotated[dict[str, Any], pydantic.BeforeValidator(spellings.schema)] | None = (
        Section.STRUCTURE("Answer with JSON that meets this schema.", value="FILE")
    )
    regex: str | None = Section.STRUCTURE("Answer with text that matches.", value="PATTERN", min_length=1)
    tools: Annotated[list[dict[str, Any]], pydantic.BeforeValidator(spellings.tools)] | None = (
        Section.STRUCTURE("The functions that the model may call, as JSON in OpenAI's form.", value="FILE")
    )
    tool_choice: Annotated[str, pydantic.BeforeValidator(spellings.tool_choice)] = Section.STRUCTURE(
        "auto, none, required, or the name of the function to call.", "auto", value="NAME"
    )
    parallel_tool_calls: bool = Section.STRUCTURE("Allow several calls in one answer.", True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_response_format(cls, given: Any) -> Any:
        return spellings.without_response_format(given) if isinstance(given, Mapping) else given

    @pydantic.model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.raw and (self.system is not None or self.thinking is not None):
            raise ValueError("raw skips the chat template, so it cannot go with system or thinking")
        if self.raw and (self.tools or self.chat_template_kwargs):
            raise ValueError(
                "raw skips the chat template, so it cannot go with tools or chat_template_kwargs"
            )
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens cannot be 0 without echo, since there would be nothing to give")
        if self.json_schema is not None and self.regex:
            raise ValueError("give json_schema or regex, not both")
        if self.ignore_eos and self.is_constrained:
            raise ValueError(
                "ignore_eos cannot go with a schema, a regex or a required call, which end the text"
            )
        return self

    @property
    def demands_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None or self.demands_a_call

    def seeded(self) -> Self:
        return self.model_copy(update={"seed": secrets.randbits(32)}) if self.seed is None else self


class ServerOptions(Options, frozen=True):
    """Where `serve` listens, and whom it lets in. Port 0 is any free one."""

    host: str = Section.SERVER("Any but loopback needs a key.", "127.0.0.1", value="ADDRESS", min_length=1)
    port: int = Section.SERVER("0 is any free one.", 8000, ge=0, lt=2**16)
    api_key: pydantic.SecretStr | None = Section.SERVER(
        "What clients must send as a bearer token.", value="KEY", unset="$TTS_JAX_API_KEY", min_length=1
    )
    max_queue: int = Section.SERVER("The most answers running or waiting.", 1024, ge=1)


class PlanOptions(Options, frozen=True):
    """The devices and the length that `plan` assumes. `bandwidth` is in bytes a second."""

    device_memory: pydantic.ByteSize | None = Section.MODELS(
        "The memory of one device, such as 80GB.", value="SIZE", unset="that of the devices here", gt=0
    )
    bandwidth: pydantic.ByteSize | None = Section.MODELS(
        "What a device reads in a second, such as 3.35TB.", value="SIZE", unset="by device", gt=0
    )
    context: int | None = Section.MODELS(
        "Tokens in a prompt and its answer.",
        unset=f"{_MODELS_OWN}, up to {DEFAULT_MAX_TOKENS}",
        ge=1,
        le=2**30,
    )


class ExportOptions(Options, frozen=True):
    """What `export` merges, and where it writes."""

    drafter: _Name = Section.FILES("The Hub id or folder that the adapter was learned on.", ..., value="NAME")
    adapter: Path = Section.FILES("A folder that --save-adapter wrote.", ..., value="DIR")
    output: Path = Section.FILES("A new folder.", ..., value="DIR")


class DistillOptions(Options, frozen=True):
    """What `distill` trains, on what, and for how long."""

    model: _Name = Section.MODELS("The target: a Hub id or a folder.", DEFAULT_MODEL, value="NAME")
    kind: Literal["dflash", "eagle3", "pard", "model"] = Section.MODELS("The kind of drafter.", ...)
    output: Path = Section.FILES("A new folder for the drafter.", ..., value="DIR")
    prompts: Path | None = Section.FILES("A file of prompts.", unset="the target writes them")
    prompt_field: str | None = Section.FILES(PROMPT_FIELD, value="NAME")
    texts: Path | None = Section.FILES("A file of texts, or the output of an earlier run.")
    base: _Name | None = Section.MODELS(
        "What pard or model starts from.", value="NAME", unset="some layers of the target"
    )
    minutes: float = Section.TRAINING("The time for the whole command.", 30, gt=0)
    resume: bool = Section.FILES("Go on from the latest checkpoint in --output.", False)
    steps: int | None = Field(default=None, ge=1)
    answers: int | None = Field(default=None, ge=2)
    length: int = Section.TRAINING("Tokens in a text, its prompt included.", 256, ge=8, le=32_768)
    draft_length: int = Section.TRAINING("Tokens in a draft.", 7, ge=1, le=64)
    layers: int | None = Section.MODELS("The drafter's layers.", unset="by kind", ge=1, le=256)
    draft_vocabulary: int = Field(default=8192, ge=2)
    kept_gib: float = Field(default=4, ge=0)
    roots: int = Field(default=32, ge=1, le=1024)
    batch_size: int | None = Section.TRAINING("Texts in a step.", unset="by kind", ge=1, le=1024)
    learning_rate: float | None = Section.TRAINING("The step size at its peak.", unset="by kind", gt=0)
    temperature: float | None = Section.TRAINING(
        "That of the target's answers.", unset=_MODELS_OWN, ge=0, le=1e6
    )
    dtype: Literal["float32", "bfloat16"] | None = Section.MODELS("The precision.", unset="by device")
    seed: int = Section.TRAINING("The seed of the answers and the weights.", 0, ge=0, lt=2**32)

    @pydantic.model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.prompts and self.texts:
            raise ValueError("give prompts or texts, not both")
        if self.base and self.kind not in ("pard", "model"):
            raise ValueError(f"base is for the kinds pard and model, not {self.kind}")
        return self
