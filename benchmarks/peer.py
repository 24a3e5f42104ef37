"""transformers, timed on the same terms as tts-jax: tokens decoded, with prefill left out."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "static cache": {"cache_implementation": "static"},
    "prompt lookup": {"prompt_lookup_num_tokens": 10},
    "assisted": {"num_assistant_tokens": 20, "assistant_confidence_threshold": 0.4},
    "assisted, 5 drafts": {"num_assistant_tokens": 5, "assistant_confidence_threshold": 0.0},
}
"""Ways to call `generate`. "assisted" has the library's defaults. On a GPU, a static cache is compiled."""

SPECULATIVE = SETTINGS.keys() - {"plain", "static cache"}


class _Stopwatch(transformers.generation.BaseStreamer):
    """Notes when each group of tokens arrives. The prompt comes first."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.arrivals.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        pass


class Peer:
    def __init__(self, target: Any, assistant: Any = None) -> None:
        self._target, self._assistant = target, assistant

    @classmethod
    def load(cls, model: str, drafter: str | None, dtype: str) -> Self:
        return cls(_load(model, dtype), drafter and _load(drafter, dtype))

    @classmethod
    def random(cls, config: Mapping[str, Any]) -> Self:
        described = transformers.AutoConfig.for_model(**config)
        described.eos_token_id = None
        with DEVICE:
            return cls(transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).eval())

    def convert(self, dtype: str) -> None:
        self._target.to(getattr(torch, dtype))

    def decode(
        self,
        setting: str,
        prompt: Sequence[int],
        temperature: float,
        max_tokens: int,
        seed: int,
        rows: int = 1,
    ) -> tuple[int, float]:
        """Tokens and seconds after the first pass of the target, which reads the prompt too."""
        options = dict(SETTINGS[setting])
        if "num_assistant_tokens" in options:
            self._assistant.generation_config.update(**options)
            options["assistant_model"] = self._assistant
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        tokens, stopwatch = torch.tensor([prompt] * rows, device=DEVICE), _Stopwatch()
        torch.manual_seed(seed)
        self._target.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_tokens,
            do_sample=temperature > 0,
            streamer=stopwatch,
            **sampling,
            **options,
        )
        times, counts = zip(*stopwatch.arrivals[1:], strict=True)
        return sum(counts[1:]), times[-1] - times[0]


def _load(name: str, dtype: str) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(DEVICE)
