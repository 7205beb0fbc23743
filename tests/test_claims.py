"""What is claimed from a few episodes holds on a thousand more, over random plants and policies."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pytest
from gymnasium.spaces import Box

from trimtab.core.errors import EpisodeFailure, SimulatorError
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import evaluate
from trimtab.monitor.verdict import Advantage, confirm
from trimtab.spaces.signals import Signals

CASES, STEPS, FURTHER = 400, 12, 1_000
INTERFACE = Source().interface(Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,)))


class Tanks:
    """Many copies of a random plant, with rare storms, a limit, and a level where it breaks."""

    independent, gaps = True, False

    def __init__(self, rng):
        self.leak, self.gain = rng.uniform(0.5, 1), rng.uniform(0.2, 1)
        self.breaks_at = rng.choice([np.inf, rng.uniform(2, 6)])
        limits = Signals(INTERFACE, ()).limits(f"obs[0] < {rng.uniform(1, 5)}")
        self.description = Description(INTERFACE, STEPS, None, (), limits=tuple(limits))
        episodes = 2 * FURTHER
        storms = rng.random((episodes, 1)) < rng.choice([0, 10 ** rng.uniform(-2.5, -0.5)])
        self.weather = rng.normal(0, rng.uniform(0.02, 0.3), (episodes, STEPS))
        self.weather[:, STEPS // 2 :] += rng.uniform(0.3, 1.5) * storms
        self.starts = rng.uniform(-1, 1, episodes)

    def reset(self, indices, seeds):
        self.seeds, self.level, self.t = np.array(seeds), self.starts[seeds], 0
        self.outcome = Outcome.empty(self.count, self.description)
        return self.level[:, None].astype(np.float32)

    def step(self, actions, running):
        if running.any():
            change = self.gain * actions[:, 0] + self.weather[self.seeds, self.t]
            self.level, self.t = self.leak * self.level + change, self.t + 1
            self.outcome.frame[:, 0], self.outcome.reward[:] = self.level, -(self.level**2)
            self.outcome.truncated[:] = self.t == STEPS
            if broken := np.flatnonzero(running & (self.level > self.breaks_at)).tolist():
                raise EpisodeFailure.of({n: SimulatorError("it overflows") for n in broken})
        return self.outcome

    def play(self, controller, seeds):
        plants = copy(self)
        plants.count = len(seeds)
        return evaluate(controller, plants, seeds, STEPS)


@dataclass
class Controller:
    gain: float
    bias: float
    reach: float
    chain = None

    def act_in(self, interface, level):
        return np.clip(self.bias - self.gain * level, -self.reach, self.reach)


@pytest.fixture(scope="module")
def claims():
    """For each claim, whether it was true in each case where it was made."""
    rng, found = np.random.default_rng(0), {"beats": [], "kept": [], "solved": []}
    for _ in range(CASES):
        plant = Tanks(rng)
        baseline = Controller(rng.uniform(0.2, 1.5), rng.normal(0, 0.1), rng.uniform(0.3, 1))
        nearby = {k: v * rng.lognormal(0, 0.4) for k, v in vars(baseline).items()}
        policy = replace(baseline, **nearby)
        further = range(FURTHER, 2 * FURTHER)
        ours, theirs = (plant.play(each, further) for each in (policy, baseline))

        few = plant.play(policy, range(20))
        if Advantage.of(few, plant.play(baseline, range(20))).outcome == "beats":
            found["beats"].append(ours.mean > theirs.mean)
        if "no limit breached" in str(few):
            unsound = np.logical_or(ours.breaches, ours.failures)
            found["kept"].append(unsound.mean() <= few.breach_bound)

        # A target near the true mean is the hard case.
        target, fresh = ours.mean + ours.std * rng.uniform(-1, 0.3), count()

        def play(episodes, plant=plant, policy=policy, fresh=fresh):
            return plant.play(policy, [next(fresh) for _ in range(episodes)])

        if confirm(play, target, 20)[0]:
            found["solved"].append(ours.mean >= target)
    return found


@pytest.mark.parametrize("claim", ["beats", "kept", "solved"])
def test_a_claim_is_false_in_under_five_percent_of_the_cases_where_it_is_made(claims, claim):
    assert len(claims[claim]) > CASES / 5
    assert np.mean(claims[claim]) > 0.95
