"""Makes an environment from its settings, and simulators that are ready to step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Reference
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs import making, randomizing
from trimtab.envs.batched import as_vector
from trimtab.envs.multi_agent.adapter import adapted
from trimtab.envs.multi_agent.team import TeamSimulators
from trimtab.envs.multi_agent.unity import UnityAdapter
from trimtab.envs.plants.plant import Plant
from trimtab.envs.plants.system import is_system
from trimtab.envs.randomizing import Argument, Randomized, Ranges, arguments_of, middle, read_ranges
from trimtab.envs.settings import EnvSettings
from trimtab.envs.simulators.base import Description, Meter, Simulators
from trimtab.envs.simulators.device import DeviceBatch, DeviceEnv, DeviceSimulators, Hosted
from trimtab.envs.simulators.local import LocalSimulators
from trimtab.envs.simulators.vector import VectorSimulators
from trimtab.envs.simulators.workers import WorkerSimulators
from trimtab.envs.suites.in_jax import PlaygroundEnv
from trimtab.envs.tasks import TASKS
from trimtab.policy.baseline import Baseline
from trimtab.spaces.interface import Interface


@dataclass(frozen=True)
class Source(EnvSettings):
    isolated: bool = False
    """Whether each copy needs a process of its own."""
    seed: int = 0
    """The seed of a simulator that takes one only when it starts."""
    copies: int | None = None
    """How many environments a batched task gets, if it is made by name."""
    is_nominal: bool = False
    """Whether a task's own randomizer is left off."""
    is_hosted: bool | None = None
    """Whether an environment in JAX is stepped as one in Python is, which gives other episodes.

    It is decided once, so that a copy with other stages, as for the baseline, has the same ones.
    """

    _made: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary, init=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.is_hosted is None:
            # A built-in task steps in NumPy in less time than a call back to its baseline takes.
            is_faster = self.loop == "auto" and self.residual and self._task is not None
            is_asked = self.loop == "host" and bool(self.control_settings)
            object.__setattr__(self, "is_hosted", is_faster or is_asked)

    @property
    def is_instance(self) -> bool:
        """Whether there is only the one environment that the user made, or has open in Unity."""
        return self.is_given or (self.env == "unity" and self.unity.player is None)

    @property
    def is_given(self) -> bool:
        target = None if self.env is None else self._target
        return making.is_env(target) and not isinstance(target, DeviceEnv)

    def open(self, count: int, in_workers: bool = True) -> Simulators:
        """Open this many simulators, or as many as a vector environment brings."""
        if self.is_instance and self.workers:
            raise UsageError("Workers make their own environments. Pass a class or a factory.")
        workers = count if self.isolated else self.workers
        if not (workers and in_workers):
            is_resized = count > 1 and str(self.env).partition("/")[0] in making.IN_TORCH
            return self.around((replace(self, copies=count) if is_resized else self).make(), count)
        opener = partial(_open_in_worker, self.for_child())
        return WorkerSimulators(opener, count, workers, self.worker_timeout, not self.workers)

    def for_child(self) -> Callable[[], "Source"]:
        """Return what makes this source in another process, where no id is registered."""
        settings = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        if isinstance(self.env, str) and self.env in gymnasium.registry:
            settings["env"] = gymnasium.registry[self.env]
        return partial(Source, **settings)

    @contextmanager
    def single(self) -> Iterator[Any]:
        """Yield one environment as the user's code made it, even if that makes a vector of them."""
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
        """Return the same settings on another environment, or on this one with other arguments."""
        if env is not None:
            other = replace(self, env=env, env_kwargs=env_kwargs or {}, randomize={})
            other = replace(other, is_nominal=True)
            return replace(other, loop="auto", workers=0, isolated=False, meter=Meter())
        if not env_kwargs:
            return self
        drawn = {name: ends for name, ends in self.randomize.items() if name not in env_kwargs}
        return replace(self, env_kwargs=self.env_kwargs | env_kwargs, randomize=drawn)

    @property
    def ranges(self) -> Ranges:
        if self.randomize_whole is None:
            defaults = {name: each.default for name, each in arguments_of(self._target).items()}
            whole = [k for k, usual in (defaults | self.env_kwargs).items() if type(usual) is int]
            return read_ranges("randomize", self.randomize, whole)
        whole = [name for name, each in self._arguments.items() if each.is_whole]
        ranges = read_ranges("randomize", self.randomize, [*whole, *self.randomize_whole])
        for name in self.randomize_whole:
            is_fixed = name not in ranges and name in self.env_kwargs
            if not (is_fixed or (name in ranges and type(ranges[name][0]) is int)):
                raise UsageError(
                    f"randomize_whole has {name}, so randomize needs two whole numbers for it, "
                    f"as in {name}=1,3."
                )
        return ranges

    def usual(self) -> "Source":
        """Return this with nothing drawn. An argument with no default gets its range's middle."""
        if not self.randomize:
            return replace(self, is_nominal=True)
        known = [name for name, each in self._arguments.items() if each.has_default]
        middles = {name: middle(ends) for name, ends in self.ranges.items() if name not in known}
        return replace(self, env_kwargs=middles | self.env_kwargs, randomize={}, is_nominal=True)

    def around(
        self, env: Any, count: int = 1, first_index: int = 0, borrowed: bool = False
    ) -> Simulators:
        """Return simulators in this process, of which the first is this result of `make`.

        Closing them leaves a `borrowed` environment open.
        """
        owned = not (self.is_given or borrowed)
        try:
            description = replace(self.describe(env), meter=self.meter)
        except TrimtabError:
            if isinstance(env, UnityAdapter):
                env.close()
            raise
        baselines = self.baselines_for(description)
        if isinstance(env, DeviceEnv):
            self._refuse("a device environment", "workers", "wrappers")
            limit = self.max_episode_steps or env.max_episode_steps
            if self.is_hosted:
                hosted, own = [Hosted(env) for _ in range(count)], baselines(count)
                return LocalSimulators(hosted, description, time_limit=limit, baselines=own)
            batch = DeviceBatch(env, description, limit, baselines if self.residual else None)
            return DeviceSimulators(batch, count)
        if self.loop == "device":
            raise UsageError("loop = device needs an environment written in JAX (a DeviceEnv).")
        if isinstance(env, VectorEnv):
            self._refuse("a vector environment", "workers", "max_episode_steps", "action_repeat")
            return VectorSimulators(env, description, owned, baselines(env.num_envs))
        if self.is_instance and count > 1:
            raise UsageError(f"An instance is one environment, not {count}. Pass a factory.")
        envs = [env, *(self.make() for _ in range(count - 1))]
        make = None if self.is_instance else partial(self._remade, description.interface)
        shared = description, owned, first_index, make
        if description.interface.team:
            return TeamSimulators([adapted(each) for each in envs], *shared, self.team)
        return LocalSimulators(envs, *shared, self.max_episode_steps, self.pixels, baselines(count))

    def _remade(self, interface: Interface, changes: dict[str, Any]) -> Any:
        source = replace(self.with_env(None, changes), reading=interface)
        env = source.make()
        theirs = source.describe(env).interface
        interface.require_same_spaces(theirs, "The run", f"the environment with {changes}")
        return adapted(env) if interface.team else env

    def make(self, render_mode: str | None = None) -> Any:
        """Make one environment inside its wrappers."""
        if not self.randomize:
            return self._make(render_mode, {})
        env = Randomized(partial(self._make, render_mode), self.ranges)
        if isinstance(env.env, VectorEnv):
            raise UsageError("randomize needs a class or a factory of single environments.")
        return randomizing.RandomizedOnDevice(env) if isinstance(env.env, DeviceEnv) else env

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
        return as_vector(env)

    def baselines_for(self, description: Description) -> Callable[[int], list[Baseline]]:
        return partial(self._baselines, description)

    def _baselines(self, description: Description, count: int) -> list[Baseline]:
        """Make a copy of the baseline for each simulator, if readings must bring its action."""
        if not self.residual:
            return []
        given, bounds = references.load(self.baseline), description.interface.bounds
        return [Baseline(given, bounds, is_shared=True) for _ in range(count)]

    @cached_property
    def _arguments(self) -> dict[str, Argument]:
        if self._is_plant:
            return self.plant.arguments(self._found)
        return arguments_of(self._task or self._found)

    @property
    def _task(self) -> type | None:
        """The built-in task that `env` names, if any."""
        return TASKS.get(self.env) if isinstance(self.env, str) else None

    @property
    def _is_plant(self) -> bool:
        return references.is_fmu(self.env) or self.plant != Plant() or is_system(self._found)

    @cached_property
    def _target(self) -> Any:
        if not self._is_plant:
            return self._found
        watched = " ".join(map(str, [*self.log_info, *self.limits, *chain(*self.follow.items())]))
        # Behind a wrapper, the bounds may be in other units than the plant's inputs.
        bounds = (None, None) if self.wrappers else (self.action_low, self.action_high)
        return partial(self.plant.make, self._found, self.max_episode_steps, watched, bounds)

    @cached_property
    def _found(self) -> Any:
        if self.env == "unity":
            self._refuse("Unity", "env_kwargs", "wrappers")
            return partial(UnityAdapter, self.unity, episode_seed(self.seed, Stream.SIMULATE, 0))
        if references.is_fmu(self.env):
            return self.env
        needs_host = self.workers or self.wrappers or self.is_hosted or self.pixels.render != "none"
        on_device = self.loop == "device" or (self.loop == "auto" and not needs_host)
        found = making.find(self.env, self.max_episode_steps, on_device, self.copies)
        if getattr(found, "func", None) is not PlaygroundEnv:
            return found
        # A run or policy that reads one bare array began with neither of these.
        is_bare = self.reading is not None and not self.reading.fields[0].path
        is_drawn = not (is_bare or self.is_nominal)
        return partial(found, privileged_state=not is_bare, domain_randomization=is_drawn)

    def _require_new(self, env: Any) -> None:
        inner = getattr(env, "unwrapped", env)
        if id(inner) in self._made and not isinstance(env, DeviceEnv):
            raise UsageError(
                "The factory returned the same environment twice. Have it make a new one at each "
                "call, or pass the instance itself."
            )
        self._made[id(inner)] = inner


def _open_in_worker(recipe: Callable[[], Source], count: int, first_index: int) -> Simulators:
    source = recipe()
    return source.around(source.make(), count, first_index)
