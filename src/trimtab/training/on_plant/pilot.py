"""Acts on the plant: by the baseline or a policy, with a test signal, and within the limits."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.types import Weights
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.policy.baseline import RewindingBaseline
from trimtab.policy.chain import Chain
from trimtab.policy.loaded import Policy
from trimtab.spaces.stage import State
from trimtab.store.trees import fill, flatten
from trimtab.training.on_plant.journal import Journal, Step

SIGNAL, TRIAL_SIGNAL = 0.1, 0.03
"""The test signal beside the baseline and beside a policy, in [-1, 1] units."""
HOLDS, SIZES, PATTERN = (1, 2, 4, 8), (1.0, 0.3, 1.0, 1.0, 0.1, 1.0), 4_096
FOLLOWED_STEPS = 60
"""The steps of a running episode that new stages catch up on, which a control loop waits for."""
TREND_STEPS, CAUTION = 2, 0.25
"""The steps that a trend spans, and the share by which a model may fall short of a move."""


class Orders(NamedTuple):
    """What the pilot is to do. Another thread may hand it new ones at any time."""

    policy: Policy | None = None
    signal: float = 1.0
    """The share of the usual test signal."""
    lead: int = 5
    """The steps by which a hand-back has to come before a limit."""
    floor: tuple[float, float] = (0.0, np.inf)
    """A reward, and by how much in all the policy may fall short of that."""
    model: PlantModel | None = None


class Pilot:
    def __init__(self, description: Description, baseline: object, seed: int) -> None:
        self.journal, self.orders, self.position = Journal(), Orders(), 0
        self._shortfall = 0.0
        """How far the policy of the present orders has fallen short, or inf after a breach."""
        self._description, self._interface = description, description.interface
        self._baseline = None if baseline is None else RewindingBaseline(baseline, self._interface)
        self._chain, self._state = Chain(self._interface), dict[str, np.ndarray]()
        self._pattern = _pattern(seed, self._interface.action_size, self._baseline is None)
        self._pending: tuple[np.ndarray, np.ndarray, State, Orders | None]

    @property
    def is_withdrawn(self) -> bool:
        return bool(self._shortfall >= self.orders.floor[1])

    def decide(self, reading: np.ndarray) -> np.ndarray:
        """Return the action [A] to apply. A step may be decided again, on a fresher reading."""
        orders, size = self.orders, self._interface.fields_size
        chain, theirs = self._chain_for(orders.policy), self._baselines(reading, self.position)
        observation, state = chain.observe(self._state if self.position else chain.start(), reading)
        noise = orders.signal * self._pattern[len(self.journal) % PATTERN]
        by_policy = orders.policy is not None and not self.is_withdrawn
        if orders.policy and by_policy:
            wanted = chain.act(state, orders.policy.unit_actions(observation))
            wanted = wanted + TRIAL_SIGNAL * noise
        else:
            wanted = noise if theirs is None else theirs + SIGNAL * noise
        if theirs is not None and self._is_near(reading[:size], [wanted, theirs], orders):
            wanted, by_policy = theirs, False
        # Going through the stages keeps a rate limit and a residual's bound.
        applied = chain.act(state, chain.undo(state, wanted.clip(-1, 1))).astype(np.float32)
        self._pending = reading.copy(), applied, state, orders if by_policy else None
        return np.asarray(applied)

    def record(self, outcome: Outcome, applied: np.ndarray | None = None) -> None:
        """Take in what came of the last action [A], or of another that was applied instead."""
        reading, own, state, orders = self._pending
        applied = own if applied is None else applied
        after, reward, terminated, truncated, info = (np.array(each).ravel() for each in outcome)
        hidden = info[1:][[x.signal.column for x in self._description.limits if x.signal.in_info]]
        rest = np.bool(terminated[0]), np.int32(self.position), hidden, np.bool(orders is not None)
        self.journal.append(Step(reading, applied, reward[0], after, *rest))
        self._state = self._chain.track(state, applied)
        self.position = 0 if terminated or truncated else self.position + 1
        if orders is self.orders and self._baseline:
            has_breached = (self._excess(after, hidden) > 0).any()
            self._shortfall += np.inf if has_breached else orders.floor[0] - float(reward[0])

    def give(self, orders: Orders) -> None:
        self.orders, self._shortfall = orders, 0.0

    def snapshot(self) -> Weights:
        """Return what changes with each step, but for the journal, which only grows."""
        counts = np.array([len(self.journal), self.position, self._shortfall])
        return flatten({"counts": counts, "stages": self._state}, "pilot/")

    def restore(self, saved: Weights) -> None:
        """Load a snapshot and the journal, and bring the baseline to the running episode."""
        columns = (saved.get(f"journal/{name}", ()) for name in Step._fields)
        self.journal[:] = map(Step._make, zip(*columns, strict=True))
        self.position, self._shortfall = int(saved["pilot/counts"][1]), saved["pilot/counts"][2]
        for position, step in enumerate(self.journal.running(self.position)):
            self._baselines(step.reading, position)
        self._follow(self._chain_for(self.orders.policy))
        with suppress(UsageError):  # The policy's stages are new, and were yet to be followed.
            self._state = fill(self._state, saved, "pilot/stages/")

    def _chain_for(self, policy: Policy | None) -> Chain:
        if policy and policy.interface.stages != self._chain.interface.stages:
            self._follow(Chain(policy.interface))
        return self._chain

    def _follow(self, chain: Chain) -> None:
        self._chain, self._state = chain, chain.start()
        for step in self.journal.running(min(self.position, FOLLOWED_STEPS)):
            self._state = chain.track(chain.observe(self._state, step.reading)[1], step.applied)

    def _baselines(self, reading: np.ndarray, position: int) -> np.ndarray | None:
        """Return the baseline's action. It runs at every step, so that it can take over at any."""
        interface = self._interface
        if interface.takes_baseline:
            return reading[interface.fields_size :]
        return self._baseline.at(position, interface.observed(reading)) if self._baseline else None

    def _is_near(self, frame: np.ndarray, actions: list[np.ndarray], orders: Orders) -> bool:
        """Tell whether a limit would be passed after the first action, and then the second.

        A model knows of the actions that are still on their way. The trend holds if it is wrong.
        """
        if not self._description.limits:
            return False
        if not (past := self.journal.running(min(self.position, TREND_STEPS + 1))):
            return bool((self._excess(frame, np.nan) > 0).any())
        now = self._excess(frame, past[-1].hidden)
        slope = (now - self._excess(past[0].next_reading, past[0].hidden)) / max(len(past) - 1, 1)
        if (now + orders.lead * np.maximum(slope, 0) > 0).any():
            return True
        if not (model := orders.model):
            return False
        foreseen = self._foreseen(model, frame, [actions[0], *actions[1:] * orders.lead])
        return any((self._excess(x, x[len(frame) :]) > 0).any() for x in foreseen)

    def _foreseen(
        self, model: PlantModel, frame: np.ndarray, actions: list[np.ndarray]
    ) -> np.ndarray:
        """Return the lowest and the highest signals [2, S] that these actions may lead to."""
        past, size = self.journal.running(min(self.position, model.lags)), len(frame)
        *_, center, radius = self._interface.bounds.box.arrays
        frames, hidden = [*(x.reading[:size] for x in past), frame], [x.hidden for x in past]
        applied = center + radius * np.array([*(x.applied for x in past), *np.clip(actions, -1, 1)])
        rows = np.hstack([frames, [hidden[0], *hidden], applied[: len(frames)]])
        rows = np.nan_to_num(model.standard(rows, slice(None)))
        window = rows[np.maximum(len(past) - np.arange(model.lags), 0)]
        window, signals, seen = np.stack([[window]] * model.members), slice(model.signals), []
        for action in applied[len(past) :]:
            window[:, :, 0, model.signals :] = model.standard(action, slice(model.signals, None))
            seen.append(model.advance(window, rows[-1:, signals]))
            window = np.roll(window, 1, 2)
            window[:, :, 0, signals] = seen[-1]
        ends, noise = np.quantile(seen, [0, 1], (0, 1, 2)), model.arrays["noise"][:256].std(0)
        ends += CAUTION * (ends - rows[-1, signals]) + np.outer([-3, 3], noise)
        return np.asarray(model.raw(ends, signals))

    def _excess(self, frame: np.ndarray, hidden: np.ndarray | float) -> np.ndarray:
        limits, info = self._description.limits, np.zeros(len(self._description.info_keys))
        info[[each.signal.column for each in limits if each.signal.in_info]] = hidden
        return np.array([each.excess(frame, info) for each in limits])


def _pattern(seed: int, actions: int, is_alone: bool) -> np.ndarray:
    """Draw a test signal [PATTERN, A] whose levels last for different times.

    Beside a baseline it is at its limits, which tells most for its size. Alone, its size varies.
    """
    rng = np.random.default_rng(episode_seed(seed, Stream.ACT, 0))
    levels = rng.uniform(-1, 1, (actions, PATTERN))
    rows = np.array([each.repeat(rng.choice(HOLDS, PATTERN))[:PATTERN] for each in levels])
    sizes = np.resize(np.repeat(SIZES, 25), PATTERN)
    return np.asarray(rows * sizes if is_alone else np.sign(rows), np.float32).T
