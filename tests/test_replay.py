"""Every combination of replay's parts against a slow model made of lists."""

import itertools
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.core.types import Clock, Goals, Spec, Transition
from trimtab.replay.buffer import Buffer
from trimtab.replay.demonstrations import Demonstrations
from trimtab.replay.elite import Elite, kept_episodes
from trimtab.replay.hindsight import Hindsight
from trimtab.replay.priorities import Priorities
from trimtab.replay.returns import Returns
from trimtab.replay.rollout import Rollout
from trimtab.replay.update_schedule import UpdateSchedule

ENVS, BLOCK, TICKS, BATCH, DISCOUNT, LONGEST = 3, 2, 10, 600, 0.5, 13
SHOWN = ENVS  # Demonstrations pose as one more environment.
REAL_GOAL = -1


class Step(NamedTuple):
    env: int
    episode: int
    t: int
    length: int
    terminates: bool

    def seen(self, ahead=0, goal=REAL_GOAL):
        """The observation: its own name, what it has achieved, and the goal."""
        t = self.t + ahead
        return [self.env, self.episode, t, 10_000 * self.env + 100 * self.episode + t, goal]

    @property
    def reward(self):
        return (7 * self.episode + 3 * self.t) % 11 + (self.env + self.episode / 16) / 64

    def row(self):
        last = self.t == self.length - 1
        numbers = map(np.float32, (self.seen(), [self.t], self.reward, self.seen(1)))
        ends = np.bool(last and self.terminates), np.bool(last and not self.terminates)
        return Transition(*numbers, *ends, np.int32(self.t), np.float32([self.t]))


GAP = Step(-9, -9, -1, 99, False)


def evaluator(achieved, desired, info, needed):
    return (achieved - desired + info / 4)[..., 0], (achieved == desired)[..., 0]


def episode(env, number, length, terminates):
    return [Step(env, number, t, length, terminates) for t in range(length)]


def stacked(rows):
    return jax.tree.map(lambda *fields: np.stack(fields), *rows)


DEMONSTRATED = [episode(SHOWN, 0, 4, True), episode(SHOWN, 1, 2, False)]


@cache
def compiled(priority, hindsight, n_step, stores, gaps):
    loaded = [stacked([step.row() for step in each]) for each in DEMONSTRATED]
    goals = Goals(slice(3, 4), (slice(4, 5),), evaluator)
    buffer = Buffer(
        Spec(5, 1, ENVS, gaps, info=1),
        UpdateSchedule(BATCH, 1 / (ENVS * BLOCK), 0, BLOCK),
        Returns(DISCOUNT, n_step),
        steps=None,
        priorities=Priorities(priority) if priority else None,
        hindsight=Hindsight(goals, hindsight) if hindsight else None,
        # Elite episodes must fit in the ring; without them, some are longer than it.
        elite=Elite(TICKS - BLOCK, [], episodes=2, share=0.2) if stores else None,
        demonstrations=Demonstrations(loaded, share=0.1 if stores == "shares" else None)
        if stores
        else None,
        capacity=TICKS * ENVS,
    )

    def record_and_read(memory, block, clock):
        memory = buffer.record(memory, block, clock)
        drawn = buffer.draw(memory, jax.random.key(clock.tick, impl="rbg"), clock)
        return memory, buffer.read(memory, jax.tree.map(lambda x: x[0], drawn), clock)[0]

    return buffer, jax.jit(record_and_read)


def expected_row(step, held, n_step, goal):
    """The reward, next observation and discount, from the rows of its episode that are held."""
    reward, discount = 0.0, 1.0
    for later in [each for each in held if step.t <= each.t < step.t + n_step]:
        achieved = later.seen(1)[3]
        reward += discount * (later.reward if goal == REAL_GOAL else achieved - goal + later.t / 4)
        discount *= DISCOUNT
        if achieved == goal or later.row().terminated:
            return [reward, *later.seen(1, goal), 0]
    return [reward, *later.seen(1, goal), discount]


def check_rows(table, allowed, hindsight, n_step):
    """Returns the steps that the rows of the table came from."""
    by_name = {step[:3]: step for step in allowed}
    for row in np.unique(table, axis=0):
        step, goal = by_name[tuple(row[:3])], row[4]
        held = sorted(each for each in set(allowed) if each[:2] == step[:2])
        sources = {"future": held[held.index(step) :], "final": held[-1:], "episode": held}
        assert goal in [REAL_GOAL, *(each.seen(1)[3] for each in sources.get(hindsight, []))]
        assert row.tolist() == [
            *step.seen(0, goal),
            step.t,
            *expected_row(step, held, n_step, goal),
        ]
    return {by_name[tuple(name)] for name in table[:, :3]}


# LAP picks rows as PER does, and gaps come from the environment, so those two take turns.
COMBINATIONS = [
    (
        prioritized and ["per", "lap"][index % 2],
        hindsight,
        n_step,
        stores,
        index.bit_count() % 2 == 1,
    )
    for index, (prioritized, hindsight, n_step, stores) in enumerate(
        itertools.product(
            [None, True], [None, "future", "final", "episode"], [1, 3], [None, "shares", "joined"]
        )
    )
]
EPISODES = st.lists(st.tuples(st.integers(1, LONGEST), st.booleans()), min_size=1, max_size=4)


@pytest.mark.parametrize(("priority", "hindsight", "n_step", "stores", "gaps"), COMBINATIONS)
@settings(max_examples=3)
@given(plans=st.lists(EPISODES, min_size=ENVS, max_size=ENVS))
def test_batches_match_the_model(priority, hindsight, n_step, stores, gaps, plans):
    buffer, record_and_read = compiled(priority, hindsight, n_step, stores, gaps)
    ticks, columns = 3 * TICKS, [[] for _ in plans]
    for env, plan in enumerate(plans):
        for number, (length, terminates) in zip(range(ticks), itertools.cycle(plan)):
            length = min(length, buffer.elite.longest) if stores else length
            columns[env] += episode(env, number, length, terminates) + [GAP] * gaps
    rows = stacked([stacked([column[t].row() for column in columns]) for t in range(ticks)])
    shown = [step for each in DEMONSTRATED for step in each]
    memory = None
    for tick in range(0, ticks, BLOCK):
        block, now = jax.tree.map(lambda x, t=tick: x[t : t + BLOCK], rows), tick + BLOCK
        memory, batch = record_and_read(memory or buffer.init(block), block, Clock(tick, 0, 0.0))
        table = np.column_stack(batch[:5])
        ring = [s for column in columns for s in column[max(now - TICKS, 0) : now] if s != GAP]
        ordinary, elite, _ = np.split(table, np.cumsum(buffer.counts)[:2])
        allowed = ring + shown * (stores == "joined")
        assert check_rows(ordinary, allowed, hindsight, n_step) == set(allowed)
        if stores == "shares":
            assert check_rows(table[-60:], shown, hindsight, n_step) == set(shown)
        if stores:
            last = [s for column in columns for s in column[:now] if s.t == s.length - 1]
            ended = [episode(s.env, s.episode, s.length, s.terminates) for s in last]
            best = sorted(ended, key=lambda each: -sum(step.reward for step in each))[:2]
            kept = kept_episodes(memory.own["elite"])
            assert [k.observation.tolist() for k in kept] == [[s.seen() for s in b] for b in best]
            assert len(elite) == 120
            check_rows(elite, [s for each in best for s in each] or allowed, hindsight, n_step)
        if hindsight:
            assert (table[:, 4] != REAL_GOAL).mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(
    ("kind", "reachable"), [("future", [3, 4, 5, 6]), ("episode", range(1, 7))]
)
def test_goals_are_drawn_evenly(kind, reachable):
    buffer, record_and_read = compiled(None, kind, 1, None, False)
    steps = [episode(env, 0, 6, False) for env in range(ENVS)]
    rows = stacked([stacked([column[t].row() for column in steps]) for t in range(6)])
    memory = buffer.init(jax.tree.map(lambda x: x[:BLOCK], rows))
    for tick in 0, 2, 4:
        block = jax.tree.map(lambda x, t=tick: x[t : t + BLOCK], rows)
        memory, batch = record_and_read(memory, block, Clock(tick, 0, 0.0))
    _, _, t, _, goal = np.array(batch.observation).T
    assert set(goal[(t == 2) & (goal != REAL_GOAL)] % 100) == set(reachable)


@pytest.mark.parametrize(("ratio", "total"), [(1, 900), (0.29, 261), (2.5, 2250), (1 / 3, 300)])
@pytest.mark.parametrize("stride", [1, 20, 250])
def test_updates_depend_on_transitions_alone(ratio, total, stride):
    buffer = Buffer(
        Spec(1, 1), UpdateSchedule(updates_per_step=ratio, warmup=100), Returns(0.9), None
    )
    earned = [buffer.updates_between(step, step + stride) for step in range(0, 1000, stride)]
    assert sum(earned) == total
    assert max(earned) <= buffer.schedule.most_updates(stride)


def test_each_epoch_is_a_new_shuffle_and_leaves_no_tiny_minibatch():
    rollout = Rollout(Spec(1, 1, envs=5), 0.9, block=13, epochs=200, batch_size=32)
    numbers = np.array(rollout.draw(None, jax.random.key(0), None)).reshape(200, 64)
    assert all(len(set(epoch)) == 64 for epoch in numbers)
    assert len({tuple(epoch) for epoch in numbers}) == 200
    assert set(numbers.ravel()) == set(range(65))
    assert abs(np.corrcoef(numbers.ravel(), np.tile(range(64), 200))[0, 1]) < 0.03


@pytest.mark.parametrize(("tick", "oldest_first"), [(2, range(12)), (12, np.roll(range(30), -12))])
def test_recency_weighs_a_row_by_its_rank(tick, oldest_first):
    schedule = UpdateSchedule(100_000, 1 / (ENVS * BLOCK), 0, BLOCK)
    buffer = Buffer(Spec(5, 1, ENVS), schedule, Returns(DISCOUNT), None, capacity=30, recency=1.5)
    drawn = buffer.draw((), jax.random.key(0), Clock(tick, 0, 0.0))["ring"].ravel()
    shares = np.bincount(drawn, minlength=30)[list(oldest_first)] / len(drawn)
    edges = np.linspace(0, 1, len(shares) + 1)
    np.testing.assert_allclose(shares.cumsum(), edges[1:] ** 2.5, atol=0.005)
