"""Picks and builds the loop that trains a group of seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trimtab.agent.actor_learner import ActorLearner
from trimtab.assembly.environment import Opened
from trimtab.assembly.setup import Setup
from trimtab.core.backend import collector_paused
from trimtab.envs.checks.endings import EndingCheck
from trimtab.envs.remaking import Remakable
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceSimulators
from trimtab.loops.base import Loop, Start
from trimtab.loops.device import DeviceLoop
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.loops.host import HostLoop
from trimtab.loops.offline import OfflineLoop
from trimtab.monitor.callbacks import Callbacks
from trimtab.training.arena import Evaluator
from trimtab.training.on_plant.coach import Coach
from trimtab.training.on_plant.loop import PlantLoop
from trimtab.training.session import Session

UNCUT_EPISODES = 4
"""Between evaluations on training's own batch. With none, it would never see an episode's end."""


@dataclass(frozen=True)
class LoopBuilder:
    opened: Opened
    setup: Setup
    training: Simulators
    group: Sequence[Session]
    evaluator: Evaluator
    callbacks: Callbacks

    def runner(self, start: Start) -> EpisodeRunner | None:
        """Return what steps the simulators, if Python does."""
        config, own = self.setup.config, self.group[0].checkpoints
        if (
            config["loop"] == "device"
            or config.given.get("offline")
            or config.given.get("model_based")
        ):
            return None
        outside = self.callbacks.interruption.outside
        return EpisodeRunner(self.training, own.agent, own.interface, start.seed, outside)

    def again(self, start: Start) -> Loop:
        """Build the loop of a seed whose agent has changed."""
        return self.loop(self.runner(start), [start])

    @collector_paused()
    def loop(self, runner: EpisodeRunner | None, starts: Sequence[Start]) -> Loop:
        config, session = self.setup.config, self.group[0]
        agent, interface = session.checkpoints.agent, session.checkpoints.interface
        if runner:
            return self._host_loop(runner, starts[0])
        assert isinstance(agent, ActorLearner)
        if config.learns_between_episodes:
            return self._plant_loop(starts[0])
        if config.learns_from_rows:
            return OfflineLoop(agent, config["horizon"], starts[0])
        assert isinstance(self.training, DeviceSimulators)
        if self.callbacks.callback and not hasattr(session, "loop"):
            session.show("The device loop gives a callback no step events; loop = host does.")
        return DeviceLoop(agent, interface, self.training.batch, config["horizon"], starts)

    def _plant_loop(self, start: Start) -> PlantLoop:
        (session,), description = self.group, self.training.description
        coach = Coach(self.setup, description, self.opened.source, session.seed, session.say)
        on_step = session.listener.on_step if self.callbacks.callback else None
        parts = session.checkpoints, self.callbacks.interruption, on_step
        session.coaching = PlantLoop(coach, self.training, start, *parts)
        return session.coaching

    def _host_loop(self, runner: EpisodeRunner, start: Start) -> HostLoop:
        (session,), config, opened = self.group, self.setup.config, self.opened
        agent, training, evaluator = session.checkpoints.agent, self.training, self.evaluator
        if isinstance(training, Remakable) and not opened.source.is_instance:
            session.runner = runner
        on_step = None
        if self.callbacks.callback and isinstance(agent, ActorLearner):
            on_step = partial(session.listener.on_step, session.checkpoints.interface)
        overlap, short = config.given.get("overlap", False), config.given.get("short_episodes")
        loop = HostLoop(agent, runner, config["horizon"], start, on_step, overlap, short)
        if not loop.counters.step:
            has_clock = opened.has_clock or config["clock"]
            check = EndingCheck(
                runner.first_endings, training.description, opened.longest, has_clock
            )
            session.check_endings = lambda: session.warn(check())
        if evaluator.simulators is training:
            evaluator.give_back = lambda: runner.cut(np.ones(training.count, bool))
            if training.count == 1:
                evaluator.is_free = lambda: not runner.position[0]
            else:
                limit = training.description.limit or 0
                evaluator.steps_between = UNCUT_EPISODES * limit * training.count
                session.show(
                    "Each evaluation cuts the running episodes short. eval_env avoids that."
                )
        return loop
