"""A program that stays between blocks learns just what one that is called for each does."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from helpers import saved_state

import trimtab
from trimtab.loops.train_step import TrainStep
from trimtab.nets.kernels import loading, mailbox

pytestmark = pytest.mark.skipif(not loading.suit("cpu"), reason="needs AVX2 or NEON")


@pytest.mark.parametrize("overlap", [False, True])
def test_the_way_of_a_block_changes_no_bit(train, monkeypatch, overlap):
    launches, launch, states = [], TrainStep._launch, []
    monkeypatch.setattr(TrainStep, "_launch", lambda *x: launches.append(1) or launch(*x))
    counts, settings = [], {"hidden": [128, 128], "batch_size": 128, "block": 2, "steps": 300}
    for n, pattern in enumerate([[False], [True], [True, True, True, False, False]]):
        ways = itertools.cycle(pattern)
        monkeypatch.setattr(mailbox._Race, "prefers_staying", lambda _, ways=ways: next(ways))
        run = train("td3", overlap=overlap, out=f"run{n}", **settings)
        states.append(saved_state(run.path, "agent/"))
        counts.append(len(launches) - sum(counts))
    np.testing.assert_equal(states[1:], states[:1] * 2)
    assert counts[1] < counts[0] == 150


@pytest.mark.parametrize(("staying", "share"), [(0.5e-3, 1), (2e-3, 0)])
def test_the_faster_way_is_taken(monkeypatch, staying, share):
    now, ways = [0.0], []
    monkeypatch.setattr(mailbox.time, "perf_counter", lambda: now[0])
    race = mailbox._Race()
    for _ in range(5_000):
        ways.append(race.prefers_staying())
        now[0] += staying if ways[-1] else 1e-3
    assert np.mean(ways) == pytest.approx(share, abs=0.05)


def test_an_interrupted_launch_frees_the_mailbox():
    def interrupted(block, ticket):
        tickets.append(ticket)
        raise KeyboardInterrupt

    tickets, words = [], np.zeros(1, np.float32)
    time.sleep(0.2)  # The last test's program may still be waiting.
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            mailbox.Mailbox(words, words, may_stay=True).send(words, interrupted)
    assert mailbox.NO_TICKET not in tickets


def test_another_thread_may_act_while_the_acting_one_learns(monkeypatch):
    env = gymnasium.make("Pendulum-v1")
    agent, observation = trimtab.Agent("td3", env.observation_space, env.action_space), np.zeros(3)
    for _ in range(2):
        agent.learn()
        agent.act(observation)
        agent.observe(observation, 0, False, False)
    actions = []

    def learn_while_another_acts(step):
        monkeypatch.delattr(TrainStep, "replan")  # The state is the update's now.
        with ThreadPoolExecutor(1) as thread:
            actions.append(thread.submit(agent.act, observation).result())
        return agent._core.empty_sums()

    monkeypatch.setattr(TrainStep, "learn", learn_while_another_acts)
    agent.learn()
    assert len(actions) == 1
