"""Refuses a task with an action mask, as a policy that ignores it takes forbidden actions."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from gymnasium.vector import VectorEnv

from trimtab.core.errors import RunError, UsageError
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface

KEYS = "action_mask", "action_masks"


def is_maskable(interface: Interface) -> bool:
    """Whether any agent has discrete actions."""
    return any(each.choices or isinstance(each.bounds, Choices) for each in interface.each)


def require_none_observed(interface: Interface) -> None:
    for field in interface.fields if is_maskable(interface) else ():
        if any(key in field.path for key in KEYS):
            raise _refusal(field.name, "renames or removes that key")


def require_none_in_info(info: Any) -> None:
    for key in KEYS if isinstance(info, Mapping) else ():
        if info.get(key) is not None:
            raise _refusal(f"info[{key!r}]", "removes that key in reset() and step()")


def require_no_method(env: Any) -> None:
    """The outermost wrapper that has the attribute `action_masks` decides."""
    methods = [each.action_masks for each in _layers(env) if hasattr(each, "action_masks")]
    if methods and methods[0] is not None:
        raise _refusal("action_masks()", "sets action_masks = None")


def is_only_a_hint(env: Any) -> bool:
    """Gymnasium documents that Taxi accepts every action, and masks those that have no effect."""
    return any(type(each).__module__ == "gymnasium.envs.toy_text.taxi" for each in _layers(env))


def require_none_at_reset(simulators: Any) -> None:
    """Lets the simulators refuse a mask in `info` now. The run will meet any other failure."""
    with suppress(RunError):
        simulators.reset(list(range(simulators.count)), [0] * simulators.count)


def _layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and the environment. A vector's first stands for all."""
    yield env
    if getattr(env, "unwrapped", env) is not env and hasattr(env, "env"):
        yield from _layers(env.env)
    elif isinstance(env, VectorEnv) and hasattr(env, "envs"):
        yield from _layers(env.envs[0])
    elif isinstance(env, VectorEnv) and hasattr(env, "env_fns"):
        with closing(env.env_fns[0]()) as single:
            yield from _layers(single)


def _refusal(place: str, cure: str) -> UsageError:
    return UsageError(
        f"The task has an action mask, {place}. trimtab does not obey masks, and would send "
        "forbidden actions. If the simulator can take any action, perhaps at a penalty, hide the "
        f"mask with a wrapper that {cure}."
    )
