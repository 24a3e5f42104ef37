from . import verify
from .adapt.learner import Adapter, Learner, clipped_adam
from .adapt.parameters import FullWeights, LoRA
from .api import Engine, load
from .core.sampling import Sampling
from .core.tree import Tree
from .decoding.compose import decoder
from .decoding.decoder import Decoder
from .decoding.rollout import Rollout, rollout
from .decoding.state import RoundInfo, State, Status, StepInfo
from .drafters.base import Weights
from .drafters.model import ModelDrafter
from .drafters.ngram import NgramDrafter
from .errors import CheckpointError, DeviceMemoryError, Error, InputError, NumericalError
from .loading.checkpoint import load_drafter, load_model
from .loading.export import export
from .models.language_model import LanguageModel
from .models.sharding import shardings
from .serving.answer import Result, Stats
from .serving.chat import Chat

__version__: str

__all__ = [
    "Adapter",
    "Chat",
    "CheckpointError",
    "Decoder",
    "DeviceMemoryError",
    "Engine",
    "Error",
    "FullWeights",
    "InputError",
    "LanguageModel",
    "Learner",
    "LoRA",
    "ModelDrafter",
    "NgramDrafter",
    "NumericalError",
    "Result",
    "Rollout",
    "RoundInfo",
    "Sampling",
    "State",
    "Stats",
    "Status",
    "StepInfo",
    "Tree",
    "Weights",
    "clipped_adam",
    "decoder",
    "export",
    "load",
    "load_drafter",
    "load_model",
    "rollout",
    "shardings",
    "verify",
]
