"""The settings of an environment, and simulators that are ready to step."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal

import gymnasium
from gymnasium.vector import VectorEnv

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Needs, Reference, setting
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs import making
from trimtab.envs.control_task import ControlTask
from trimtab.envs.multi_agent.adapter import PettingZooAdapter, TeamAdapter
from trimtab.envs.multi_agent.team import TeamSimulators, Teamwork
from trimtab.envs.multi_agent.unity import Unity, UnityAdapter
from trimtab.envs.pixels import Pixels
from trimtab.envs.plants.plant import Plant
from trimtab.envs.plants.system import is_system
from trimtab.envs.randomizing import Randomized, Ranges, defaults_of, middle, read_ranges
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.simulators.controlled import ControlledSimulators
from trimtab.envs.simulators.device import DeviceBatch, DeviceEnv, DeviceSimulators
from trimtab.envs.simulators.hosted import Hosted
from trimtab.envs.simulators.local import LocalSimulators
from trimtab.envs.simulators.vector import VectorSimulators
from trimtab.envs.simulators.workers import WorkerSimulators
from trimtab.envs.spaces import ActionTable, action_set, observation_fields
from trimtab.envs.wrappers import changing_wrappers, time_limit
from trimtab.spaces.actions import Choices
from trimtab.spaces.baseline import Baseline
from trimtab.spaces.interface import MOST_OBSERVED, Interface


@dataclass(frozen=True)
class Source(ControlTask):
    needs = Needs.SIMULATOR

    env: Reference | None = setting(
        None,
        "A Gymnasium or PettingZoo id, file.py:name, module:name, an FMU, playground/NAME "
        "or unity.",
        defines_task=True,
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for the environment.", common=True, defines_task=True
    )
    wrappers: tuple[Reference, ...] = setting(
        (), "Your own wrappers, innermost first.", defines_task=True
    )
    max_episode_steps: int | None = setting(
        None,
        "A time limit, in the environment's own steps; replaces a registered one.",
        least=1,
        common=True,
        needs=Needs.NOTHING,
        defines_task=True,
    )
    action_repeat: int = setting(
        1,
        "Environment steps that each action is held for.",
        least=1,
        most=100_000,
        needs=Needs.NOTHING,
    )
    stack: int = setting(
        1,
        "How many of the latest observations the policy sees.",
        least=1,
        most=1_000,
        needs=Needs.NOTHING,
        shapes_weights=True,
    )
    privileged: tuple[str, ...] = setting(
        (),
        "Keys of the observation that only critics see.",
        needs=Needs.NOTHING,
        shapes_weights=True,
    )
    pixels: Pixels = Pixels()
    action_low: tuple[float, ...] | None = setting(
        None, "Lower bounds: one, or one an action.", needs=Needs.NOTHING
    )
    action_high: tuple[float, ...] | None = setting(
        None, "Upper bounds: one, or one an action.", needs=Needs.NOTHING
    )
    log_info: tuple[str, ...] = setting((), "Keys of numbers in `info` to log.")
    workers: int | None = setting(
        None,
        "Processes that step the environments; 0 steps them here. Unset, a slow one gets some.",
        least=0,
        most=512,
        adjustable=True,
        common=True,
        is_bookkeeping=True,
    )
    worker_timeout: float = setting(
        300.0,
        "Seconds after which a silent worker counts as hung.",
        above=0,
        most=1e6,
        adjustable=True,
        is_bookkeeping=True,
    )
    loop: Literal["auto", "host", "device"] = setting(
        "auto", "Step the environment from Python, or inside the compiled loop if it is in JAX."
    )
    plant: Plant = Plant()
    team: Teamwork = Teamwork()
    unity: Unity = Unity()
    action_table: ActionTable | None = None
    lockstep: str | None = None
    reading: Interface | None = None
    """Its fields say which arrays are pictures, and what origins numbers have."""
    isolated: bool = False
    """Whether each copy needs a process of its own."""
    seed: int = 0
    """For a simulator that takes one only when it starts."""

    _made: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary, init=False, compare=False
    )

    @property
    def is_instance(self) -> bool:
        """Whether there is only the one environment that the user made, or has open in Unity."""
        return self.is_given or (self.env == "unity" and self.unity.player is None)

    @property
    def is_given(self) -> bool:
        if self.env is None:
            return False
        return making.is_env(self._target) and not isinstance(self._target, DeviceEnv)

    def open(self, count: int, in_workers: bool = True) -> Simulators:
        """This many simulators, or as many as a vector environment brings."""
        if self.is_instance and self.workers:
            raise UsageError("Workers make their own environments. Pass a class or a factory.")
        workers = count if self.isolated else self.workers
        if not (workers and in_workers):
            return self.around(self.make(), count)
        opener = partial(_open_in_worker, self.for_child())
        return WorkerSimulators(opener, count, workers, self.worker_timeout)

    def for_child(self) -> Callable[[], "Source"]:
        """Makes it again in another process, which lacks this one's registrations."""
        is_registered = isinstance(self.env, str) and self.env in gymnasium.registry
        env = gymnasium.registry[self.env] if is_registered else self.env  # type: ignore[index]
        settings: dict[str, Any] = {
            each.name: getattr(self, each.name) for each in fields(self) if each.init
        }
        settings["env"] = env
        return partial(Source, **settings)

    @contextmanager
    def single(self) -> Iterator[Any]:
        """One environment as the user's code made it, even where that makes a vector of them."""
        with ExitStack() as stack:
            env = self.make()
            if not self.is_instance and hasattr(env, "close"):
                stack.callback(env.close)
            if isinstance(env, VectorEnv):
                if not hasattr(env.unwrapped, "env_fns"):
                    raise UsageError("This vector environment cannot make a single one to ask.")
                env = stack.enter_context(closing(env.unwrapped.env_fns[0]()))
            yield env

    def with_env(self, env: Reference | None, env_kwargs: dict[str, Any] | None) -> "Source":
        """The same settings on another environment, or on this one with other arguments."""
        if env is not None:
            other = replace(self, env=env, env_kwargs=env_kwargs or {}, randomize={})
            return replace(other, loop="auto", workers=0, isolated=False)
        if not env_kwargs:
            return self
        drawn = {name: ends for name, ends in self.randomize.items() if name not in env_kwargs}
        return replace(self, env_kwargs=self.env_kwargs | env_kwargs, randomize=drawn)

    @property
    def ranges(self) -> Ranges:
        return read_ranges("randomize", self.randomize, defaults_of(self._target) | self.env_kwargs)

    def usual(self) -> "Source":
        """With nothing drawn. An argument that has no usual value gets the middle of its range."""
        if not self.randomize:
            return self
        known = defaults_of(self._target)
        middles = {name: middle(ends) for name, ends in self.ranges.items() if name not in known}
        return replace(self, env_kwargs=middles | self.env_kwargs, randomize={})

    def around(
        self, env: Any, count: int = 1, first_index: int = 0, borrowed: bool = False
    ) -> Simulators:
        """Simulators in this process, of which the first is this result of `make`.

        Closing them leaves a `borrowed` environment open.
        """
        owned = not (self.is_given or borrowed)
        try:
            description = self.describe(env)
        except TrimtabError:
            if isinstance(env, UnityAdapter):
                env.close()
            raise
        if isinstance(env, DeviceEnv):
            self._refuse("a device environment", "workers", "wrappers")
            limit = self.max_episode_steps or env.max_episode_steps
            if self.control_settings:
                return self._controlled([Hosted(env) for _ in range(count)], description, limit)
            return DeviceSimulators(DeviceBatch(env, description, limit), count)
        if self.loop == "device" and not self.control_settings:
            raise UsageError("loop = device needs an environment written in JAX (a DeviceEnv).")
        if isinstance(env, VectorEnv):
            self._refuse("a vector environment", "workers", "max_episode_steps", "action_repeat")
            self._refuse_control("a vector environment. Pass a factory of single ones")
            return VectorSimulators(env, description, owned)
        if self.is_instance and count > 1:
            raise UsageError(f"An instance is one environment, not {count}. Pass a factory.")
        envs = [env, *(self.make() for _ in range(count - 1))]
        simulators: TeamSimulators | LocalSimulators
        if description.interface.team:
            adapters = [_adapted(each) for each in envs]
            simulators = TeamSimulators(adapters, description, self.team, owned, first_index)
        else:
            limit, observe = self.max_episode_steps, self.pixels.observe
            local = self._controlled if self.control_settings else LocalSimulators
            simulators = local(envs, description, limit, owned, first_index, observe)
        if not self.is_instance:
            simulators.remaker.make = partial(self._remade, description.interface)
        return simulators

    def _remade(self, interface: Interface, changes: dict[str, Any]) -> Any:
        source = replace(self.with_env(None, changes), reading=interface)
        env = source.make()
        theirs = source.describe(env).interface
        interface.require_same_spaces(theirs, "The run", f"the environment with {changes}")
        return _adapted(env) if interface.team else env

    def make(self, render_mode: str | None = None) -> Any:
        """One environment inside its wrappers."""
        if not self.randomize:
            return self._make(render_mode, {})
        env = Randomized(partial(self._make, render_mode), self.ranges)
        if isinstance(env.env, DeviceEnv | VectorEnv):
            raise UsageError("randomize needs single environments that run in Python.")
        return env

    def _make(self, render_mode: str | None, drawn: dict[str, Any]) -> Any:
        env = self._target
        render_mode = "rgb_array" if self.pixels.render != "none" else render_mode
        if not making.is_env(env):
            drawing = render_mode and making.takes_render_mode(env)
            arguments = self.env_kwargs | drawn | ({"render_mode": render_mode} if drawing else {})
            env = making.call(env, f"Making {references.name_of(self.env)}", **arguments)
            self._require_new(env)
        elif self.env_kwargs or drawn:
            name = "randomize" if drawn else "env_kwargs"
            raise UsageError(f"{name} cannot change an environment that is already made.")
        for wrapper in () if isinstance(env, DeviceEnv) else self.wrappers:
            env = making.call(references.load(wrapper), f"The wrapper {wrapper}", env)
        return env

    def describe(self, env: Any) -> Description:
        if _is_team(env):
            self._refuse_control("several agents", "limits", "follow", "observation_names")
            return replace(self._describe_team(_adapted(env)), wrappers=changing_wrappers(env))
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        for name in ("observation_space", "action_space"):
            if getattr(env, prefix + name, None) is None:
                raise UsageError(f"The environment has no {prefix}{name}. Set it in __init__.")
        if isinstance(env, DeviceEnv | VectorEnv) and self.pixels.render != "none":
            raise UsageError("pixels.render needs single environments that run in Python.")
        observed = self.observation_spaces(env)[None]
        interface = self.interface(observed, getattr(env, f"{prefix}action_space"))
        if isinstance(env, DeviceEnv):
            limit, threshold = self.max_episode_steps or env.max_episode_steps, env.reward_threshold
        else:
            spec = getattr(env, "spec", None)
            limits = (self.max_episode_steps, getattr(spec, "max_episode_steps", None))
            limit = min(filter(None, limits), default=None) or time_limit(env)
            threshold = getattr(spec, "reward_threshold", None)
        decisions = limit and math.ceil(limit / self.action_repeat)
        wrappers = changing_wrappers(env)
        if self.limits and self.action_repeat > 1:
            raise UsageError("limits needs action_repeat = 1, or a breach could pass unseen.")
        plain = Description(interface, decisions, threshold, self.log_info, wrappers=wrappers)
        return self.with_signals(replace(plain, observation_space=observed), env)

    def observation_spaces(self, env: Any) -> dict[Any, Any]:
        """By agent, or under None for the only one."""
        if _is_team(env):
            return {name: pair[0] for name, pair in _adapted(env).spaces.items()}
        is_vector = isinstance(env, VectorEnv)
        return {None: env.single_observation_space if is_vector else self.pixels.space(env)}

    def _controlled(
        self, envs: list[Any], description: Description, *options: Any
    ) -> LocalSimulators:
        if isinstance(bounds := description.interface.bounds, Choices):
            self._refuse_control("a finite set of actions")
        control = self.control(description.interface)
        given = references.load(self.baseline) if self.residual else None
        baseline = partial(Baseline, given, bounds, is_shared=True)
        return ControlledSimulators(control, baseline, envs, description, *options)

    def _describe_team(self, adapter: TeamAdapter) -> Description:
        if self.pixels.render != "none":
            raise UsageError("pixels.render does not apply to several agents, who would see alike.")
        each = {}
        for name, spaces in adapter.spaces.items():
            try:
                each[name] = self.interface(*spaces, agent=name)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        limit = self.max_episode_steps and math.ceil(self.max_episode_steps / self.action_repeat)
        return Description(self.team.interface(each), limit, None, self.log_info, self.lockstep)

    def interface(self, observed: Any, acted: Any, agent: str | int | None = None) -> Interface:
        team = self.reading.team if self.reading else ()
        members = {member.name: member.interface for member in team}
        like = self.reading if agent is None else members.get(agent)
        known = like.fields if like else ()
        fields = observation_fields(observed, self.pixels, self.privileged, known)
        actions = action_set(acted, self.action_table, self.action_low, self.action_high)
        interface = Interface(fields, actions, self.stack, self.action_repeat)
        # A picture is judged once the preset has shrunk it.
        if self.stack * interface.layout.all_numbers > MOST_OBSERVED:
            raise UsageError(f"The stacked observations are limited to {MOST_OBSERVED:,} numbers.")
        return interface

    @cached_property
    def _target(self) -> Any:
        if self.env == "unity":
            self._refuse("Unity", "env_kwargs", "wrappers")
            return partial(UnityAdapter, self.unity, episode_seed(self.seed, Stream.SIMULATE, 0))
        needs_host: Any = self.workers or self.wrappers or self.pixels.render != "none"
        needs_host = needs_host or self.control_settings or self.baseline or self.randomize
        on_device = self.loop == "device" or (self.loop == "auto" and not needs_host)
        is_fmu = references.is_fmu(self.env)
        found = self.env if is_fmu else making.find(self.env, self.max_episode_steps, on_device)
        if not (is_fmu or self.plant != Plant() or is_system(found)):
            return found
        watched = str([self.log_info, self.limits, self.follow])
        return partial(self.plant.make, found, self.max_episode_steps, watched)

    def _require_new(self, env: Any) -> None:
        inner = getattr(env, "unwrapped", env)
        if id(inner) in self._made and not isinstance(env, DeviceEnv):
            raise UsageError(
                "The factory returned the same environment twice. Have it make a new one at each "
                "call, or pass the instance itself."
            )
        self._made[id(inner)] = inner

    def _refuse_control(self, kind: str, *others: str) -> None:
        for name in "baseline", *self.control_settings, *others:
            if getattr(self, name):
                raise UsageError(f"{name} does not apply to {kind}.")

    def _refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) and value != getattr(Source(), name):
                raise UsageError(f"{name} does not apply to {kind}. Build it into the environment.")


def _is_team(env: Any) -> bool:
    return isinstance(env, TeamAdapter) or hasattr(env, "possible_agents")


def _adapted(env: Any) -> TeamAdapter:
    return env if isinstance(env, TeamAdapter) else PettingZooAdapter(env)


def _open_in_worker(recipe: Callable[[], Source], count: int, first_index: int) -> Simulators:
    source = recipe()
    return source.around(source.make(), count, first_index)
