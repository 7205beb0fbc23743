"""Gymnasium environments stepped in this process, with all that they return checked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.envs import masks
from trimtab.envs.pixels import Pixels
from trimtab.envs.remaking import REFUSAL
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.envs.simulators.results import for_each, read_flag, read_info, read_reward, read_start
from trimtab.nets.kernels.routine import WHEN_IT_PAYS, Routine
from trimtab.policy.baseline import Baseline
from trimtab.spaces.actions import one_of
from trimtab.spaces.observations import ABSENT, show


@dataclass(eq=False)
class InProcess(ABC):
    """Environments that this process steps in turn, whether of one agent or of a team."""

    envs: list[Any]
    description: Description
    owned: bool = True
    first_index: int = 0
    make: Callable[[dict[str, Any]], Any] | None = None
    """Makes another environment with these changes to its `env_kwargs`."""

    independent = True
    gaps = False

    def __post_init__(self) -> None:
        self.count, self._interface = len(self.envs), self.description.interface
        self.outcome = Outcome.empty(self.count, self.description)
        self._decoding: Routine | None = None
        self._sent = np.zeros(0)
        self._seen = self.outcome.frame
        """The frames whose action masks hold."""
        self._made_with: dict[int, dict[str, Any]] = {}

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray:
        seed_of = dict(zip(indices, seeds, strict=True))
        return np.stack(for_each(indices, self.first_index, "reset", self._reset, seed_of))

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        indices = range(self.count) if running is None else running.nonzero()[0].tolist()
        if self._decoding is None or self._sent.dtype != actions.dtype:
            self._sent = np.array(actions)
            self._decoding = Routine(self._decoded, self._sent, self._seen, after=WHEN_IT_PAYS)
        self._sent[...] = actions
        for_each(indices, self.first_index, "step", self._step, self._decoding())
        return self.outcome

    def remake(self, indices: list[int], changes: dict[str, Any]) -> None:
        if self.make is None:
            raise UsageError(REFUSAL)
        for index in indices:
            if self._made_with.get(index, {}) != changes:
                if hasattr(self.envs[index], "close"):
                    self.envs[index].close()
                self.envs[index], self._made_with[index] = self.make(changes), dict(changes)

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            if hasattr(env, "close"):
                env.close()

    @abstractmethod
    def _reset(self, index: int, seeds: dict[int, int]) -> np.ndarray: ...

    @abstractmethod
    def _decoded(self, _: int, actions: Array, seen: Array) -> Any: ...

    @abstractmethod
    def _step(self, index: int, actions: Any) -> None: ...


@dataclass(eq=False)
class LocalSimulators(InProcess):
    time_limit: int | None = None
    pixels: Pixels = Pixels()
    baselines: Sequence[Baseline] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._elapsed = [0] * self.count
        self._seen = np.zeros((self.count, self._interface.fields_size), np.float32)

    def _reset(self, index: int, seeds: dict[int, int]) -> np.ndarray:
        self._elapsed[index] = 0
        return self._frame(index, *read_start(self.envs[index], seeds[index]))

    def _decoded(self, _: int, actions: Array, seen: Array) -> Any:
        return self._interface.bounds.decode(self._interface.obeying(actions, seen))

    def _frame(
        self,
        index: int,
        observation: Any,
        info: Any,
        terminated: bool = False,
        truncated: bool = False,
    ) -> np.ndarray:
        env, interface, mask = self.envs[index], self._interface, None
        if interface.mask_is_beside:  # Nothing follows a termination, where the method may fail.
            mask = ABSENT if terminated else masks.beside(env, info)
        elif self.description.refuses_masks:
            masks.require_none_in_info(info)
        encoded = interface.encode(self.pixels.observe(env, observation), mask=mask)
        if interface.mask and not (terminated or truncated):
            interface.require_options(encoded)
            self._seen[index] = encoded
        if not self.baselines:
            return encoded
        return self.baselines[index].completed(encoded, observation, not self._elapsed[index])

    def _step(self, index: int, actions: Any) -> None:
        total = 0.0
        for _ in range(self._interface.action_repeat):
            result = self.envs[index].step(one_of(actions, index))
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                raise UsageError(
                    "it should return (observation, reward, terminated, truncated, info), with a "
                    f"time limit reported as truncated, but returned {show(result)}"
                )
            observation, reward, terminated, truncated, info = result
            total += read_reward(reward)
            self._elapsed[index] += 1
            terminated = read_flag(terminated, "terminated")
            is_late = self._elapsed[index] >= (self.time_limit or math.inf)
            truncated = read_flag(truncated, "truncated") or is_late
            if terminated or truncated:
                break
        outcome = self.outcome
        outcome.frame[index] = self._frame(index, observation, info, terminated, truncated)
        outcome.reward[index] = total
        outcome.terminated[index] = terminated
        outcome.truncated[index] = truncated
        outcome.info[index] = read_info(info, self.description.info_keys)
