"""Finds a task's action mask: in the observation, from `action_masks()`, or else in `info`."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from trimtab.core.errors import UsageError
from trimtab.spaces.actions import Choices, one_of
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import ABSENT, Field, show

KEYS = "action_mask", "action_masks"


def is_maskable(interface: Interface) -> bool:
    """Return whether any agent has discrete actions."""
    return any(each.choices or isinstance(each.bounds, Choices) for each in interface.each)


def with_mask(interface: Interface, is_beside: bool) -> Interface:
    """Return one agent's interface with its mask as one field. The observation's comes first."""
    paths = [f.path[: n + 1] for f in interface.fields for n, k in enumerate(f.path) if k in KEYS]
    if not ((paths or is_beside) and is_maskable(interface)):
        return interface
    if not (options := sum(interface.choices)):
        raise UsageError(
            "The task has an action mask, which wolpertinger cannot obey. Give it your own "
            "candidates that leave out forbidden actions, or use auto, sac or ppo."
        )
    if interface.action_repeat > 1:
        raise UsageError("An action mask needs action_repeat = 1, or a held action could break it.")
    fields, mask = list(interface.fields), Field(KEYS[:1], (options,), mask="beside")
    if paths:
        mask = replace(mask, path=paths[0], mask="inside")
        parts = [field for field in fields if field.path[: len(mask.path)] == mask.path]
        if any(path[: len(mask.path)] != mask.path for path in paths):
            raise UsageError("The observation has several action masks. Join them under one key.")
        if any(part.privileged for part in parts):
            raise UsageError(f"{mask.name} cannot be privileged, as the policy has to obey it.")
        if (size := sum(int(np.prod(part.shape)) for part in parts)) != options:
            raise UsageError(f"{mask.name} should have {mask.form}, but its space has {size}.")
        mask = replace(mask, shape=parts[0].shape) if parts[0].path == mask.path else mask
        fields = [mask if f is parts[0] else f for f in fields if f not in parts[1:]]
    fields += [] if paths else [mask]
    return replace(interface, fields=tuple(sorted(fields, key=lambda field: bool(field.camera))))


def has_method(env: Any) -> bool:
    """Return whether there is `action_masks`. A wrapper hides it by setting it to None."""
    if isinstance(env, VectorEnv) and _holder(env) is None and hasattr(env.unwrapped, "env_fns"):
        vector: Any = env.unwrapped
        if hasattr(vector, "envs"):
            return has_method(vector.envs[0])
        with closing(vector.env_fns[0]()) as single:
            return has_method(single)
    return getattr(_holder(env), "action_masks", None) is not None


def from_method(env: Any, *state: Any) -> Any:
    """Call `action_masks`: that of a vector environment itself, or else that of each one in it."""
    if (holder := _holder(env)) is None:
        return list(env.unwrapped.call("action_masks"))
    mask = holder.action_masks(*state) if callable(holder.action_masks) else holder.action_masks
    return ABSENT if mask is None else mask


def in_info(info: Any) -> Any:
    for key in KEYS if isinstance(info, Mapping) else ():
        mask = info.get(key)  # A vector environment turns None into an array of them.
        if any(row is not None for row in (mask.flat if isinstance(mask, np.ndarray) else [mask])):
            return mask
    return ABSENT


def beside(env: Any, info: Any, *state: Any) -> Any:
    """Return the mask that one environment gives beside its observation, or ABSENT."""
    return from_method(env, *state) if has_method(env) else in_info(info)


def by_agent(env: Any, infos: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return the masks that a team gives beside its observations."""
    if (shared := beside(env, infos)) is ABSENT:
        return {name: in_info(info) for name, info in infos.items()}
    if not isinstance(shared, Mapping):
        raise UsageError(f"a team's action masks should be a dict by agent, got {show(shared)}")
    return shared


def require_none_in_info(info: Any) -> None:
    if in_info(info) is not ABSENT:
        raise UsageError(
            "an action mask turned up in info, although the first reset() gave none. Have reset() "
            "return it too, in an info after the observation"
        )


def first_info(env: Any) -> Any:
    """Reset the environment for its info. The run itself will meet and explain any failure."""
    for seed in range(3):
        with suppress(Exception):
            # EnvPool is seeded when it is made.
            is_pool = hasattr(getattr(env, "unwrapped", env), "all_env_ids")
            return dict((env.reset() if is_pool else env.reset(seed=seed))[1] or {})
    return {}


def middle_action(env: Any, interface: Interface, observation: Any, info: Any) -> Any:
    """Return the middle of the action space, with the first options that any mask allows."""
    middle = np.zeros((1, interface.bounds.sent_size))
    if field := interface.mask:
        mask = beside(env, info) if interface.mask_is_beside else field.find(observation)
        middle[0, -field.size :] = field.encode_array(mask, ())
    return one_of(interface.bounds.decode(middle), 0)


def _holder(env: Any) -> Any:
    """Return the outermost wrapper that has `action_masks`, or else the environment, or None."""
    if hasattr(env, "action_masks"):
        return env
    is_wrapper = getattr(env, "unwrapped", env) is not env and hasattr(env, "env")
    return _holder(env.env) if is_wrapper else None
