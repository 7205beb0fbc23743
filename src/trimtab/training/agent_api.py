"""`trimtab.Agent`: an agent for a loop that the user owns."""

import copy
import os
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.assembly import datasets, from_spaces
from trimtab.assembly.machine import hardware
from trimtab.assembly.machine.host_state import as_guest
from trimtab.config.request import Config
from trimtab.config.stored import changes_from
from trimtab.core import references
from trimtab.core.backend import jax
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Reference
from trimtab.core.types import Transition, Tree
from trimtab.envs.checks.reading import has_origins, with_origins
from trimtab.envs.simulators.base import Outcome
from trimtab.envs.simulators.results import read_flag, read_reward
from trimtab.loops.base import Report
from trimtab.loops.collector import Collector, Decision
from trimtab.loops.packing import assign
from trimtab.monitor.advice import Advisor
from trimtab.nets.network import networks_of
from trimtab.policy.chain import Chain
from trimtab.policy.file import stored_table
from trimtab.policy.loaded import AnyPolicy
from trimtab.policy.stored import read_interface
from trimtab.spaces.interface import Interface
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import show
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.folder import RunFolder
from trimtab.store.trees import fill, flatten
from trimtab.training.backlog import Backlog
from trimtab.training.checkpointing import CheckpointManager, RunState, first_start
from trimtab.training.exported_policy import policy_of

ADVICE_STEPS = 500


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
    Another thread may call `learn`, `policy` and `save` at any time.
    """

    _block: Transition
    _steps: int
    _decision: Decision | None
    """The last one, until it has been observed."""
    _acting_thread: int | None = None
    _is_outdated = False
    """Whether an on-policy learner has learned since that decision."""

    def __init__(
        self, algorithm: Reference, observation_space: Any, action_space: Any, **settings: Any
    ) -> None:
        with as_guest():
            spaces = observation_space, action_space
            self._begin(*from_spaces.describe(algorithm, *spaces, settings), None, spaces[0])

    @_class_only
    @as_guest()
    def load(
        cls: Any, path: str | os.PathLike[str], *, trust: bool = False, **settings: Any
    ) -> "Agent":
        """The agent as it was saved. Pass again any setting that was given as an object."""
        folder = Path(path).expanduser().absolute()
        config = from_spaces.stored(folder, settings, trust)
        arrays, header = Checkpoint(folder / "checkpoint").load()
        if "loop/waiting/reward" not in arrays:
            raise UsageError(f"{folder} was made by train, not by Agent.save. Use init_from.")
        agent = cls.__new__(cls)
        table = stored_table(folder) if "count" in header["interface"]["bounds"] else None
        agent._begin(config, read_interface(header["interface"], table), folder)
        return agent

    @property
    def steps(self) -> int:
        """The transitions observed so far."""
        return self._steps

    def act(self, observation: Any) -> Any:
        """An exploring action, in the environment's units. It makes no call to JAX."""
        with self._backlog.lock:
            self._acting_thread = threading.get_ident()
            self._require_idle("act")
            frame, collector = self._encode(observation, "act"), self._collector
            stages = collector.stages
            # The reading may be fresher than the one that `observe` got.
            before = stages.tracked if collector.position[0] else stages.chain.start(1)
            stages.observation[...], stages.state = stages.chain.observe(before, frame[None])
            self._decision, self._is_outdated = collector.decide(self._backlog.plan), False
            self._first = None if self._steps else copy.deepcopy(observation)
            return self._interface.bounds.decode(self._decision.applied[0])

    def observe(
        self,
        next_observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        action: Any = None,
    ) -> None:
        """What came of the last action. Pass `action` if another was really applied."""
        if (decision := self._decision) is None:
            raise UsageError("observe() tells what came of an action, so call act() first.")
        if not self._steps:
            self._find_origins(next_observation)
        frame, collector = self._encode(next_observation, "observe"), self._collector
        try:
            ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
            outcome = Outcome(frame[None], read_reward(reward), *ends, info=())
            applied = None if action is None else self._applied(action)
        except TrimtabError as error:
            raise UsageError(f"observe(): {error}.") from None
        # A policy gradient needs the action that was drawn. What changed it is part of the plant.
        if applied is not None and not self._core.learner.on_policy:
            decision = decision._replace(action=applied)
        with self._backlog.lock:
            collector.record(self._block, decision, outcome)
            self._steps, self._decision = self._steps + 1, None
            if any(ends):
                self.reset()
            if self._is_outdated:
                collector.filled = 0
            elif collector.filled == self._core.block:
                collector.filled = 0
                if not (self._backlog.blocks and self._core.learner.on_policy):
                    self._backlog.add(self._block)
                    self._block = self._core.empty_block()

    def reset(self) -> None:
        """Abandons the episode, and any action that has not been observed."""
        with self._backlog.lock:
            self._collector.position[0], self._decision = 0, None

    def learn(self) -> dict[str, float]:
        """Makes the updates that were earned before this call, and returns their metrics."""
        self._require_idle("learn")
        counters, learner = self._backlog.counters, self._core.learner
        total, learned = self._core.empty_sums(), len(self._backlog.blocks)
        for _ in range(learned):
            total += self._learn_block()
            Report(sums=total).require_sound(learner.metrics, counters.step)
        stalls = any(network.stops_learning for network in networks_of(learner))
        if learned and stalls and counters.step > self._horizon:
            warnings.warn("The learning rate has fallen to 0: steps was too low.", stacklevel=2)
        means = (total[:-1] / max(total[-1], 1)).tolist()
        metrics = dict(zip(learner.metrics, means, strict=True)) if total[-1] else {}
        if metrics and counters.step >= self._advice_due:
            self._advise(metrics)
        return metrics

    def policy(self) -> AnyPolicy:
        """A noise-free copy of the present policy."""
        with self._backlog.between_updates():
            about = self._about | {"step": self._backlog.counters.step}
            return policy_of(self._core, self._interface, self._backlog.train_step.state, about)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Into a new folder, or one that it has been saved to or loaded from."""
        self._require_idle("save")
        with self._backlog.between_updates():
            self._save(RunFolder(Path(path).expanduser().absolute()))

    def _save(self, folder: RunFolder) -> None:
        # A save writes only the new rows, so the folder must be as this agent left it.
        checkpoints, left = self._checkpoints.get(folder.path, (None, None))
        if checkpoints is None or left != _digest(folder.path):
            if folder.stored_config() is not None:
                raise UsageError(
                    f"{folder.path} holds another agent or run. Load it, or save elsewhere."
                )
            checkpoints = CheckpointManager(folder.path, self._core, self._interface, self._about)
        with folder.claimed():
            if not (stored := folder.stored_config()) or changes_from(self._config, stored):
                folder.write_config(self._config.for_file())
            datasets.keep(self._experience, self._interface, folder.path)
            backlog = self._backlog
            with backlog.lock:
                snapshot = copy.deepcopy(flatten(self._in_hand(len(backlog.blocks))))
            try:
                checkpoints.save(backlog.train_step.state, backlog.counters, snapshot, RunState())
            finally:
                self._checkpoints[folder.path] = checkpoints, _digest(folder.path)

    @property
    def _interface(self) -> Interface:
        return self._collector.stages.chain.interface

    def _begin(
        self, config: Config, interface: Interface, folder: Path | None, space: Any = None
    ) -> None:
        setup = from_spaces.build(config, interface, folder, space)
        for notice in setup.notices:
            print(notice, file=sys.stderr)
        for warning in setup.warnings:
            warnings.warn(warning, stacklevel=3)
        self._config, self._horizon = config, config["horizon"]
        self._core, self._experience, self._device = setup.agent, setup.experience, setup.device
        self._about: dict[str, Any] = {"algorithm": references.name_of(config.algorithm)}
        self._checkpoints: dict[Path, tuple[CheckpointManager, bytes | None]] = {}
        self._advisor, self._advice_due = Advisor(self._core, interface, config.given), 0
        run = config.run
        with hardware.placed_on(self._device):
            if folder:
                checkpoints = CheckpointManager(folder, self._core, interface, self._about)
                self._checkpoints[folder] = checkpoints, _digest(folder)
                start = checkpoints.start(run.seed, None)[0]
            else:
                start = first_start(self._core, run.seed, run.init_from)
            self._backlog = Backlog(self._core, start, self._horizon, self._device)
        self._collector = collector = Collector(self._core, interface)
        self._block = self._core.empty_block()
        self._decision, self._steps = None, 0
        if start.saved is not None:
            saved = fill(self._in_hand(len(start.saved["waiting/reward"]) - 1), start.saved)
            *self._backlog.blocks, self._block = (
                jax.tree.map(lambda field, n=n: field[n].copy(), saved["waiting"])
                for n in range(len(saved["waiting"].reward))
            )
            collector.stages.tracked, collector.carry = saved["stages"], saved["carry"]
            self._steps, collector.filled, collector.position[0] = saved["counts"].tolist()
            assign(self._backlog.plan, saved["plan"])

    def _find_origins(self, second: Any) -> None:
        """From the first step, as nothing is stored yet."""
        settings, interface = self._config.given, self._interface
        if not settings["normalize_observations"] or settings["init_from"]:
            return
        self._encode(second, "observe")
        pair = self._first, second
        found = with_origins(interface, lambda agent: np.stack([agent.encode(x) for x in pair]))
        if not has_origins(found):
            return
        # Loaded episodes are in float32 already, and would not match.
        if self._experience or self._checkpoints:
            text = "float32 rounds a number that is far from zero. Subtract its typical value."
            warnings.warn(text, stacklevel=3)
            return
        self._collector.stages.chain = Chain(found)
        self._collector.stages.begin([0], found.encode(self._first)[None])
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
        blocks = (self._backlog.blocks + [self._block] * (waiting + 1))[: waiting + 1]
        return {
            "waiting": jax.tree.map(lambda *fields: np.stack(fields), *blocks),
            "counts": np.array([self._steps, self._collector.filled, self._collector.position[0]]),
            "stages": self._collector.stages.tracked,
            "carry": self._collector.carry,
            "plan": self._backlog.plan,
        }

    def _learn_block(self) -> np.ndarray:
        backlog = self._backlog
        with backlog.between_updates():
            if not backlog.blocks:  # Another thread has taken it.
                return self._core.empty_sums()
            try:
                return backlog.learn(self._acting_thread != threading.get_ident())
            finally:
                with backlog.lock:
                    backlog.finish()
                    if self._core.learner.on_policy:  # Later rows are from a policy that is gone.
                        self._collector.filled, self._is_outdated = 0, True

    def _applied(self, action: Any) -> np.ndarray:
        actions = self._interface.bounds
        wanted = (
            f"be {actions}" if isinstance(actions, Mixed) else f"have the shape {actions.shape}"
        )
        try:
            flat = actions.flat(action)
        except (TypeError, ValueError, LookupError):
            raise UsageError(f"action should {wanted}, got {show(action)}") from None
        for index in np.flatnonzero(~actions.allows(flat)).tolist():
            raise UsageError(
                f"action[{index}] is {flat[index]:g}, not {actions.describe_range(index)}"
            )
        return actions.encode(flat)

    def _encode(self, observation: Any, method: str) -> np.ndarray:
        try:
            return self._interface.encode(observation)
        except TrimtabError as error:
            raise UsageError(f"{method}(): {error}.") from None

    def _require_idle(self, method: str) -> None:
        if self._decision is not None and self._acting_thread == threading.get_ident():
            raise UsageError(f"Call observe() for the last action before {method}(), or reset().")


def _digest(folder: Path) -> bytes | None:
    return Checkpoint(folder / "checkpoint").digest()
