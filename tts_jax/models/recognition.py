"""Which kind of network a `config.json` describes."""

from collections.abc import Mapping
from typing import Any

from tts_jax.errors import CheckpointError
from tts_jax.models.dflash import DFlashModel
from tts_jax.models.eagle3 import Eagle3Model
from tts_jax.models.language_model import LanguageModel
from tts_jax.models.network import Network
from tts_jax.models.pard import PardModel


def recognise(config: Mapping[str, Any]) -> Network[Any]:
    names = f"{config.get('architectures', '')} {config.get('speculators_model_type', '')}".lower()
    if "peagle" in names:
        raise CheckpointError("P-EAGLE drafters are not supported")
    if "dflash" in names or "dspark" in names or "dflash_config" in config:
        return DFlashModel.from_config(config)
    if "eagle3" in names:
        return Eagle3Model.from_config(config)
    if kind := config.get("speculators_model_type"):
        raise CheckpointError(f"speculators of type {kind!r} are not supported")
    if "draft_vocab_size" in config:
        return Eagle3Model.from_config(config)
    return PardModel.from_config(config) if "pard_token" in config else LanguageModel.from_config(config)
