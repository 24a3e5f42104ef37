"""How 0.1.0 read a drafter's config. Adapters of version 1 were trained for the network that this gave."""

from collections.abc import Collection, Mapping
from typing import Any

from tts_jax.drafters import draft_config
from tts_jax.drafters.dflash import DFlashModel
from tts_jax.drafters.eagle3 import Eagle3Model
from tts_jax.models.network import Network


def config_for(model: Network[Any], config: dict[str, Any]) -> dict[str, Any]:
    """A config that means today what `config` meant then."""
    if isinstance(model, DFlashModel):
        return _without(config, {"causal", "swa_window_size"})
    if isinstance(model, Eagle3Model) and "speculators_model_type" not in config:
        # The key chose whether the head's input is normalised, and what is fed back never was.
        normalised = draft_config.flatten(config).get("norm_output", True)
        return _without(config, {"norm_output"}) | ({} if normalised else {"norm_before_head": False})
    return config


def _without(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {
        key: _without(value, keys) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in keys
    }
