"""The `quantization_config` of a checkpoint: which of its matrices are quantised, and how."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import pydantic
from pydantic import PositiveInt

from tts_jax.errors import CheckpointError, naming, validated

USE_INSTEAD = "use the model's FP8 (e4m3) copy, or its unquantised one with --quantize int8"

MXFP4_RUN = 32


class Quantisation(NamedTuple):
    """How a checkpoint's matrices are stored.

    Attributes:
        block: The rows and columns that share a scale. With 0 columns, it is the whole row.
        scales: What follows a matrix's name in that of its scales.
        kept: The modules that are not quantised, by name or by a pattern after "re:".
    """

    format: Literal["FP8", "MXFP4"]
    block: tuple[int, int]
    scales: str
    kept: tuple[str, ...] = ()


class _Fp8(pydantic.BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    modules_to_not_convert: tuple[str, ...] = ()


class _Weights(pydantic.BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    strategy: Literal["channel"]
    symmetric: Literal[True] = True


class _Activations(pydantic.BaseModel):
    """They are never quantised here, so scales that were stored for them would have no use."""

    dynamic: Literal[True]


class _Group(pydantic.BaseModel):
    weights: _Weights
    input_activations: _Activations | None = None
    output_activations: None = None


class _CompressedTensors(pydantic.BaseModel):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _Group] = pydantic.Field(min_length=1)
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: None = None
    sparsity_config: None = None
    transform_config: None = None

    @pydantic.model_validator(mode="after")
    def _patterns_compile(self) -> Self:
        for name in self.ignore:
            try:
                matches(name, "")
            except re.error as error:
                raise ValueError(f"ignore cannot hold {name!r}: {error}") from None
        return self


def read_quantisation(config: Mapping[str, Any] | None) -> Quantisation | None:
    if not config:
        return None
    method, keys = config.get("quant_method"), {key: x for key, x in config.items() if x not in (None, {})}
    with naming(f"this quantisation ({method!r}) is not supported"):
        match method:
            case "fp8":
                fp8 = validated(_Fp8, keys, CheckpointError)
                return Quantisation("FP8", fp8.weight_block_size, "_scale_inv", fp8.modules_to_not_convert)
            case "compressed-tensors":
                ignored = validated(_CompressedTensors, keys, CheckpointError).ignore
                return Quantisation("FP8", (1, 0), "_scale", ignored)
            case "mxfp4":
                return Quantisation("MXFP4", (1, MXFP4_RUN), "_scales")
        raise CheckpointError(USE_INSTEAD)


def matches(kept: str, module: str) -> bool:
    """Whether an entry of `Quantisation.kept` stands for this module, or for one that holds it."""
    if kept.startswith("re:"):
        return re.match(kept.removeprefix("re:"), module) is not None
    return f"{module}.".startswith(f"{kept}.")
