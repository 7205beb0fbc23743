"""Gymnasium environments stepped in this process, with all that they return checked."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.envs import masks
from trimtab.envs.remaking import Remaker
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.envs.simulators.results import for_each, read_flag, read_info, read_reward, read_start
from trimtab.policy.baseline import Baseline
from trimtab.spaces.actions import one_of
from trimtab.spaces.observations import ABSENT, show


class LocalSimulators:
    independent = True
    gaps = False

    def __init__(
        self,
        envs: Sequence[Any],
        description: Description,
        time_limit: int | None,
        owned: bool = True,
        first_index: int = 0,
        observe: Callable[[Any, Any], Any] = lambda env, observation: observation,
        baselines: Sequence[Baseline] = (),
    ) -> None:
        self.description = description
        self.count = len(envs)
        self._envs, self.remaker = list(envs), Remaker()
        self._interface = description.interface
        self._time_limit = time_limit or math.inf
        self._owned = owned
        self._first_index = first_index
        self._observe, self._baselines = observe, baselines
        self._elapsed = [0] * self.count
        self._outcome = Outcome.empty(self.count, description)
        self._latest = np.zeros((self.count, self._interface.fields_size), np.float32)

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray:
        frames, seed_of = [], dict(zip(indices, seeds, strict=True))

        def reset(index: int) -> None:
            self._elapsed[index] = 0
            observation, info = read_start(self._envs[index], seed_of[index])
            frames.append(self._frame(index, observation, info))

        for_each(indices, self._first_index, "reset", reset)
        return np.stack(frames)

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        actions = self._interface.bounds.decode(self._interface.obeying(actions, self._latest))
        indices = range(self.count) if running is None else np.flatnonzero(running).tolist()
        for_each(indices, self._first_index, "step", lambda n: self._step(n, actions))
        return self._outcome

    def remake(self, indices: list[int], changes: dict[str, Any]) -> None:
        self.remaker(self._envs, indices, changes)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            if hasattr(env, "close"):
                env.close()

    def _frame(
        self,
        index: int,
        observation: Any,
        info: Any,
        terminated: bool = False,
        truncated: bool = False,
    ) -> np.ndarray:
        env, interface, mask = self._envs[index], self._interface, None
        if interface.mask_is_beside:  # Nothing follows a termination, where the method may fail.
            mask = ABSENT if terminated else masks.beside(env, info)
        elif self.description.refuses_masks:
            masks.require_none_in_info(info)
        encoded = interface.encode(self._observe(env, observation), mask=mask)
        if interface.mask and not (terminated or truncated):
            interface.require_options(encoded)
            self._latest[index] = encoded
        if not self._baselines:
            return encoded
        return self._baselines[index].completed(encoded, observation, not self._elapsed[index])

    def _step(self, index: int, actions: Any) -> None:
        total = 0.0
        for _ in range(self._interface.action_repeat):
            result = self._envs[index].step(one_of(actions, index))
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                raise UsageError(
                    "it should return (observation, reward, terminated, truncated, info), with a "
                    f"time limit reported as truncated, but returned {show(result)}"
                )
            observation, reward, terminated, truncated, info = result
            total += read_reward(reward)
            self._elapsed[index] += 1
            terminated = read_flag(terminated, "terminated")
            is_late = self._elapsed[index] >= self._time_limit
            truncated = read_flag(truncated, "truncated") or is_late
            if terminated or truncated:
                break
        outcome = self._outcome
        outcome.frame[index] = self._frame(index, observation, info, terminated, truncated)
        outcome.reward[index] = total
        outcome.terminated[index] = terminated
        outcome.truncated[index] = truncated
        outcome.info[index] = read_info(info, self.description.info_keys)
