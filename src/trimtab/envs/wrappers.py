"""Finds the wrappers that stand between a simulator and its policy."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from trimtab.envs.batched import Batched
from trimtab.envs.randomizing import Randomized

_TRANSPARENT = {
    "Autoreset", "ClipAction", "DictInfoToList", "HumanRendering", "NormalizeReward",
    "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo",
    "RenderCollection", "TimeLimit", "TimeLimitWrapper", "PastSuccess",
}  # fmt: skip
"""Known wrappers that change neither observations nor actions that are within bounds."""
_KNOWN = "gymnasium.", "mani_skill.", "trimtab."
_NORMALIZERS = wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation


def changing_wrappers(env: Any) -> tuple[str, ...]:
    """Name the wrappers that may change observations or actions, innermost first."""
    return tuple(type(each).__name__ for each in _chain(env) if _may_change(each))[::-1]


def learns_statistics(env: Any) -> bool:
    """Return whether a wrapper normalizes observations by running statistics of its own."""
    return any(isinstance(each, _NORMALIZERS) and each.update_running_mean for each in _chain(env))


def time_limit(env: Any) -> int | None:
    """Return the limit on an episode's steps that a wrapper or an EnvPool pool sets, if any."""
    inner, name = getattr(env, "unwrapped", env), "_max_episode_steps"
    if hasattr(inner, "all_env_ids"):
        return int(inner.config["max_episode_steps"])
    if isinstance(inner, Batched):
        return inner.time_limit
    if isinstance(inner, VectorEnv):
        ask = getattr(inner, "call", None)
        return max(ask(name)) if ask and all(ask("has_wrapper_attr", name)) else None
    limits = (getattr(each, name) for each in _chain(env) if isinstance(each, wrappers.TimeLimit))
    return min(limits, default=None)


def _chain(env: Any) -> Iterator[Any]:
    """Yield the wrappers around an environment, from the outermost in."""
    env = env.env if isinstance(env, Randomized | Batched) else env
    while isinstance(env, gymnasium.Wrapper | VectorWrapper) or _wraps_a_team(env):
        yield env
        env = env.env
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from _chain(env.envs[0])
    elif isinstance(env, VectorEnv) and hasattr(env, "env_fns"):
        with closing(env.env_fns[0]()) as single:
            yield from _chain(single)


def _wraps_a_team(env: Any) -> bool:
    return any(base.__name__ == "BaseParallelWrapper" for base in type(env).__mro__)


def _may_change(wrapper: Any) -> bool:
    kind = type(wrapper)
    if kind.__module__.startswith(_KNOWN) and kind.__name__ in _TRANSPARENT:
        return False
    harmless = gymnasium.Wrapper, VectorWrapper, gymnasium.RewardWrapper, VectorRewardWrapper
    return not all(
        any(getattr(kind, method) is getattr(base, method) for base in harmless)
        for method in ("step", "reset")
    )
