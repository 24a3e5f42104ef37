"""Every option, declared once for Python, the command line and run files.

None means "not given": the checkpoint or the device decides. This module does not import JAX, so
a bad option is reported at once.
"""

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

    model: _Name = DEFAULT_MODEL
    drafter: _Name = "auto"
    chat_template: str | None = Field(default=None, min_length=1)
    generation_config: Literal["all", "sampling"] = "all"
    dtype: Literal["float32", "bfloat16"] | None = None
    quantize: Literal["int8"] | None = None
    mesh: MeshShape | None = None
    drafter_window: int | None = Field(default=None, ge=1)
    drafter_taps: tuple[int, ...] | None = None
    int8_drafter: bool | None = None
    verify: Literal["spectr-gbv", "balanced", "coupled", "token", "spectr", "gbv"] = "spectr-gbv"
    drafts: int | None = Field(default=None, ge=1, le=32)
    draft_length: int | None = Field(default=None, ge=1, le=64)
    stride: int | None = Field(default=None, ge=1, le=64)
    batch_size: int | None = Field(default=None, ge=1, le=1024)
    adapt: Literal["auto", "on", "off"] = "auto"
    adapt_scope: Literal["run", "request"] = "run"
    adapt_weights: Literal["lora", "full"] | None = None
    adapt_timing: Literal["immediate", "pipelined"] = "immediate"
    adapt_rounds: Literal["all", "latest"] = "all"
    adapt_loss: Literal["kl", "acceptance"] = "kl"
    adapt_proximity: float = Field(default=0.0, ge=0)
    adapt_depth_decay: float | None = Field(default=None, gt=0, le=1)
    lora_rank: int | None = Field(default=None, ge=1, le=256)
    learning_rate: float | None = Field(default=None, gt=0)
    adapter: Path | None = None

    @pydantic.model_validator(mode="after")
    def _tree_is_bounded(self) -> Self:
        if (size := (self.drafts or 1) * (self.draft_length or 1)) > MAX_DRAFTED_TOKENS:
            raise ValueError(f"drafts times draft_length is {size}; the limit is {MAX_DRAFTED_TOKENS}")
        return self


class SamplingOptions(Options, frozen=True):
    """The settings that a checkpoint's generation config can supply."""

    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_k: Annotated[int | None, pydantic.BeforeValidator(spellings.top_k)] = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1e-3, le=1e3)
    presence_penalty: float | None = Field(default=None, ge=-1e3, le=1e3)
    frequency_penalty: float | None = Field(default=None, ge=-1e3, le=1e3)


class GenerationOptions(SamplingOptions, frozen=True):
    """What one call generates."""

    seed: int | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=0)
    stop: Strings = ()
    ignore_eos: bool = False
    raw: bool = False
    system: str | None = None
    thinking: bool | None = None
    chat_template_kwargs: Annotated[dict[str, Any], _FROM_JSON] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    logit_bias: Annotated[dict[_TokenId, _Bias], Field(max_length=MAX_BIASED_TOKENS), _FROM_JSON] | None = (
        None
    )
    json_schema: Annotated[dict[str, Any], pydantic.BeforeValidator(spellings.schema)] | None = None
    regex: str | None = Field(default=None, min_length=1)
    tools: Annotated[list[dict[str, Any]], pydantic.BeforeValidator(spellings.tools)] | None = None
    tool_choice: Annotated[str, pydantic.BeforeValidator(spellings.tool_choice)] = "auto"
    parallel_tool_calls: bool = True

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

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, lt=2**16)
    api_key: pydantic.SecretStr | None = Field(default=None, min_length=1)
    max_queue: int = Field(default=1024, ge=1)


class PlanOptions(Options, frozen=True):
    """The devices and the length that `plan` assumes. `bandwidth` is in bytes a second."""

    device_memory: pydantic.ByteSize | None = Field(default=None, gt=0)
    bandwidth: pydantic.ByteSize | None = Field(default=None, gt=0)
    context: int | None = Field(default=None, ge=1, le=2**30)


class DistillOptions(Options, frozen=True):
    """What `distill` trains, on what, and for how long."""

    model: _Name = DEFAULT_MODEL
    kind: Literal["dflash", "eagle3", "pard", "model"]
    output: Path
    prompts: Path | None = None
    prompt_field: str | None = None
    texts: Path | None = None
    base: _Name | None = None
    minutes: float = Field(default=30, gt=0)
    resume: bool = False
    steps: int | None = Field(default=None, ge=1)
    answers: int | None = Field(default=None, ge=2)
    length: int = Field(default=256, ge=8, le=32_768)
    draft_length: int = Field(default=7, ge=1, le=64)
    layers: int | None = Field(default=None, ge=1, le=256)
    draft_vocabulary: int = Field(default=32_000, ge=2)
    roots: int = Field(default=32, ge=1, le=1024)
    batch_size: int = Field(default=1, ge=1, le=1024)
    learning_rate: float | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    dtype: Literal["float32", "bfloat16"] | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)

    @pydantic.model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.prompts and self.texts:
            raise ValueError("give prompts or texts, not both")
        if self.base and self.kind not in ("pard", "model"):
            raise ValueError(f"base is for the kinds pard and model, not {self.kind}")
        return self
