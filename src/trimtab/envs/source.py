"""From what the user names as an environment to simulators that are ready to step."""

import importlib
import io
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Reference, setting
from trimtab.core.interface import Interface, show
from trimtab.envs.device import DeviceBatch, DeviceEnv, DeviceSimulators
from trimtab.envs.local import LocalSimulators
from trimtab.envs.playground import PlaygroundEnv
from trimtab.envs.simulators import Description, Simulators
from trimtab.envs.spaces import action_bounds, observation_fields
from trimtab.envs.tasks import TASKS
from trimtab.envs.tasks.task import DeviceTask
from trimtab.envs.vector import VectorSimulators
from trimtab.envs.workers import WorkerSimulators


@dataclass(frozen=True)
class Source:
    env: Reference | None = setting(
        None, "A Gymnasium id, file.py:name, module:name, trimtab/NAME or playground/NAME."
    )
    env_kwargs: dict[str, Any] = setting({}, "Keyword arguments for the environment.")
    wrappers: tuple[Reference, ...] = setting((), "Your own wrappers, innermost first.")
    max_episode_steps: int | None = setting(
        None, "A time limit, in the environment's own steps; replaces a registered one.", least=1
    )
    action_repeat: int = setting(1, "Environment steps that each action is held for.", least=1)
    stack: int = setting(1, "How many of the latest observations the policy sees.", least=1)
    action_low: tuple[float, ...] | None = setting(None, "Lower bounds: one, or one an action.")
    action_high: tuple[float, ...] | None = setting(None, "Upper bounds: one, or one an action.")
    log_info: tuple[str, ...] = setting((), "Keys of numbers in `info` to log.")
    workers: int = setting(
        0, "Processes that step the environments; 0 steps them here.", least=0, adjustable=True
    )
    worker_timeout: float = setting(
        300.0, "Seconds after which a silent worker counts as hung.", above=0, adjustable=True
    )
    loop: Literal["auto", "host", "device"] = setting(
        "auto", "Step the environment from Python, or inside the compiled loop if it is in JAX."
    )

    _made: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary, init=False, compare=False
    )

    @property
    def is_instance(self) -> bool:
        """Whether there is only the one environment that the user made."""
        return _is_env(self._target) and not isinstance(self._target, DeviceEnv)

    def open(self, count: int, in_workers: bool = True) -> Simulators:
        """This many simulators, or as many as a vector environment brings."""
        if self.is_instance and self.workers:
            raise UsageError("Workers make their own environments. Pass a class or a factory.")
        if not (self.workers and in_workers):
            return self._open_here(count)
        # A worker has not seen this process's registrations, so it gets the entry, not the id.
        env = gymnasium.registry.get(self.env, self.env) if isinstance(self.env, str) else self.env
        settings = {name: getattr(self, name) for name in self.__match_args__} | {"env": env}
        opener = partial(_open_in_worker, settings)
        return WorkerSimulators(opener, count, self.workers, self.worker_timeout)

    @contextmanager
    def single(self) -> Iterator[Any]:
        """One environment as the user's code made it, even where that makes a vector of them."""
        with ExitStack() as stack:
            env = self._make()
            if not self.is_instance and hasattr(env, "close"):
                stack.callback(env.close)
            if isinstance(env, VectorEnv):
                if not hasattr(env.unwrapped, "env_fns"):
                    raise UsageError("This vector environment cannot make a single one to ask.")
                env = stack.enter_context(closing(env.unwrapped.env_fns[0]()))
            yield env

    def with_env(self, env: Reference | None, env_kwargs: dict[str, Any] | None) -> "Source":
        """The same settings on another environment, or on this one with other arguments."""
        if env is None:
            return replace(self, env_kwargs=self.env_kwargs | env_kwargs) if env_kwargs else self
        return replace(self, env=env, env_kwargs=env_kwargs or {}, loop="auto", workers=0)

    def _open_here(self, count: int, first_index: int = 0) -> Simulators:
        env = self._make()
        if isinstance(env, DeviceEnv):
            self._refuse("a device environment", "workers", "wrappers")
            limit = self.max_episode_steps or env.max_episode_steps
            description = self._describe(env, "", limit, env.reward_threshold)
            return DeviceSimulators(DeviceBatch(env, description, limit), count)
        if self.loop == "device":
            raise UsageError("loop = device needs an environment written in JAX (a DeviceEnv).")
        spec = getattr(env, "spec", None)
        limits = (self.max_episode_steps, getattr(spec, "max_episode_steps", None))
        limit = min(filter(None, limits), default=None)
        threshold = getattr(spec, "reward_threshold", None)
        if isinstance(env, VectorEnv):
            self._refuse("a vector environment", "workers", "max_episode_steps", "action_repeat")
            description = self._describe(env, "single_", limit, threshold)
            return VectorSimulators(env, description, owned=not self.is_instance)
        if self.is_instance and count > 1:
            raise UsageError(f"An instance is one environment, not {count}. Pass a factory.")
        description = self._describe(env, "", limit, threshold)
        envs = [env, *(self._make() for _ in range(count - 1))]
        owned = not self.is_instance
        return LocalSimulators(envs, description, self.max_episode_steps, owned, first_index)

    @cached_property
    def _target(self) -> Any:
        """An environment, or what makes one from the keyword arguments."""
        env = self.env
        if env is None:
            raise UsageError("Name an environment, as in: trimtab train td3 Pendulum-v1")
        if isinstance(env, str) and env.startswith("playground/"):
            return partial(PlaygroundEnv, env.removeprefix("playground/"))
        if isinstance(env, str) and env in TASKS and self._prefers_device:
            return partial(DeviceTask, TASKS[env])
        if isinstance(env, EnvSpec) or (isinstance(env, str) and not _names_code(env)):
            register_extras(env if isinstance(env, str) else env.id)
            limit = self.max_episode_steps
            return partial(gymnasium.make, env, max_episode_steps=limit, disable_env_checker=True)
        return references.load(env)

    @property
    def _prefers_device(self) -> bool:
        return self.loop == "device" or (
            self.loop == "auto" and not (self.workers or self.wrappers)
        )

    def _make(self) -> Any:
        env = self._target
        if not _is_env(env):
            env = self._call(env, "Making the environment", **self.env_kwargs)
            self._require_new(env)
        elif self.env_kwargs:
            raise UsageError("env_kwargs cannot change an environment that is already made.")
        for wrapper in () if isinstance(env, DeviceEnv) else self.wrappers:
            env = self._call(references.load(wrapper), f"The wrapper {wrapper}", env)
        return env

    def _call(self, make: Callable[..., Any], doing: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            env = make(*args, **kwargs)
        except TrimtabError:
            raise
        except gymnasium.error.Error as error:
            raise UsageError(f"{doing} {references.name_of(self.env)} failed: {error}") from error
        except Exception as error:
            raise UsageError(f"{doing} raised {references.blame(error)}") from error
        if not _is_env(env):
            raise UsageError(f"{doing} gave {show(env)}, which has no reset() and step().")
        return env

    def _require_new(self, env: Any) -> None:
        inner = getattr(env, "unwrapped", env)
        if id(inner) in self._made and not isinstance(env, DeviceEnv):
            raise UsageError(
                "The factory returned the same environment twice. Have it make a new one at each "
                "call, or pass the instance itself."
            )
        self._made[id(inner)] = inner

    def _describe(
        self, env: Any, prefix: str, limit: int | None, threshold: float | None
    ) -> Description:
        for name in ("observation_space", "action_space"):
            if getattr(env, prefix + name, None) is None:
                raise UsageError(f"The environment has no {prefix}{name}. Set it in __init__.")
        interface = Interface(
            observation_fields(getattr(env, f"{prefix}observation_space")),
            action_bounds(getattr(env, f"{prefix}action_space"), self.action_low, self.action_high),
            self.stack,
            self.action_repeat,
        )
        decisions = limit and math.ceil(limit / self.action_repeat)
        return Description(interface, decisions, threshold, self.log_info)

    def _refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(Source(), name):
                raise UsageError(f"{name} does not apply to {kind}. Build it into the environment.")


def _open_in_worker(settings: dict[str, Any], count: int, first_index: int) -> Simulators:
    return Source(**settings)._open_here(count, first_index)


def register_extras(name: str) -> None:
    """Lets installed extras register their ids, if this one is not known yet."""
    if name in gymnasium.registry:
        return
    # Importing it prints a notice about tasks that may have nothing to do with this one.
    with suppress(ImportError), redirect_stderr(io.StringIO()):
        importlib.import_module("gymnasium_robotics")


def _is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def _names_code(name: str) -> bool:
    """Tells `module:name` from Gymnasium's `Name-v0` and `module:Name-v0`."""
    source, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Say which class or function of {name} to use: {name}:NAME")
    is_attribute = bool(colon) and attribute.replace(".", "").isidentifier()
    return name.startswith("<") or source.endswith(".py") or is_attribute
