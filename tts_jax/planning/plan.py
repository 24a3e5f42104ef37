"""What the planner may choose, what it is told, and what it decides."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from tts_jax.drafters.base import Shape


class Menu(NamedTuple):
    """What is left to the planner once the user's options are obeyed.

    Attributes:
        shapes: The rounds that it may draft. The first is the device's guess.
        plain: Whether it may decode without drafting.
        drafts: Whether it has a drafter.
        adapt: Whether the drafter trains.
        stride: S, the rounds that an update learns from.
        spaces_updates: Whether more than S rounds may pass between two updates.
        patience: The rounds before training is tried on a drafter that is doing well.
        pretrained: Whether the drafter has an adapter before any training.
        defers_trials: Whether a trial of training waits for the next opening, so that its programs
            are not compiled before one is due.
    """

    shapes: tuple[Shape, ...]
    plain: bool = False
    drafts: bool = True
    adapt: Literal["auto", "on", "off"] = "off"
    stride: int = 5
    spaces_updates: bool = False
    patience: int = 0
    pretrained: bool = False
    defers_trials: bool = False


class Work(NamedTuple):
    """One compiled round. Its shape is None for plain decoding."""

    shape: Shape | None
    adapted: bool = False

    @property
    def most_tokens(self) -> int:
        return 1 + (self.shape.length if self.shape else 0)


class Needs(NamedTuple):
    """What must be compiled for the planner's choices.

    Attributes:
        works: What its plans may run.
        adapted: Whether the drafter may read without an adapter, with one, or both.
        trains: Whether an update may follow the adapted works.
    """

    works: tuple[Work, ...]
    adapted: tuple[bool, ...] = (False,)
    trains: bool = False


Revision = Literal["keep", "roll back", "forget"]
"""The adapter that was audited becomes the last good one; that one comes back; or both are dropped."""


class Plan(NamedTuple):
    """The next round.

    Attributes:
        work: Its program.
        min_gain: Replaces that of its shape.
        update: Whether an update on the latest S rounds follows.
        audit: Whether the starting weights and the last good adapter are scored on those rounds too.
        revision: What is done to the adapter first.
    """

    work: Work
    min_gain: float = 0.0
    update: bool = False
    audit: bool = False
    revision: Revision | None = None


class Audit(NamedTuple):
    """How well each version of the drafter agreed with the target on the same rounds."""

    current: float
    starting: float
    last_good: float | None = None


class Outcome(NamedTuple):
    """What came of a plan.

    Attributes:
        counts: The tokens committed; 0 where a row was idle, or was cut short by its end.
        drafter_passes: How many times the drafter ran, where that varies.
    """

    counts: Int[np.ndarray, " B"]
    drafter_passes: int
    audit: Audit | None = None


class Cost(NamedTuple):
    """Seconds for one round: a part that is always paid, and one for each pass of the drafter."""

    fixed: float
    per_pass: float = 0.0


class Costs(Protocol):
    """At the present load."""

    def round(self, work: Work) -> Cost: ...

    def update(self, work: Work) -> float: ...
