from . import verify
from .adapt.learner import Adapter, Learner, clipped_adam
from .adapt.parameters import FullWeights, LoRA
from .api import Engine, load
from .chat import Chat
from .checkpoints.checkpoint import load_drafter, load_model
from .checkpoints.export import export
from .drafters.base import Weights
from .drafters.model import ModelDrafter
from .drafters.ngram import NgramDrafter
from .engine.compose import decoder
from .engine.decoder import Decoder
from .engine.rollout import Rollout, rollout
from .engine.state import RoundInfo, State, Status, StepInfo
from .errors import CheckpointError, DeviceMemoryError, Error, InputError, NumericalError
from .models.language_model import LanguageModel
from .models.sharding import shardings
from .runtime.answer import Result, Stats
from .sampling import Sampling
from .tree import Tree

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
