"""What a checkpoint's generation config says, beside its sampling defaults and its end tokens."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from tts_jax.errors import CheckpointError, TooLongError, validated
from tts_jax.options import DEFAULT_MAX_TOKENS, Strings

# The keys that would change the distribution or the end, each with its value for "off".
_NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("top_h", "max_time", "exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "dola_layers")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    "token_healing": False,
}
# Old versions of transformers wrote out their default.
_UNSET_MAX_LENGTH = 20


class GenerationConfig(pydantic.BaseModel, frozen=True):
    suppress_tokens: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = ()
    stop_strings: Strings = ()
    max_new_tokens: pydantic.PositiveInt | None = None
    max_length: pydantic.PositiveInt = _UNSET_MAX_LENGTH

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in stored.items() if value not in (None, [], {})}
        if refused := [key for key, off in _NOT_IMPLEMENTED.items() if given.get(key, off) != off]:
            raise CheckpointError(
                f"it sets {', '.join(refused)}, which tts-jax does not implement; "
                "add --generation-config sampling to take only its sampling defaults and end tokens"
            )
        return validated(cls, given, CheckpointError)

    def cap(self, prompt_tokens: int) -> int:
        """The longest answer, for a request that sets none."""
        if self.max_new_tokens or self.max_length == _UNSET_MAX_LENGTH:
            return self.max_new_tokens or DEFAULT_MAX_TOKENS
        if prompt_tokens >= self.max_length:
            raise TooLongError(
                f"the prompt has {prompt_tokens} tokens, but the generation config has max_length "
                f"{self.max_length}; give max_tokens"
            )
        return min(self.max_length - prompt_tokens, DEFAULT_MAX_TOKENS)
