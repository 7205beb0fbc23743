"""The few steps that a run takes before its first, to see how its simulator has to be handled.

A fault that stops a trial is left for the run to meet, which names the step and may outlast it.
"""

import copy
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from trimtab.core.errors import EpisodeFailure, RunError, SimulatorError, TrimtabError, UsageError
from trimtab.envs import masks
from trimtab.envs.batched import Batched
from trimtab.envs.checks import faults, reading
from trimtab.envs.checks.faults import Finding
from trimtab.envs.checks.sharing import STEPS, TRIES, Sharing, repeats, share_state
from trimtab.envs.checks.trials import Trials
from trimtab.envs.plants.plant import Plant
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceEnv
from trimtab.envs.simulators.local import LocalSimulators
from trimtab.envs.source import Source
from trimtab.envs.wrappers import learns_statistics
from trimtab.spaces.interface import Interface

EPISODES, CONFIRMING_STEPS = 3, 50
INSTANCE_EPISODES = 2
"""An instance may be a real plant, whose every step is dear."""


class Preflight:
    """Runs the trials. Each method may change `source`, and `finish` must come last."""

    def __init__(self, source: Source) -> None:
        self.source, self.env = source, source.make()
        self.findings: list[Finding] = []
        self.repeats = False
        self.longest = 0
        """The most steps that an episode took."""
        self.has_clock: bool | None = None
        """Whether the observation tells the step, once a trial has looked."""
        self.is_alone = False
        """Whether `source` has become the one copy that `finish` returns."""
        # A device environment is pure, and Unity gives float32 from a process of its own.
        self._applies = not isinstance(self.env, DeviceEnv) and source.env != "unity"

    def require_plain_observations(self) -> None:
        if learns_statistics(self.env):
            raise UsageError(
                "The environment is wrapped in NormalizeObservation, whose statistics reach "
                "neither evaluation nor the policy. Remove it: normalize_observations does the "
                "same, and is on unless the preset is paper."
            )

    def find_masks(self) -> None:
        """Look for an action mask in the `info` of a reset. Call it before any action is sent."""
        source = replace(self.source, limits=(), follow={})  # These may take a step.
        agents = source.describe(self.env).interface.each
        is_open = any(masks.is_maskable(agent) and not agent.mask for agent in agents)
        if not (is_open and (source.refuses_masks or not source.reading)):
            return
        with suppress(RunError), closing(self._one(replace(source, resets_for_masks=True))) as one:
            if any(agent.mask for agent in one.description.interface.each):
                self.source = replace(self.source, reading=one.description.interface)

    def tell_tables_from_pictures(self) -> None:
        interface = self.source.describe(self.env).interface
        is_open = self._applies and not self.source.pixels.is_set
        if is_open and reading.has_doubtful_pictures(interface):
            with suppress(TrimtabError):
                read = reading.without_blank_pictures(interface, self._frames(interface))
                self.source = replace(self.source, reading=read)

    def find_origins(self) -> None:
        interface = self.source.describe(self.env).interface
        if not (self._applies and any(agent.layout.all_numbers for agent in interface.each)):
            return
        with suppress(TrimtabError):
            if reading.has_origins(read := reading.with_origins(interface, self._frames)):
                if not self.source.is_instance:  # A number may only be slow to start.
                    longer = partial(self._frames, steps=CONFIRMING_STEPS)
                    read = reading.with_origins(interface, longer)
                self.source = replace(self.source, reading=read)

    def look_for_clock(self) -> None:
        interface = self.source.describe(self.env).interface
        if self._applies and self.has_clock is None and not interface.team:
            with suppress(TrimtabError):
                self._frames(interface)

    def try_seeds(self) -> None:
        if self._applies and not isinstance(self.env, VectorEnv):
            with closing(self._one(self.source)) as simulators:
                self.repeats = repeats(simulators, 1 if self.source.is_instance else TRIES)
            self.findings += [] if self.repeats else [faults.UNSEEDED]

    def finish(self) -> Any:
        """Isolate copies that would disturb one another, and return an environment to go on with.

        That environment is a fresh one where possible.
        """
        source, env = self.source, self.env
        if isinstance(env, VectorEnv):
            self._check_vector(env.unwrapped)
        if source.implied_by(env).keys() & {"action_low", "action_high"}:
            self.findings.append(faults.NO_BOUNDS)
        if isinstance(env, Batched) and not (env.allows_copies or source.is_instance):
            return self._alone()
        if not self._applies or source.is_instance or isinstance(env, VectorEnv):
            return env
        try:
            pair = replace(source, workers=1).open(2) if source.workers else source.around(env, 2)
        except TrimtabError as error:
            if not error.__cause__:  # It is not the simulator that refuses a second copy.
                raise
        else:
            sharing = _shares(pair)
            self.env = env if source.workers else source.make()
            if not sharing:
                return self.env
        self.source = replace(source, isolated=True)
        if self._processes_help():
            self.findings.append(faults.SHARED_STATE)
        else:  # One copy is right whether copies share anything or not.
            self._alone()
            self.findings.append(faults.ONE_COPY)
        return self.env

    def abandon(self) -> None:
        if not self.source.is_given:
            with suppress(Exception):
                self.env.close()

    def _alone(self) -> Any:
        """Go on with the one environment that has been made, as with an instance."""
        bare = replace(self.source, env_kwargs={}, wrappers=(), randomize={}, plant=Plant())
        self.source, self.is_alone = replace(bare, env=self.env, workers=0, isolated=False), True
        return self.env

    def _processes_help(self) -> bool:
        """Tell whether copies in their own processes are independent, and act as they do here."""
        source = self.source
        try:
            pair = source.open(2)
        except TrimtabError:
            if source.workers:
                raise
            return False
        if self.repeats and not source.workers:
            # A process imports modules anew, without what the program has set in them since.
            with suppress(TrimtabError), closing(self._one(source)) as here:
                ours, theirs = (Trials(each) for each in (here, pair))
                played = [t.play(0, t.random(0), CONFIRMING_STEPS) for t in (ours, theirs)]
                if not played[0].equals(played[1]):
                    pair.close()
                    return False
        if (sharing := _shares(pair)) is Sharing.SHOWN:
            raise UsageError(
                "Copies of the environment drive one simulator, even from separate processes. "
                "Give each its own, or pass one instance in place of the class."
            )
        return not sharing

    def _one(self, source: Source) -> Simulators:
        """Open one simulator, in a worker if the user asked for any: it may crash or hang."""
        in_worker = source.workers and not (source.is_instance or isinstance(self.env, VectorEnv))
        return source.open(1) if in_worker else source.around(self.env, borrowed=True)

    def _frames(self, interface: Interface, steps: int = STEPS) -> np.ndarray:
        source, episodes = replace(self.source, reading=interface), []
        with closing(self._one(source)) as simulators:
            trials = Trials(simulators)
            wanted = INSTANCE_EPISODES if source.is_instance else EPISODES
            for seed in range(wanted + 2 if source.is_instance else 10 * wanted):
                with suppress(EpisodeFailure):
                    episodes.append(trials.play(seed, trials.random(seed), steps))
                if len(episodes) == wanted:
                    break
        if not episodes:
            raise SimulatorError("every episode failed")
        self.longest = max(self.longest, trials.longest)
        self.has_clock = self.has_clock or faults.has_clock(episodes)
        return np.concatenate([episode.frames for episode in episodes])

    def _check_vector(self, vector: Any) -> None:
        if isinstance(vector, AsyncVectorEnv) and vector.autoreset_mode is AutoresetMode.SAME_STEP:
            with closing(vector.env_fns[0]()) as single:
                start, action = single.reset(seed=0), single.action_space.sample()
                if (interface := self.source.describe(self.env).interface).mask:
                    action = masks.middle_action(single, interface, *start)
                final = single.step(action)[0]
                kept = copy.deepcopy(final)
                single.reset(seed=1)
            if not data_equivalence(final, kept, exact=True):
                raise UsageError(
                    "The environment reuses its observation's array, so a same-step autoreset "
                    "overwrites each episode's final one. Return a copy, or use another mode."
                )
        if not (isinstance(vector, SyncVectorEnv) and vector.num_envs > 1):
            return
        try:
            description = replace(self.source, stages=()).describe(vector.envs[0])
        except TrimtabError:  # It is the vector's wrappers that make its spaces usable.
            return
        if _shares(LocalSimulators(vector.envs[:2], description, owned=False)):
            raise UsageError(
                "The environments of this SyncVectorEnv drive one simulator. Pass the class or a "
                "factory of one environment, and each copy gets a process of its own."
            )


def _shares(pair: Simulators) -> Sharing:
    """Test whether two simulators share state, and close them."""
    try:
        return share_state(pair)
    except TrimtabError:
        return Sharing.UNSEEN
    finally:
        with suppress(Exception):  # What they share may refuse to be closed twice.
            pair.close()
