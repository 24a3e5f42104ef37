from . import verify
from .adapt.learner import Adapter, Learner, clipped_adam
from .adapt.parameters import FullWeights, LoRA
from .api import Engine, load
from .bench.run import benchmark
from .core.sampling import Sampling
from .core.transcript import Transcript
from .core.tree import Tree
from .decoding.compose import decoder
from .decoding.decoder import Decoder
from .decoding.rollout import Rollout, rollout
from .decoding.state import RoundInfo, State, Status, StepInfo
from .drafters.base import Drafter, DraftRequest, Observation, Proposal, Shape, TrainableDrafter, Weights
from .drafters.memory import Memoriser, MemoryDrafter
from .drafters.model import ModelDrafter
from .drafters.ngram import NgramDrafter
from .drafters.proposals import propose_from_logits, propose_guesses
from .errors import CheckpointError, DeviceMemoryError, Error, InputError, NumericalError
from .loading.checkpoint import load_drafter, load_model
from .loading.export import export
from .loading.saving import save_model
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
    "DraftRequest",
    "Drafter",
    "Engine",
    "Error",
    "FullWeights",
    "InputError",
    "LanguageModel",
    "Learner",
    "LoRA",
    "Memoriser",
    "MemoryDrafter",
    "ModelDrafter",
    "NgramDrafter",
    "NumericalError",
    "Observation",
    "Proposal",
    "Result",
    "Rollout",
    "RoundInfo",
    "Sampling",
    "Shape",
    "State",
    "Stats",
    "Status",
    "StepInfo",
    "TrainableDrafter",
    "Transcript",
    "Tree",
    "Weights",
    "benchmark",
    "clipped_adam",
    "decoder",
    "export",
    "load",
    "load_drafter",
    "load_model",
    "propose_from_logits",
    "propose_guesses",
    "rollout",
    "save_model",
    "shardings",
    "verify",
]
