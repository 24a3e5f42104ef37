"""Which shape to draft next, if any."""

import collections

from tts_jax.drafters.base import Shape
from tts_jax.planning.forecast import Forecast
from tts_jax.planning.plan import Cost, Costs, Menu, Work

# A new shape must be compiled, so it is adopted at an opening once it would have saved this many
# seconds, or at the first if it promises this much.
_PRICE_OF_A_SHAPE = 5.0
_CLEAR_LEAD = 1.15

# The forecast is rough, so a shape is not left for one that promises less than this.
_LEAD = 1.05

# The share of plain decoding's time that goes to probing. Every third probe in vain doubles the rest
# before the next, until it is long.
_PROBING = 0.02
_SHORTEST_REST, _LONG_REST = 8, 160

# No drafting is even probed at a load where a drafter this good would not pay.
_EXCELLENT = Forecast(hits=4.0, misses=1.0)


class Shapes:
    """Climbs from the device's guess to the best shape for one size of batch.

    Attributes:
        costs: At the present load.
        shape: The shape to draft, whenever drafting pays.
        adopted: Those that it may move among. There are none if drafting could not pay.
    """

    def __init__(self, menu: Menu, costs: Costs) -> None:
        self._menu, self.costs = menu, costs
        self.shape = menu.shapes[0]
        self.adopted: list[Shape] = []
        self._regrets: dict[Shape, float] = collections.defaultdict(float)
        self._plain_rounds = self._probes = 0

    def cost(self, adapted: bool, shape: Shape | None = None) -> Cost:
        return self.costs.round(Work(shape or self.shape, adapted))

    def adopt(self, forecast: Forecast, adapted: bool) -> None:
        """Takes on one more shape, if any is worth compiling."""
        if not self.adopted:
            hopeful = self.hopeful()
            self.adopted = [self._best(hopeful, forecast, adapted, _CLEAR_LEAD)] if hopeful else []
            self.shape = next(iter(self.adopted), self.shape)
        elif due := [shape for shape, regret in self._regrets.items() if regret > _PRICE_OF_A_SHAPE]:
            self.adopted.append(self._best(due, forecast, adapted))
            self._regrets.clear()

    def hopeful(self) -> list[Shape]:
        return [shape for shape in self._menu.shapes if self._menu.drafts and self._could_pay(shape)]

    def has_hope(self) -> bool:
        return any(map(self._could_pay, self.adopted))

    def reconsider(self, forecast: Forecast, adapted: bool, rounds: int) -> None:
        """Moves to a better shape, `rounds` rounds after the last call."""
        if len(self._menu.shapes) == 1:
            return
        seconds = rounds * forecast.seconds_per_round(self.shape, self.cost(adapted))
        for shape, lead in self._leads(forecast, adapted).items():
            self._regrets[shape] = max(0, self._regrets[shape] + seconds * (1 - _LEAD / lead))
        self.shape = self._best(self.adopted, forecast, adapted, _LEAD)

    def beats_plain(self, forecast: Forecast, adapted: bool) -> bool:
        return not self._menu.plain or forecast.speed(self.shape, self.cost(adapted)) * self._plain > 1

    def drafts_next(self, forecast: Forecast, adapted: bool) -> bool:
        """Whether the next chunk is drafted: because that pays, or to find out if it has begun to."""
        if self.beats_plain(forecast, adapted):
            self._probes = 0
        else:
            waste = forecast.seconds_per_round(self.shape, self.cost(adapted)) / self._plain - 1
            rest = max(waste / _PROBING, _SHORTEST_REST)
            if self._plain_rounds < max(rest, min(rest * 2 ** (self._probes // 3), _LONG_REST)):
                self._plain_rounds += 1
                return False
            self._probes = min(self._probes + 1, 24)
        self._plain_rounds = 0
        return True

    def min_gain(self, forecast: Forecast, adapted: bool) -> float:
        """A drafter's pass pays if it promises the tokens that its time would bring elsewhere."""
        if not self.shape.min_gain or len(self._menu.shapes) == 1:
            return self.shape.min_gain
        cost = self.cost(adapted)
        speed = max(forecast.speed(self.shape, cost), 1 / self._plain)
        return cost.per_pass * speed

    @property
    def _plain(self) -> float:
        return self.costs.round(Work(None)).fixed

    def _could_pay(self, shape: Shape) -> bool:
        return not self._menu.plain or _EXCELLENT.speed(shape, self.cost(False, shape)) * self._plain > _LEAD

    def _best(self, shapes: list[Shape], forecast: Forecast, adapted: bool, lead: float = 1) -> Shape:
        """Any other must have this `lead` over the present shape."""

        def merit(shape: Shape) -> float:
            return forecast.speed(shape, self.cost(adapted, shape)) * (lead if shape == self.shape else 1)

        return max(shapes, key=merit)

    def _leads(self, forecast: Forecast, adapted: bool) -> dict[Shape, float]:
        """The speed that each shape not yet adopted promises, over the speed now."""
        cost = self.cost(adapted)
        speed = max(forecast.speed(self.shape, cost), self._menu.plain / self._plain)
        return {
            shape: forecast.speed(shape, self.cost(adapted, shape)) / speed
            for shape in self._menu.shapes
            if shape not in self.adopted
        }
