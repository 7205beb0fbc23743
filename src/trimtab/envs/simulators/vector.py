"""A Gymnasium `VectorEnv` or an EnvPool pool, in any autoreset mode."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from trimtab.core.errors import RunError
from trimtab.envs.simulators.base import Description, Outcome, look_up, success_key
from trimtab.envs.simulators.results import LARGEST_REWARD, explain


class VectorSimulators:
    independent = False

    def __init__(self, env: Any, description: Description, owned: bool) -> None:
        self.description = description
        self.count = int(env.num_envs)
        self._env = env
        self._owned = owned
        # Vector environments of one kind may share their metadata, so the attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.gaps = self._mode is AutoresetMode.NEXT_STEP and self.count > 1
        self._frames = np.zeros((self.count, description.interface.frame_size), np.float32)
        self._ended = np.zeros(self.count, bool)
        # Without shared memory, Gymnasium's workers keep an autoreset pending across a reset.
        shares_memory = getattr(env.unwrapped, "shared_memory", True)
        self._stays_pending = self._mode is AutoresetMode.NEXT_STEP and not shares_memory
        # In this mode `final_obs` is not copied, so an array that is reused shows the reset state.
        self._unguarded: list[Any] = []
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            self._unguarded = env.unwrapped.envs
            env.unwrapped.envs = [
                TransformObservation(part, copy.deepcopy, None) for part in self._unguarded
            ]

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray | None:
        try:
            if len(indices) == self.count:
                self._reset(seeds[0])
            elif self._mode is AutoresetMode.DISABLED:
                self._reset(seeds[0], options={"reset_mask": np.isin(range(self.count), indices)})
            elif self._mode is AutoresetMode.NEXT_STEP:
                return None
        except (Exception, SystemExit) as error:
            raise explain(error, "the vector environment", "reset") from error
        return self._frames[indices]

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        try:
            if self._mode is AutoresetMode.DISABLED and self._ended.any():
                self._reset(None, options={"reset_mask": self._ended.copy()})
            return self._step(actions)
        except (Exception, SystemExit) as error:
            raise explain(error, "the vector environment", "step") from error

    def close(self) -> None:
        if self._unguarded:
            self._env.unwrapped.envs = self._unguarded
        if self._owned:
            self._env.close()

    def _reset(self, seed: int | None, **arguments: Any) -> None:
        if not hasattr(self._env.unwrapped, "all_env_ids"):  # EnvPool is seeded when it is made.
            arguments["seed"] = seed
        if self._stays_pending:  # Each gets a step that is no end, which leaves nothing pending.
            self._settle()
        observation, _ = self._env.reset(**arguments)
        self._frames = self.description.interface.encode(observation, (self.count,))
        self._ended[:] = False

    def _settle(self) -> None:
        still = np.zeros((self.count, self.description.interface.bounds.sent_size))
        for _ in range(100):
            self._env.reset()
            if not np.any(self._env.step(self.description.interface.bounds.decode(still))[2:4]):
                return
        raise RunError("its autoresets cannot be cleared. Make it with shared_memory=True")

    def _step(self, actions: np.ndarray) -> Outcome:
        interface = self.description.interface
        decoded = interface.bounds.decode(actions)
        observation, reward, terminated, truncated, info = self._env.step(decoded)
        self._frames = interface.encode(observation, (self.count,))
        outcome = Outcome(
            self._frames.copy(),
            np.asarray(reward, float).reshape(self.count),
            np.asarray(terminated, bool).reshape(self.count),
            np.asarray(truncated, bool).reshape(self.count),
            self._numbers(info),
        )
        for index in np.flatnonzero(~(abs(outcome.reward) <= LARGEST_REWARD)):
            raise RunError(f"reward of environment {index} is {outcome.reward[index]}")
        self._ended = outcome.terminated | outcome.truncated
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            for index in np.flatnonzero(self._ended):
                outcome.frame[index] = interface.encode(info["final_obs"][index])
            outcome.info[self._ended] = self._numbers(info.get("final_info", {}))[self._ended]
        return outcome

    def _numbers(self, info: dict[str, Any]) -> np.ndarray:
        columns = []
        for key in success_key(info), *self.description.info_keys:
            is_there = info.get(f"_{key.partition('[')[0]}", True)
            columns.append(np.where(is_there, look_up(info, key, (self.count,)), np.nan))
        return np.array([np.broadcast_to(column, self.count) for column in columns], float).T
