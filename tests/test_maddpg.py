"""MADDPG's and MATD3's update against float64 arithmetic, agent by agent."""

from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np
import pytest
from by_hand import Adam, assert_close, doubled, head, move_toward
from test_updates import ACTOR, CRITIC, EPSILON, q_values

from trimtab.core.types import Batch, Clock, Spec
from trimtab.learners import MATD3
from trimtab.spaces.roster import Group

B, GROUPS = 10, (Group(2, 3, 2), Group(1, 2, 1))
SEATS = [(0, 0), (0, 1), (1, 0)]
SEES, DOES = [slice(0, 3), slice(3, 6), slice(6, 8)], [slice(0, 2), slice(2, 4), slice(4, 5)]
RNG = np.random.default_rng(0)


def random_batch():
    parts = (
        RNG.normal(size=(B, 11)),
        RNG.uniform(-1, 1, (B, 5)),
        RNG.normal(size=(B, 3)),
        RNG.normal(size=(B, 11)),
        RNG.choice([0, 0.9], (B, 3)),
        RNG.random((B, 3)) < 0.8,
        *RNG.uniform(0.2, 1, (2, B)),
    )
    return Batch(*(part.astype(np.float32) for part in parts))


def learner(critics=1, **settings):
    actor, critic = replace(ACTOR, max_grad_norm=0.05), replace(CRITIC, critics=critics)
    own = {"tau": 0.3, "saturation_penalty": 0.2, "policy_delay": 1, "target_noise": 0} | settings
    return MATD3(Spec(11, 5), actor=actor, critic=critic, groups=GROUPS, **own)


def stepper(learner):
    def update(state, batch, index):
        clock, key = Clock(0, index, 0.0), jax.random.key(index)
        return learner.update(state, batch._replace(huber=False), key, clock)

    return jax.jit(update)


def actors_of(groups):
    return [doubled(jax.tree.map(itemgetter(seat), groups[group])) for group, seat in SEATS]


def critics_of(weights):
    return [doubled(jax.tree.map(itemgetter(agent), weights)) for agent in range(3)]


@pytest.mark.parametrize("settings", [{}, {"critics": 2, "policy_delay": 2, "target_noise": 0.6}])
def test_updates(settings):
    maddpg = learner(**settings)
    state, update = maddpg.init(RNG), stepper(maddpg)
    actors, target_actors = (actors_of([own.weights for own in state.actor]) for _ in range(2))
    critics, targets = (critics_of(state.critics.weights) for _ in range(2))
    actor_adams = [Adam(own, ACTOR.learning_rate, EPSILON, max_norm=0.05) for own in actors]
    critic_adams = [Adam(own, CRITIC.learning_rate, EPSILON) for own in critics]

    def step_agent(i, batch, ahead, with_actor):
        present = batch.extras[:, i]
        next_value = q_values(targets[i], batch.next_observation, ahead).min(0)
        y = batch.reward[:, i] + batch.discount[:, i] * next_value

        def errors():
            return q_values(critics[i], batch.observation, batch.action) - y

        def actor_loss():
            unsquashed = head(actors[i], "action", batch.observation[:, SEES[i]])
            joint = batch.action.astype(float)
            joint[:, DOES[i]] = np.tanh(unsquashed)
            value = q_values(critics[i], batch.observation, joint)[0]
            return (batch.actor_weight * present * (0.2 * (unsquashed**2).mean(1) - value)).mean()

        before = present * abs(errors()).max(0)
        critic_adams[i].minimize(lambda: (batch.weight * present * errors() ** 2).sum() / B)
        if with_actor:
            actor_adams[i].minimize(actor_loss)
            move_toward(target_actors[i], actors[i], 0.3)
            move_toward(targets[i], critics[i], 0.3)
        return before

    for index in range(3):
        batch = random_batch()
        state, errors, _ = update(state, batch, index)
        pairs = zip(target_actors, SEES, strict=True)
        ahead = np.hstack(
            [np.tanh(head(w, "action", batch.next_observation[:, s])) for w, s in pairs]
        )
        noise = maddpg.target_noise * np.array(jax.random.normal(jax.random.key(index), (B, 5)))
        ahead = (ahead + noise.clip(-0.5, 0.5)).clip(-1, 1)
        due = (index + 1) % maddpg.policy_delay == 0
        assert_close(errors, np.max([step_agent(i, batch, ahead, due) for i in range(3)], 0))
        slow = [maddpg.actors.of_group(state.target_actor, group) for group in (0, 1)]
        ours = (
            *actors_of([own.weights for own in state.actor]), *actors_of(slow),
            *critics_of(state.critics.weights), *critics_of(state.target_critics),
        )  # fmt: skip
        for actual, expected in zip(
            ours, (*actors, *target_actors, *critics, *targets), strict=True
        ):
            assert_close(actual, expected)


def test_no_gradient_reaches_another_agents_actor():
    maddpg = learner()
    state = maddpg.init(RNG)
    only_the_second = np.tile(np.float32([0, 1, 0]), (B, 1))
    after = stepper(maddpg)(state, random_batch()._replace(extras=only_the_second), 0)[0]
    before, after = (actors_of([own.weights for own in each.actor]) for each in (state, after))
    moved = [
        any((old[k] != new[k]).any() for k in old) for old, new in zip(before, after, strict=True)
    ]
    assert moved == [False, True, False]
