"""Finds what makes an environment from its name, and calls that."""

import importlib
import inspect
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import NameNotFound, NamespaceNotFound

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError, require_extra
from trimtab.core.fields import Reference
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.plants.model_env import ModelEnv
from trimtab.envs.plants.system import is_system
from trimtab.envs.suites import catalog, in_torch
from trimtab.envs.suites.in_jax import BraxEnv, GymnaxEnv, PlaygroundEnv
from trimtab.envs.tasks import TASKS
from trimtab.envs.tasks.task import DeviceTask
from trimtab.spaces.observations import show

_IN_JAX: dict[str, Any] = {"playground": PlaygroundEnv, "gymnax": GymnaxEnv, "brax": BraxEnv}
IN_TORCH: dict[str, Any] = {"maniskill": in_torch.maniskill, "mjlab": in_torch.mjlab}


def find(env: Reference, time_limit: int | None, on_device: bool, copies: int | None) -> Any:
    """Return an environment, or what makes one from keyword arguments."""
    if env is None:
        raise UsageError("Name an environment, as in: trimtab train td3 Pendulum-v1")
    if references.is_model(env):
        return partial(ModelEnv, PlantModel.load(Path(env).expanduser()))
    if isinstance(env, str) and env in TASKS and on_device:
        return partial(DeviceTask, TASKS[env])
    if isinstance(env, str) and env not in gymnasium.registry:
        suite, slash, task = env.partition("/")
        if slash and suite in _IN_JAX and ":" not in task:
            return partial(_IN_JAX[suite], task)
        if slash and suite in IN_TORCH and ":" not in task:
            return partial(IN_TORCH[suite], task, copies)
        if not _names_code(env) and _is_in_the_zoo(env):
            # The particle tasks have both kinds of action, and default to discrete ones.
            options = {"continuous_actions": True} if env.startswith("mpe/") else {}
            return partial(importlib.import_module("pettingzoo").make, "parallel", env, **options)
        env = catalog.spec_of(env) or env
    if isinstance(env, EnvSpec) or (isinstance(env, str) and not _names_code(env)):
        register_extras(env if isinstance(env, str) else env.id)
        return partial(gymnasium.make, env, max_episode_steps=time_limit, disable_env_checker=True)
    return references.load(env)


def call(make: Callable[..., Any], doing: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a factory or a wrapper, and raise a UsageError unless it gives an environment."""
    try:
        env = make(*args, **kwargs)
    except TrimtabError:
        raise
    except gymnasium.error.Error as error:
        is_unknown = isinstance(error, NameNotFound | NamespaceNotFound)
        name = make.args[0] if is_unknown and isinstance(make, partial) and make.args else ":"
        hint = f" {catalog.hint_for(name)}" if isinstance(name, str) and ":" not in name else ""
        raise UsageError(f"{doing} failed: {error}{hint}") from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} raised {references.blame(error)}") from error
    if not is_env(env):
        hint = " For a system of python-control, give plant.reward." * is_system(env)
        raise UsageError(f"{doing} gave {show(env)}, which has no reset() and step().{hint}")
    return env


def takes_render_mode(make: Callable[..., Any]) -> bool:
    parameters = inspect.signature(make).parameters
    return "render_mode" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def register_extras(name: str) -> None:
    """Let installed extras register their ids, if this one is not known yet."""
    if name in gymnasium.registry:
        return
    # Importing it prints a notice about tasks that may have nothing to do with this one.
    with suppress(ImportError), redirect_stderr(io.StringIO()):
        importlib.import_module("gymnasium_robotics")


def is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def _is_in_the_zoo(name: str) -> bool:
    if name.startswith(("mpe/", "sisl/", "butterfly/")):
        require_extra("mpe2" if name.startswith("mpe/") else "pettingzoo", "multiagent", name)
        return True
    return name in getattr(sys.modules.get("pettingzoo"), "parallel_registry", ())


def _names_code(name: str) -> bool:
    """Tell `module:name` from Gymnasium's `Name-v0` and `module:Name-v0`."""
    source, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Say which class or function of {name} to use: {name}:NAME")
    is_attribute = bool(colon) and attribute.replace(".", "").isidentifier()
    return name.startswith(references.PYTHON_ONLY) or source.endswith(".py") or is_attribute
