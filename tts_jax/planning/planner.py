"""Joins the choice of shape and the choice of when to train into one plan for each round."""

from collections.abc import Callable

from tts_jax.planning.forecast import Forecast
from tts_jax.planning.plan import Costs, Menu, Needs, Outcome, Plan, Work
from tts_jax.planning.shapes import Shapes
from tts_jax.planning.training import Training

# Whether to draft follows the latest rounds. The shape and the training follow many more.
_SHORT_MEMORY, _LONG_MEMORY = 0.93, 0.99


class Planner:
    """Plans the rounds of a batch whose size changes. It may be asked for a plan before it hears of the last.

    It takes on new programs only in `open`, so that no answer waits for the compiler.
    """

    def __init__(self, menu_for: Callable[[int], Menu]) -> None:
        self._menu_for, self._menu = menu_for, menu_for(1)
        self._recent, self._settled = Forecast(), Forecast().scaled(0.01)
        self._shapes: dict[int, Shapes] = {}
        self._training = Training(self._menu)
        self._size = self._since_choice = self._until_update = 0

    @property
    def adapted(self) -> bool:
        return self._training.active or self._menu.pretrained

    def open(self, size: int, costs: Costs, tokens: float) -> None:
        """Chooses the programs for a batch of `size` rows, and for the next `tokens` tokens at most."""
        shapes = self._shapes.setdefault(size, Shapes(self._menu_for(size), costs))
        shapes.costs = costs
        self._training.open(shapes, self._settled, tokens)
        shapes.adopt(self._settled, self.adapted)

    def could_draft(self, size: int, costs: Costs) -> bool:
        """Whether any shape on the menu could pay."""
        return bool(Shapes(self._menu_for(size), costs).hopeful())

    def needs(self, size: int) -> Needs:
        """All that plans for so many rows may use until the next `open`."""
        menu, adopted, trains = self._menu, self._shapes[size].adopted, self._training.allowed
        adapters = sorted({True} if menu.adapt == "on" else {menu.pretrained, menu.pretrained or trains})
        drafted = tuple(Work(shape, adapted) for shape in adopted for adapted in adapters)
        return Needs((Work(None),) * menu.plain + drafted, tuple(adapters), trains)

    def would_draft(self, size: int, costs: Costs) -> bool:
        shapes = self._shapes[size]
        shapes.costs = costs
        return shapes.has_hope() and shapes.beats_plain(self._recent, self.adapted)

    def plan(self, size: int, costs: Costs) -> Plan:
        shapes, training = self._shapes[size], self._training
        shapes.costs = costs
        if size != self._size:
            self._size, self._until_update = size, 0
        if not shapes.has_hope():
            self._until_update = 0
            return Plan(Work(None))

        self._since_choice += 1
        revision = None
        # The examples of one update must have one shape, so a period keeps the shape that it began with.
        if self._until_update == 0:
            revision = training.reconsider(shapes, self._settled, self._recent)
            shapes.reconsider(self._settled, self.adapted, self._since_choice)
            self._since_choice = 0
            if not (training.insists or shapes.drafts_next(self._recent, self.adapted)):
                return Plan(Work(None), revision=revision)
            if training.active and (training.insists or shapes.beats_plain(self._recent, adapted=True)):
                self._until_update = training.period(shapes, self._settled)

        update = self._until_update == 1
        self._until_update = max(self._until_update - 1, 0)
        return Plan(
            work=Work(shapes.shape, self.adapted),
            min_gain=shapes.min_gain(self._settled, self.adapted),
            update=update,
            audit=update and training.count_update(),
            revision=revision,
        )

    def end_period(self) -> int:
        """The rounds since the last update, if every round is to be learned from. The next begins afresh."""
        if self._menu.adapt != "on" or not self._until_update:
            return 0
        rounds, self._until_update = self._menu.stride - self._until_update, 0
        return rounds

    def observe(self, plan: Plan, outcome: Outcome) -> None:
        self._recent = self._recent.after(plan.work.shape, outcome, _SHORT_MEMORY)
        if plan.work.shape:
            self._settled = self._settled.after(plan.work.shape, outcome, _LONG_MEMORY)
        self._training.observe(outcome.audit)
