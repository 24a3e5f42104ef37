"""Which of a drafter's weights train, and how trained values reach its layers.

Parameters are float32 arrays by name. `serve` and `attach` take them with a leading axis of
adapters.
"""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from tts_jax.models.matmul import LowRank, contract
from tts_jax.models.network import INTEGER_TENSORS, Tensors


class Parameterisation(Protocol):
    learning_rate: ClassVar[float]

    def fresh(self, tensors: Tensors) -> Tensors:
        """Parameters under which the drafter behaves as its own `tensors` make it."""

    def serve(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        """The parameters in the form that drafting reads."""

    def attach(self, served: Tensors, tensors: Tensors) -> Tensors:
        """The drafter's tensors with served parameters in effect, at no cost."""

    def merge(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        """The tensors that one adapter changes, in float32, with its changes in them."""


@dataclasses.dataclass(frozen=True)
class LoRA:
    """Adds `alpha / rank * B @ A` to each of the named projections."""

    learning_rate: ClassVar[float] = 6e-4

    rank: int = 16
    alpha: float = 32.0
    projections: tuple[str, ...] = ("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

    def fresh(self, tensors: Tensors) -> Tensors:
        layers = self._layers(tensors)
        widest = max(tensors[f"{layer}.weight"].shape[1] for layer in layers)
        noise = jax.random.uniform(jax.random.key(0), (len(layers), self.rank, widest), minval=-1)
        parameters = {}
        for index, layer in enumerate(layers):
            outputs, inputs = tensors[f"{layer}.weight"].shape
            parameters[f"{layer}.lora_A.weight"] = noise[index, :, :inputs] * inputs**-0.5
            parameters[f"{layer}.lora_B.weight"] = jnp.zeros((outputs, self.rank))
        return parameters

    def serve(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        scale = self.alpha / self.rank
        return {name: x * scale if ".lora_B." in name else x for name, x in parameters.items()}

    def attach(self, served: Tensors, tensors: Tensors) -> Tensors:
        adapted = {
            f"{layer}.weight": LowRank(
                tensors[f"{layer}.weight"], served[f"{layer}.lora_A.weight"], served[f"{layer}.lora_B.weight"]
            )
            for layer in self._layers(tensors)
        }
        return {**tensors, **adapted}

    def merge(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        served = self.serve(parameters, tensors)
        return {
            f"{layer}.weight": tensors[f"{layer}.weight"].astype(jnp.float32)
            + contract("or,ri->oi", served[f"{layer}.lora_B.weight"], served[f"{layer}.lora_A.weight"])
            for layer in self._layers(tensors)
        }

    def _layers(self, tensors: Tensors) -> list[str]:
        endings = tuple(f".{projection}.weight" for projection in self.projections)
        return sorted(name.removesuffix(".weight") for name in tensors if name.endswith(endings))


@dataclasses.dataclass(frozen=True)
class FullWeights:
    """Trains every tensor whose name starts with nothing in `frozen`. All rows share one copy.

    By default, a drafter that reads features keeps the layers that take them in, and its embedding.
    """

    learning_rate: ClassVar[float] = 1e-5

    frozen: tuple[str, ...] = ("fc", "hidden_norm", "input_norm", "target_proj", "embed_tokens")

    def fresh(self, tensors: Tensors) -> Tensors:
        frozen = (*self.frozen, *INTEGER_TENSORS)
        return {name: x.astype(jnp.float32) for name, x in tensors.items() if not name.startswith(frozen)}

    def serve(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        return {name: x.astype(tensors[name].dtype) for name, x in parameters.items()}

    def attach(self, served: Tensors, tensors: Tensors) -> Tensors:
        return {**tensors, **{name: x.squeeze(0) for name, x in served.items()}}

    def merge(self, parameters: Tensors, tensors: Tensors) -> Tensors:
        return parameters
