"""The planner on a simulated machine, whose costs and acceptance are known."""

import collections
import dataclasses

import numpy as np
import pytest

from tts_jax.drafters.base import Shape
from tts_jax.planning.plan import Audit, Cost, Menu, Needs, Outcome, Work
from tts_jax.planning.planner import Planner

SHAPES = tuple(Shape(1, length, length) for length in (5, 1, 3, 10, 20))
FROZEN = Menu(SHAPES, plain=True)
LEARNING = Menu(SHAPES[:1], plain=True, adapt="auto", spaces_updates=True, patience=1024)


@dataclasses.dataclass
class Machine:
    """A plain round takes 0.1 s. `chance(token, updates)` is that of accepting a drafted token."""

    chance: object
    per_node: float = 0.01
    needs: Needs | None = None

    def round(self, work):
        return Cost(self.seconds(work))

    def update(self, work):
        return 0.25

    def seconds(self, work):
        return 0.1 + (self.per_node * work.shape.nodes + 0.003 * work.adapted if work.shape else 0)

    def run(self, menu, tokens, delay=0, seed=0, answer=500):
        """Returns tokens per second, and each plan with the tokens before it. Each answer has an opening."""
        planner, rng, unread = Planner(lambda size: menu), np.random.default_rng(seed), collections.deque()
        done, seconds, updates, plans, opening, good, audited = 0, 0, 0, [], 0, None, None
        while done < tokens:
            if done >= opening:
                opening = min(done + answer, tokens)
                planner.open(1, self, opening - done)
                self.needs = planner.needs(1)
            plans.append((done, plan := planner.plan(1, self)))
            assert plan.work in self.needs.works
            assert self.needs.trains or not plan.update
            good = {"keep": audited, "forget": None}.get(plan.revision, good)
            updates = {"roll back": good, "forget": 0}.get(plan.revision, updates)
            chance, length = self.chance(done, updates), plan.work.shape.length if plan.work.shape else 0
            counts = np.minimum(rng.geometric(1 - chance, 1), length + 1)
            audited = updates if plan.audit else audited
            audit = Audit(chance, self.chance(done, 0), good and self.chance(done, good))
            unread.append((plan, Outcome(counts, 0, audit if plan.audit else None)))
            if len(unread) > delay:
                planner.observe(*unread.popleft())
            done, updates = done + counts.sum(), updates + plan.update
            seconds += self.seconds(plan.work) + 0.25 * (plan.update + plan.audit * (1 + bool(good)))
        return done / seconds, plans


def plain_share(plans, start=0, end=np.inf):
    return np.mean([plan.work.shape is None for done, plan in plans if start <= done < end])


def updates(plans, start=0):
    return sum(plan.update for done, plan in plans if done >= start)


@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize(("chance", "per_node"), [(0.95, 0.002), (0.8, 0.01), (0.6, 0.03), (0.1, 0.01)])
def test_it_comes_near_the_best_fixed_shape(chance, per_node, delay):
    machine = Machine(lambda *_: chance, per_node)
    best = max((1 - chance ** (n + 1)) / (1 - chance) / (0.1 + per_node * n) for n in (0, 1, 3, 5, 10, 20))
    assert machine.run(FROZEN, 30_000, delay)[0] > 0.95 * best


def test_it_compiles_only_shapes_that_could_win():
    machine = Machine(lambda *_: 0.75)
    machine.run(FROZEN, 300)
    assert {work.shape for work in machine.needs.works} == {None, SHAPES[0]}


def test_a_better_shape_waits_for_an_opening():
    machine = Machine(lambda *_: 0.97, per_node=0.002)
    _, plans = machine.run(FROZEN, 6000, answer=5000)
    before, after = ({plan.work.shape for done, plan in plans if (done >= 5000) == late} for late in (0, 1))
    assert SHAPES[-1] in after - before


@pytest.mark.parametrize(("tokens", "trains"), [(15, False), (16, True)])
def test_training_is_prepared_only_if_a_trial_could_fall_due(tokens, trains):
    machine = Machine(lambda *_: 0.3)
    machine.run(LEARNING, tokens)
    assert machine.needs.trains == any(work.adapted for work in machine.needs.works) == trains


def test_a_deferred_trial_waits_for_an_opening():
    machine = Machine(lambda *_: 0.8)
    _, plans = machine.run(LEARNING._replace(defers_trials=True), 9000, answer=8000)
    assert updates(plans) == updates(plans, 8000) >= 16


def test_with_nothing_to_choose_it_needs_one_program():
    machine = Machine(lambda *_: 0.0)
    _, plans = machine.run(Menu(SHAPES[:1], adapt="on", stride=3), 30)
    assert machine.needs == Needs((Work(SHAPES[0], adapted=True),), (True,), trains=True)
    assert [plan.update for _, plan in plans] == [False, False, True] * 10


@pytest.mark.parametrize("menu", [FROZEN, LEARNING])
def test_a_useless_drafter_costs_little(menu):
    speed, plans = Machine(lambda *_: 0.0).run(menu, 256)
    assert speed > 0.95 * 10
    assert updates(plans) == 0


@pytest.mark.parametrize("delay", [0, 1])
def test_it_probes_and_comes_back_when_the_text_turns_easy(delay):
    machine = Machine(lambda token, _: 0.0 if token < 2000 else 0.85)
    _, plans = machine.run(FROZEN, 4000, delay)
    assert 0.85 < plain_share(plans, 200, 2000) < 1
    assert plain_share(plans, 2400) < 0.02


def test_it_keeps_training_a_drafter_that_improves():
    machine = Machine(lambda _, updates: 0.7 - 0.35 * 0.97**updates)
    speed, plans = machine.run(LEARNING, 5000)
    assert updates(plans, 4000) >= 5
    assert not any(plan.revision == "forget" for _, plan in plans)
    assert speed > 1.2 * machine.run(LEARNING._replace(adapt="off"), 5000)[0]


def test_unlucky_first_rounds_seldom_deny_a_poor_drafter_its_trial():
    machine = Machine(lambda *_: 0.25)
    assert sum(updates(machine.run(LEARNING, 256, seed=seed)[1]) > 0 for seed in range(50)) >= 40


def test_a_lucky_hit_seldom_earns_a_useless_drafter_a_trial():
    machine = Machine(lambda *_: 0.03)
    assert sum(updates(machine.run(LEARNING, 256, seed=seed)[1]) > 0 for seed in range(200)) <= 25


def test_unlucky_first_rounds_seldom_send_a_fair_drafter_to_training():
    machine = Machine(lambda *_: 0.6)
    assert sum(updates(machine.run(LEARNING, 256, seed=seed)[1]) > 0 for seed in range(50)) <= 5


def test_a_given_stride_is_obeyed_while_it_trains():
    machine = Machine(lambda _, updates: 0.8 - 0.4 * 0.9**updates)
    _, plans = machine.run(LEARNING._replace(spaces_updates=False, stride=7, plain=False), 2000)
    assert set(np.diff(np.flatnonzero([plan.update for _, plan in plans]))) == {7}


@pytest.mark.parametrize("harm", [0, 0.005])
def test_it_all_but_stops_for_a_drafter_that_does_not(harm):
    machine = Machine(lambda _, updates: 0.8 - harm * updates)
    speed, plans = machine.run(LEARNING, 30_000)
    assert 0 < updates(plans) <= 40
    assert any(plan.revision == "forget" for _, plan in plans)
    assert not plans[-1][1].work.adapted
    assert speed > 0.97 * machine.run(LEARNING._replace(adapt="off"), 30_000)[0]


def test_it_neither_compiles_nor_probes_a_draft_that_could_not_pay():
    machine = Machine(lambda *_: 0.99, per_node=0.1)
    assert plain_share(machine.run(FROZEN, 300)[1]) == 1
    assert machine.needs.works == (Work(None),)


@pytest.mark.parametrize("spoiled", [0.5, 0.0])
def test_a_bad_stretch_rolls_back_to_the_last_good_adapter(spoiled):
    machine = Machine(lambda _, updates: 0.3 + 0.02 * updates if updates < 24 else spoiled)
    _, plans = machine.run(LEARNING._replace(spaces_updates=False), 3000)
    assert {plan.revision for _, plan in plans} == {None, "keep", "roll back"}


def test_training_resumes_when_the_workload_changes():
    """By then, three trials in vain have put the next one far off."""

    def chance(token, updates):
        return 0.85 if token < 40_000 else 0.8 - 0.22 * 0.9**updates

    _, plans = Machine(chance).run(LEARNING, 48_000)
    assert updates(plans, 35_000) == updates(plans, 40_000) >= 16
    assert plans[-1][1].work.adapted


def test_the_same_results_give_the_same_plans():
    first, second = (Machine(lambda token, _: 0.5 + 0.45 * np.sin(token / 300)) for _ in range(2))
    menu = LEARNING._replace(shapes=SHAPES)
    assert first.run(menu, 3000) == second.run(menu, 3000)
