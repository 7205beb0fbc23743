"""`trimtab.Agent`: an agent for a loop that the user owns."""

import copy
import os
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.assembly import from_spaces
from trimtab.assembly.machine import hardware
from trimtab.assembly.machine.host_state import as_guest
from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.types import Weights
from trimtab.envs.checks.reading import has_origins, with_origins
from trimtab.envs.goals import TRIAL_STEPS
from trimtab.envs.masks import in_info
from trimtab.envs.simulators.base import Outcome
from trimtab.envs.simulators.results import read_flag, read_reward
from trimtab.envs.source import Source
from trimtab.loops.base import Report
from trimtab.monitor.advice import Advisor
from trimtab.nets.network import networks_of
from trimtab.policy.baseline import RewindingBaseline
from trimtab.policy.file import stored_table
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import TrainedRanges
from trimtab.policy.stages.screen import with_stand_ins
from trimtab.policy.stored import read_interface
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import ABSENT
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.trees import fill, flatten
from trimtab.training import agent_inputs
from trimtab.training.agent_folders import AgentFolders
from trimtab.training.agent_inputs import LearningScreen, Screened, as_part_of, take_judges
from trimtab.training.agent_replay import ReplayEngine
from trimtab.training.agent_thread import Background, yielding
from trimtab.training.checkpointing import first_start
from trimtab.training.on_plant.coach import plan_of
from trimtab.training.on_plant.engine import ModelEngine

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
    With `background`, a thread learns and saves until `close`. Your own threads may also call
    `learn`, `policy` and `save` at any time.
    """

    outside = 0
    """0, or 1 + the index of the last reading's first input that was far outside its range."""
    rejected = 0
    """0, or 1 + the index of the last reading's first input that was replaced as impossible."""
    _has_warned = False
    _is_waiting = False
    """Whether an action has yet to be observed."""
    _acting_thread: int | None = None
    _background: Background | None = None
    _engine: ReplayEngine | ModelEngine

    def __init__(
        self,
        algorithm: Reference,
        observation_space: Any,
        action_space: Any,
        *,
        action_mask: bool = False,
        background: bool = False,
        **settings: Any,
    ) -> None:
        with as_guest():
            spaces, judges = (observation_space, action_space), take_judges(settings)
            config, interface = from_spaces.describe(algorithm, *spaces, settings, action_mask)
            self._begin(config, interface, judges, None, observation_space)
        self._background = Background(self.learn) if background else None

    @_class_only
    @as_guest()
    def load(
        cls: Any,
        path: str | os.PathLike[str],
        *,
        trust: bool = False,
        background: bool = False,
        **settings: Any,
    ) -> "Agent":
        """Return the agent as it was saved. Pass again any setting that was given as an object."""
        folder, judges = Path(path).expanduser().absolute(), take_judges(settings)
        settings.pop("action_mask", None)  # The saved interface has it.
        config = from_spaces.stored(folder, settings, trust)
        arrays, header = Checkpoint(folder / "checkpoint").load()
        if not {"loop/waiting/reward", "loop/screen/ends"} & arrays.keys():
            raise UsageError(f"{folder} was made by train, not by Agent.save. Use init_from.")
        agent = cls.__new__(cls)
        table = stored_table(folder) if "count" in header["interface"]["bounds"] else None
        interface = read_interface(header["interface"], table)
        if config.learns_between_episodes:  # Its policy may have stages that it chose later.
            interface = config.build(Source).staged(replace(interface, stages=()))
        agent._begin(config, interface, judges, folder)
        agent._background = Background(agent.learn) if background else None
        return agent

    @property
    def steps(self) -> int:
        """The transitions observed so far."""
        return self._engine.steps

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """Return an exploring action, in the environment's units. It never waits for an update."""
        engine = self._engine
        with engine.lock:
            if self._is_waiting and self._acting_thread == threading.get_ident():
                raise UsageError("Call observe() for the last action before act(), or reset().")
            self._acting_thread, last = threading.get_ident(), self._screen.last
            with as_part_of("act"):  # The reading may be fresher than the one that `observe` got.
                screened, reading = self._read(observation, action_mask, last, engine.position)
                self._interface.require_options(reading)
            applied = engine.decide(reading)
            self._is_waiting, self._screened = True, screened
            self._first = None if engine.steps else (copy.deepcopy(observation), reading)
        self._tell(screened)
        return self._interface.bounds.decode(applied)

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
        if not self._is_waiting:
            raise UsageError("observe() tells what came of an action, so call act() first.")
        engine, bounds = self._engine, self._interface.bounds
        with engine.lock:
            with as_part_of("observe"):
                ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
                keys = self._description.info_keys
                rest = read_reward(reward), *ends, agent_inputs.read_limited(info, keys)
                applied = None if action is None else agent_inputs.read_applied(action, bounds)
                before, position = self._screened, engine.position + 1
                if self._interface.choices and action_mask is None and in_info(info) is not ABSENT:
                    action_mask = in_info(info)
                if action_mask is None and any(ends) and self._interface.mask_is_beside:
                    action_mask = ABSENT
                screened, reading = self._read(next_observation, action_mask, before, position)
                if self._goals and engine.steps < TRIAL_STEPS:
                    self._goals.check(reading, np.array(rest[:1]), np.array(ends[:1]), rest[3])
            if not engine.steps:
                self._find_origins(next_observation, reading)
            engine.record(Outcome(reading, *rest), applied)
            self._is_waiting, self._screen.last = False, self._screened
            if any(ends):
                self.reset()
        self._tell(screened)

    def reset(self) -> None:
        """Abandon the episode and any action not yet observed. The stages and baseline restart."""
        with self._engine.lock:
            self._engine.restart()
            self._is_waiting = False

    def learn(self, seconds: float | None = None) -> dict[str, float]:
        """Make the updates that were earned before this call, and return their metrics.

        With `seconds`, it stops where one more piece of work would take longer, but does at least
        one. A later call goes on from there.
        """
        engine, learner = self._engine, self._core.learner
        total, began, pieces = self._core.empty_sums(), time.perf_counter(), 0
        with (
            yielding()
            if self._acting_thread not in (None, threading.get_ident())
            else nullcontext()
        ):
            for pieces, sums in enumerate(engine.work(), 1):
                total += 0 if sums is None else sums
                Report(sums=total).require_sound(learner.metrics, engine.counters.step)
                if engine.counters.step % RANGE_STEPS < self._core.block:
                    self._refresh_ranges()
                spent = time.perf_counter() - began
                if seconds is not None and spent + spent / pieces > seconds:
                    break
        stalls = any(network.stops_learning for network in networks_of(learner))
        if pieces and stalls and engine.counters.step > self._config["horizon"]:
            warnings.warn("The learning rate has fallen to 0: steps was too low.", stacklevel=2)
        means = (total[:-1] / max(total[-1], 1)).tolist()
        metrics = dict(zip(learner.metrics, means, strict=True)) if total[-1] else {}
        if (
            metrics
            and engine.counters.step >= self._advice_due
            and isinstance(engine, ReplayEngine)
        ):
            self._advise(metrics)
        return metrics

    def policy(self) -> AnyPolicy:
        """Return a noise-free copy of the present policy, with its own copy of any baseline."""
        policy = self._engine.policy(self._interface, self._about)
        if self._baseline and isinstance(policy, Policy):
            policy.correcting(self._baseline.source())
        return policy

    def save(self, path: str | os.PathLike[str]) -> Future[None] | None:
        """Write the agent into a new folder, or one that it has been saved to or loaded from.

        With `background` it returns at once, and its future is done when the folder is written.
        """
        save = partial(self._save, Path(path).expanduser().absolute())
        return self._background.submit(save) if self._background else save()

    def close(self) -> None:
        """Stop learning in the background, once every save is done. Raise any error from there."""
        background, self._background = self._background, None
        if background:
            background.close()

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _save(self, folder: Path) -> None:
        engine = self._engine
        with yielding(), engine.at_rest() as state:
            with engine.lock:
                screen = {"last": self._screen.last[:2], "ends": self._screen.ends}
                snapshot = engine.snapshot() | flatten(screen, "screen/")
                if self._baseline:
                    snapshot["baseline"] = self._baseline.past(engine.position)
            with self._folders.writing(folder, self._interface) as manager:
                engine.save(manager, state, snapshot)

    def _begin(
        self, config: Config, interface: Interface, judges: Any, folder: Any, space: Any = None
    ) -> None:
        self._baseline, self._goals = None, from_spaces.goal_task(config, interface, judges)
        if interface.takes_baseline:
            self._baseline = RewindingBaseline(references.load(config["baseline"]), interface)
        self._description, setup = from_spaces.build(config, interface, folder, space, self._goals)
        is_modeled = config.learns_between_episodes
        for notice in *setup.notices, *[plan_of(config)] * (is_modeled and not folder):
            print(notice, file=sys.stderr)
        for warning in setup.warnings:
            warnings.warn(warning, stacklevel=3)
        self._interface = interface
        self._config, self._core, self._experience = config, setup.agent, setup.experience
        self._about, run = setup.about(self._description), config.run
        self._folders = AgentFolders(setup, self._about)
        self._advisor, self._advice_due = Advisor(self._core, interface, config.given), 0
        with hardware.placed_on(setup.device):
            if folder:
                start = self._folders.load(folder, self._description)
            else:
                start = first_start(self._core, run.seed, run.init_from)
            kind = ModelEngine if is_modeled else ReplayEngine
            self._engine = kind(setup, self._description, start, setup.device)
        self._screen = LearningScreen(interface, space)
        if run.init_from or start.counters.step >= RANGE_STEPS:
            self._refresh_ranges()
        if start.saved is not None:
            self._restore(start.saved)

    def _restore(self, arrays: Weights) -> None:
        screen = {"last": self._screen.last[:2], "ends": self._screen.ends}
        # Format 2 has no screen, which then starts as it is.
        saved = fill(screen, flatten(screen, "screen/") | arrays, "screen/")
        self._screen.last = Screened(*saved["last"])
        self._screen.use(saved["ends"])
        if self._baseline and (position := self._engine.position):
            last = self._baseline.replay(arrays["baseline"], position)
            if not np.array_equal([last], self._engine.baseline_action):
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
            self._has_warned, ranges = True, TrainedRanges(self._interface.public, {}, self._about)
            name = ranges.inputs[self.rejected - 1].name
            warnings.warn(
                f"{name} was impossibly far from all that the agent has seen, and was replaced. "
                "A value that persists is believed. agent.rejected tells of each such step.",
                stacklevel=3,
            )

    def _refresh_ranges(self) -> None:
        if weights := self._engine.policy_weights():
            with self._engine.lock:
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
        is_fixed = self._experience or self._folders.known or self._goals
        if is_fixed or found.origins[limited].any() or isinstance(self._engine, ModelEngine):
            text = "float32 rounds a number that is far from zero. Subtract its typical value."
            warnings.warn(text, stacklevel=3)
            return
        for (_, row), frame in zip(steps, frames(found), strict=True):
            row[0, : found.fields_size] = frame
        self._interface = found  # Only the encoding changes, which the stages never see.
        self._screen = LearningScreen(found, self._description.observation_space)
        self._engine.reread(self._first[1])
        self._advisor = Advisor(self._core, found, settings)

    def _advise(self, metrics: dict[str, float]) -> None:
        with self._engine.at_rest() as state:
            self._advice_due, advisor = self._engine.counters.step + ADVICE_STEPS, self._advisor
            advice = advisor.on_state(state) + advisor.on_metrics(metrics)
            advice += advisor.on_rows(state) if advisor.wants_rows else []
        for text in advice:
            warnings.warn(text, stacklevel=3)
