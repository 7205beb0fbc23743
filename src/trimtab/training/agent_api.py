"""`trimtab.Agent`: an agent for a loop that the user owns."""

import copy
import os
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import ActorLearner
from trimtab.assembly import from_spaces
from trimtab.assembly.machine import hardware
from trimtab.assembly.machine.host_state import as_guest
from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.trees import assign, mapped
from trimtab.core.types import Transition, Tree, Weights
from trimtab.envs.checks.reading import has_origins, with_origins
from trimtab.envs.goals import TRIAL_STEPS
from trimtab.envs.masks import in_info
from trimtab.envs.simulators.base import Outcome
from trimtab.envs.simulators.results import read_flag, read_reward
from trimtab.loops.base import Report
from trimtab.loops.collector import Collector, Decision
from trimtab.monitor.advice import Advisor
from trimtab.nets.network import networks_of
from trimtab.policy.baseline import RewindingBaseline
from trimtab.policy.file import stored_table
from trimtab.policy.loaded import AnyPolicy, Policy
from trimtab.policy.ranges import TrainedRanges
from trimtab.policy.stages.screen import with_stand_ins
from trimtab.policy.stored import read_interface
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import ABSENT
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.trees import fill, flatten
from trimtab.training import agent_inputs
from trimtab.training.agent_folders import AgentFolders
from trimtab.training.agent_inputs import LearningScreen, Screened, as_part_of, take_judges
from trimtab.training.backlog import Backlog
from trimtab.training.checkpointing import first_start
from trimtab.training.exported_policy import policy_of

ADVICE_STEPS = 500
RANGE_STEPS = 1_000
"""Each time that this many steps have been learned from, the screen takes the policy's ranges."""
BASELINE_DIFFERS = (
    "Replaying the episode did not bring the baseline back to its last action. It is another "
    "controller or a random one, or the episode is too long to keep. Its action may jump."
)


class _class_only(classmethod):  # type: ignore[type-arg]
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        def refuse(*_: Any, **__: Any) -> None:
            raise UsageError(
                "load() makes a new agent, and would leave this one as it is. "
                "Write: agent = trimtab.Agent.load(path)"
            )

        return super().__get__(None, owner) if instance is None else refuse


class Agent:
    """Call `act` and `observe` in turn, and `learn` whenever there is time.

    `settings` are those of `trimtab.train`, as far as they need no environment.
    `action_mask` says that `act` and `observe` will get a mask beside each observation.
    Hindsight needs `compute_reward` among them, and may have `compute_terminated`.
    Another thread may call `learn`, `policy` and `save` at any time.
    """

    outside = 0
    """0, or 1 + the index of the last reading's first input that was far outside its range."""
    rejected = 0
    """0, or 1 + the index of the last reading's first input that was replaced as impossible."""
    _has_warned = False
    _block: Transition
    _steps: int
    _decision: Decision | None
    """The last decision, until it has been observed."""
    _acting_thread: int | None = None
    _is_outdated = False
    """Whether an on-policy learner has learned since that decision."""

    def __init__(
        self,
        algorithm: Reference,
        observation_space: Any,
        action_space: Any,
        *,
        action_mask: bool = False,
        **settings: Any,
    ) -> None:
        with as_guest():
            spaces, judges = (observation_space, action_space), take_judges(settings)
            config, interface = from_spaces.describe(algorithm, *spaces, settings, action_mask)
            self._begin(config, interface, judges, None, observation_space)

    @_class_only
    @as_guest()
    def load(
        cls: Any, path: str | os.PathLike[str], *, trust: bool = False, **settings: Any
    ) -> "Agent":
        """Return the agent as it was saved. Pass again any setting that was given as an object."""
        folder, judges = Path(path).expanduser().absolute(), take_judges(settings)
        settings.pop("action_mask", None)  # The saved interface has it.
        config = from_spaces.stored(folder, settings, trust)
        arrays, header = Checkpoint(folder / "checkpoint").load()
        if "loop/waiting/reward" not in arrays:
            raise UsageError(f"{folder} was made by train, not by Agent.save. Use init_from.")
        agent = cls.__new__(cls)
        table = stored_table(folder) if "count" in header["interface"]["bounds"] else None
        agent._begin(config, read_interface(header["interface"], table), judges, folder)
        return agent

    @property
    def steps(self) -> int:
        """The transitions observed so far."""
        return self._steps

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """Return an exploring action, in the environment's units. It never waits for an update."""
        with self._backlog.lock:
            self._acting_thread = threading.get_ident()
            self._require_idle("act")
            stages, position = self._collector.stages, int(self._collector.position[0])
            last = self._screen.last
            with as_part_of("act"):  # The reading may be fresher than the one that `observe` got.
                screened, reading = self._read(observation, action_mask, last, position)
                self._interface.require_options(reading)
            before = stages.tracked if position else stages.chain.start(1)
            stages.observe(before, reading)
            self._backlog.refresh()
            decision = self._collector.decide()
            self._decision, self._screened, self._is_outdated = decision, screened, False
            self._first = None if self._steps else (copy.deepcopy(observation), reading)
        self._tell(screened)
        return self._interface.bounds.decode(decision.applied[0])

    def observe(
        self,
        next_observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        action: Any = None,
        info: Any = None,
        action_mask: Any = None,
    ) -> None:
        """Record what came of the last action.

        Pass `action` if another was really applied, and `info` if `limits` names a number in it.
        `action_mask` is that of the next observation, and may be left out at an episode's end.
        """
        if (decision := self._decision) is None:
            raise UsageError("observe() tells what came of an action, so call act() first.")
        collector, stages = self._collector, self._collector.stages
        with self._backlog.lock:
            with as_part_of("observe"):
                ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
                keys = self._description.info_keys
                rest = read_reward(reward), *ends, agent_inputs.read_limited(info, keys)
                if action is not None:
                    applied = agent_inputs.read_applied(action, self._interface.bounds)
                    decision = decision._replace(applied=applied)
                    # A policy gradient needs the action that was drawn, whatever changed it later.
                    if not self._core.learner.on_policy:
                        undone = stages.chain.undo(stages.state, applied)
                        decision = decision._replace(action=undone)
                before, position = self._screened, int(collector.position[0]) + 1
                if self._interface.choices and action_mask is None and in_info(info) is not ABSENT:
                    action_mask = in_info(info)
                if action_mask is None and any(ends) and self._interface.mask_is_beside:
                    action_mask = ABSENT
                screened, reading = self._read(next_observation, action_mask, before, position)
                if self._goals and self._steps < TRIAL_STEPS:
                    self._goals.check(reading, np.array(rest[:1]), np.array(ends[:1]), rest[3])
            if not self._steps:
                self._find_origins(next_observation, reading)
            collector.record(decision, Outcome(reading, *rest))
            self._steps, self._decision, self._screen.last = self._steps + 1, None, self._screened
            if any(ends):
                self.reset()
            if self._is_outdated:
                collector.filled = 0
            elif collector.filled == self._core.block:
                collector.filled = 0
                if not (self._backlog.blocks and self._core.learner.on_policy):
                    self._backlog.add(mapped(np.copy, self._block))
        self._tell(screened)

    def reset(self) -> None:
        """Abandon the episode and any action not yet observed. The stages and baseline restart."""
        with self._backlog.lock:
            self._collector.position[0], self._decision = 0, None

    def learn(self) -> dict[str, float]:
        """Make the updates that were earned before this call, and return their metrics."""
        self._require_idle("learn")
        counters, learner = self._backlog.counters, self._core.learner
        total, learned = self._core.empty_sums(), len(self._backlog.blocks)
        for _ in range(learned):
            total += self._learn_block()
            Report(sums=total).require_sound(learner.metrics, counters.step)
        stalls = any(network.stops_learning for network in networks_of(learner))
        if learned and stalls and counters.step > self._config["horizon"]:
            warnings.warn("The learning rate has fallen to 0: steps was too low.", stacklevel=2)
        means = (total[:-1] / max(total[-1], 1)).tolist()
        metrics = dict(zip(learner.metrics, means, strict=True)) if total[-1] else {}
        if metrics and counters.step >= self._advice_due:
            self._advise(metrics)
        return metrics

    def policy(self) -> AnyPolicy:
        """Return a noise-free copy of the present policy, with its own copy of any baseline."""
        with self._backlog.between_updates():
            about = self._about | {"step": self._backlog.counters.step}
            policy = policy_of(self._core, self._interface, self._backlog.train_step.state, about)
        if self._baseline and isinstance(policy, Policy):
            policy.correcting(self._baseline.source())
        return policy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent into a new folder, or one that it has been saved to or loaded from."""
        self._require_idle("save")
        folder, backlog = Path(path).expanduser().absolute(), self._backlog
        with backlog.between_updates():
            with backlog.lock:
                backlog.refresh()
                snapshot = flatten(self._in_hand(len(backlog.blocks)))
                if self._baseline:
                    snapshot["baseline"] = self._baseline.past(int(self._collector.position[0]))
            self._folders.save(folder, self._interface, backlog, snapshot)

    def _begin(
        self, config: Config, interface: Interface, judges: Any, folder: Any, space: Any = None
    ) -> None:
        self._baseline, self._goals = None, from_spaces.goal_task(config, interface, judges)
        if interface.takes_baseline:
            self._baseline = RewindingBaseline(references.load(config["baseline"]), interface)
        self._description, setup = from_spaces.build(config, interface, folder, space, self._goals)
        for notice in setup.notices:
            print(notice, file=sys.stderr)
        for warning in setup.warnings:
            warnings.warn(warning, stacklevel=3)
        self._interface = interface
        self._config, self._core, self._experience = config, setup.agent, setup.experience
        self._about, self._folders, run = setup.about(interface), AgentFolders(setup), config.run
        self._advisor, self._advice_due = Advisor(self._core, interface, config.given), 0
        with hardware.placed_on(setup.device):
            if folder:
                start = self._folders.load(folder, interface)
            else:
                start = first_start(self._core, run.seed, run.init_from)
            self._backlog = Backlog(self._core, start, config["horizon"], setup.device)
        self._collector = Collector(self._core, interface, Outcome.empty(1, self._description))
        self._screen = LearningScreen(interface, space)
        self._block = self._core.empty_block()
        self._collector.connect(self._backlog.plan, self._block)
        self._decision, self._steps = None, 0
        if run.init_from or start.counters.step >= RANGE_STEPS:
            self._refresh_ranges()
        if start.saved is not None:
            self._restore(start.saved)

    def _restore(self, arrays: Weights) -> None:
        collector, template = self._collector, self._in_hand(len(arrays["waiting/reward"]) - 1)
        # Format 2 has no screen, which then starts as it is.
        saved = fill(template, flatten(template["screen"], "screen/") | arrays)
        *self._backlog.blocks, unfinished = (
            jax.tree.map(lambda field, n=n: field[n].copy(), saved["waiting"])
            for n in range(len(saved["waiting"].reward))
        )
        own = self._block, collector.stages.tracked, collector.carry
        assign(own, (unfinished, saved["stages"], saved["carry"]))
        self._steps, collector.filled, collector.position[0] = saved["counts"].tolist()
        assign(self._backlog.plan, saved["plan"])
        self._screen.last = Screened(*saved["screen"]["last"])
        self._screen.use(saved["screen"]["ends"])
        if self._baseline and (position := int(collector.position[0])):
            last = self._baseline.replay(arrays["baseline"], position)
            if not np.array_equal([last], saved["stages"]["baseline"]):
                warnings.warn(BASELINE_DIFFERS, stacklevel=6)

    def _read(
        self, observation: Any, mask: Any, before: Screened, position: int
    ) -> tuple[Screened, np.ndarray]:
        """Screen an observation, and return its reading [1, R] too. A step may be read again."""
        if mask is not None and not self._interface.mask:
            raise UsageError("an action mask needs an agent that was made with action_mask=True")
        frame = self._interface.encode(observation, mask=mask)
        screened = self._screen(frame, before, not position)
        if not self._baseline:
            return screened, screened.frame[None]
        if screened.rejected:
            observation = with_stand_ins(self._interface, observation, screened.frame)
        action = self._baseline.at(position, observation)
        return screened, np.concatenate([screened.frame, action])[None]

    def _tell(self, screened: Screened) -> None:
        self.outside, self.rejected = screened.outside, screened.rejected
        if self.rejected and not self._has_warned:
            self._has_warned, names = True, self._about.get("observation_names", ())
            name = TrainedRanges(self._interface.public, {}, names).inputs[self.rejected - 1].name
            warnings.warn(
                f"{name} was impossibly far from all that the agent has seen, and was replaced. "
                "A value that persists is believed. agent.rejected tells of each such step.",
                stacklevel=3,
            )

    def _refresh_ranges(self) -> None:
        assert isinstance(self._core, ActorLearner)
        weights = self._core.policy_weights(self._backlog.train_step.state)
        with self._backlog.lock:
            self._screen.follow(weights)

    def _find_origins(self, second: Any, reading: np.ndarray) -> None:
        """Look for origins in the first step, before any row is stored, and encode it by them."""
        settings, interface = self._config.given, self._interface
        if not (settings["normalize_observations"] and self._first) or settings["init_from"]:
            return
        steps = self._first, (second, reading)

        def frames(agent: Interface) -> np.ndarray:
            return np.stack([agent.encode(x, mask=interface.mask_in(row[0])) for x, row in steps])

        found = with_origins(interface, frames)
        if not has_origins(found):
            return
        # Loaded episodes are in float32 already, and limits and goals are compiled.
        limited = [x.signal.column for x in self._description.limits if not x.signal.in_info]
        if self._experience or self._folders.known or self._goals or found.origins[limited].any():
            text = "float32 rounds a number that is far from zero. Subtract its typical value."
            warnings.warn(text, stacklevel=3)
            return
        for (_, row), frame in zip(steps, frames(found), strict=True):
            row[0, : found.fields_size] = frame
        self._interface = found  # Only the encoding changes, which the stages never see.
        self._screen = LearningScreen(found, self._description.observation_space)
        self._collector.stages.begin([0], self._first[1])
        self._advisor = Advisor(self._core, found, settings)

    def _advise(self, metrics: dict[str, float]) -> None:
        with self._backlog.between_updates():
            self._advice_due = self._backlog.counters.step + ADVICE_STEPS
            state, advisor = self._backlog.train_step.state, self._advisor
            advice = advisor.on_state(state) + advisor.on_metrics(metrics)
            advice += advisor.on_rows(state) if advisor.wants_rows else []
        for text in advice:
            warnings.warn(text, stacklevel=3)

    def _in_hand(self, waiting: int) -> Tree:
        """Return what a save holds beside the state, with this many full blocks waiting."""
        blocks = (self._backlog.blocks + [self._block] * (waiting + 1))[: waiting + 1]
        return {
            "waiting": jax.tree.map(lambda *fields: np.stack(fields), *blocks),
            "counts": np.array([self._steps, self._collector.filled, self._collector.position[0]]),
            "stages": self._collector.stages.tracked,
            "carry": self._collector.carry,
            "plan": self._backlog.plan,
            "screen": {"last": self._screen.last[:2], "ends": self._screen.ends},
        }

    def _learn_block(self) -> np.ndarray:
        backlog = self._backlog
        with backlog.between_updates():
            if not backlog.blocks:  # Another thread has taken it.
                return self._core.empty_sums()
            try:
                sums = backlog.learn(self._acting_thread != threading.get_ident())
                if backlog.counters.step % RANGE_STEPS < self._core.block:
                    self._refresh_ranges()
                return sums
            finally:
                with backlog.lock:
                    backlog.finish()
                    if self._core.learner.on_policy:  # Later rows are from a policy that is gone.
                        self._collector.filled, self._is_outdated = 0, True

    def _require_idle(self, method: str) -> None:
        if self._decision is not None and self._acting_thread == threading.get_ident():
            raise UsageError(f"Call observe() for the last action before {method}(), or reset().")
