"""When `adapt = "auto"` trains the drafter: in trials, and then for as long as that pays."""

import numpy as np

from tts_jax.planning.forecast import Forecast
from tts_jax.planning.plan import Audit, Menu, Revision, Work
from tts_jax.planning.shapes import Shapes

_TRIAL_UPDATES = 16
_UPDATES_PER_AUDIT = 4
_AUDIT_MEMORY = 0.8
_LONGEST_PERIOD = 128

# Training has multiplied a mismatched drafter's odds by about this much, and done nothing on short
# answers for one whose odds were past these.
_HOPE = 2.5
_GOOD_ODDS = 1.2

# A poor drafter gets its trial this many times sooner, and each trial waits this many times longer.
_HASTE, _BACK_OFF = 64, 4
_LONGEST_WAIT = 2**16

# An adapter that agrees with the target this much less than the last good one did has had a bad stretch.
_SETBACK = 0.9
# Odds that have fallen by this factor since training was given up mean that the workload has changed.
_NEW_WORKLOAD = 2.0


class Training:
    """Decides, between periods, whether there is an adapter and how many rounds precede its next update.

    Attributes:
        active: Whether the drafter has an adapter that has been trained, or is about to be.
        allowed: Whether the programs that train are prepared, without which no trial starts.
    """

    def __init__(self, menu: Menu) -> None:
        self._menu = menu
        self.active = self.allowed = menu.adapt == "on"
        self._wait, self._waited = menu.patience, 0
        self._updates = self._trial_ends = 0
        self._agreement = np.zeros(2)
        self._revision: Revision | None = None
        self._has_kept = self._has_moved = False
        self._odds_when_given_up = 0.0

    @property
    def insists(self) -> bool:
        """Whether to draft even if plain decoding would be faster for now."""
        return self._menu.adapt == "on" or self._updates < self._trial_ends

    def open(self, shapes: Shapes, forecast: Forecast, rounds: float) -> None:
        """Allows training if a trial could start before the next opening, which is at most `rounds` away."""
        if self._menu.adapt != "auto" or self.allowed:
            return
        if self._menu.defers_trials and rounds < np.inf:
            self.allowed = self._waited > 0 and self._trial_is_due(shapes, forecast)
        else:
            self.allowed = (self._waited + rounds) * _HASTE >= self._wait

    def observe(self, audit: Audit | None) -> None:
        self._waited += 1
        if not (audit and self.active):
            return
        current, starting, last_good = (np.nan_to_num(each or 0) for each in audit)
        if current < _SETBACK * last_good:
            self._revision, self._has_moved, current = "roll back", False, last_good
        elif current > max(starting, last_good):
            self._revision, self._has_kept = "keep", True
        self._agreement = _AUDIT_MEMORY * self._agreement + (current, starting)

    def reconsider(self, shapes: Shapes, forecast: Forecast, recent: Forecast) -> Revision | None:
        """Starts or ends training."""
        revision, self._revision = self._revision, None
        if self._menu.adapt != "auto" or self.insists:
            return revision
        if self.active and self._gain(shapes, forecast) <= 0:
            self.active, self._updates, self._trial_ends = False, 0, 0
            self._agreement, self._waited, self._odds_when_given_up = np.zeros(2), 0, forecast.odds
            self._has_kept = False
            return "forget"
        if self._has_kept and self._has_moved and not shapes.beats_plain(recent, adapted=True):
            # The drafter is about to rest, so no audit would find out whether the adapter is to blame.
            revision, self._has_moved = "roll back", False
        if _NEW_WORKLOAD * forecast.at_best().odds < self._odds_when_given_up:
            self._wait, self._odds_when_given_up = self._menu.patience, 0
        if self.active and shapes.beats_plain(forecast, adapted=True):
            self._waited = 0
        elif self.allowed and self._trial_is_due(shapes, forecast):
            self.active, self._trial_ends = True, self._updates + _TRIAL_UPDATES
            self._wait, self._waited = min(self._wait * _BACK_OFF, _LONGEST_WAIT), 0
        return revision

    def period(self, shapes: Shapes, forecast: Forecast) -> int:
        """The rounds until the next update. Updates take no more time than the adapter saves."""
        if self.insists or not self._menu.spaces_updates:
            return self._menu.stride
        # Later updates teach less.
        share = self._gain(shapes, forecast) * max((_TRIAL_UPDATES / self._updates) ** 0.5, 0.25)
        update = shapes.costs.update(Work(shapes.shape, adapted=True))
        seconds = forecast.seconds_per_round(shapes.shape, shapes.cost(adapted=True))
        rounds = update * (1 + 2 / _UPDATES_PER_AUDIT) / (seconds * max(share, 1e-9))
        return max(self._menu.stride, round(min(rounds, _LONGEST_PERIOD)))

    def count_update(self) -> bool:
        """Returns whether this update is audited."""
        self._updates, self._has_moved = self._updates + 1, True
        return self._menu.adapt == "auto" and self._updates % _UPDATES_PER_AUDIT == 0

    def _trial_is_due(self, shapes: Shapes, forecast: Forecast) -> bool:
        # A few unlucky rounds must neither send a good drafter to training, nor condemn a poor one.
        best = forecast.at_best()
        if self._waited * (_HASTE if best.odds < _GOOD_ODDS else 1) < self._wait:
            return False
        return shapes.beats_plain(best.with_odds_times(_HOPE), self.active or self._menu.pretrained)

    def _gain(self, shapes: Shapes, forecast: Forecast) -> float:
        """How much faster rounds are with the adapter than with the starting weights."""
        adapted, starting = self._agreement + 1e-9
        chance = min(forecast.odds / (1 + forecast.odds) * starting / adapted, 0.99)
        without = forecast._replace(hits=chance, misses=1 - chance)
        speed = forecast.speed(shapes.shape, shapes.cost(adapted=True))
        return speed / without.speed(shapes.shape, shapes.cost(self._menu.pretrained)) - 1
