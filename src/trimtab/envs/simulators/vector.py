"""A Gymnasium `VectorEnv` or an EnvPool pool, in any autoreset mode."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from trimtab.core.errors import RunError, UsageError
from trimtab.envs import masks
from trimtab.envs.simulators.base import Description, Outcome, look_up, success_key
from trimtab.envs.simulators.results import LARGEST_REWARD, explain
from trimtab.policy.baseline import Baseline

_MODES = (
    "metadata['autoreset_mode'] should be one of gymnasium.vector.AutoresetMode: NEXT_STEP if the "
    "step after an episode's end resets it, SAME_STEP if the last step does and gives "
    "info['final_obs'], or DISABLED if only reset() does."
)


class VectorSimulators:
    independent = False

    def __init__(
        self, env: Any, description: Description, owned: bool, baselines: Sequence[Baseline] = ()
    ) -> None:
        self.description = description
        self.count = int(env.num_envs)
        self._env = env
        self._owned, self._baselines = owned, baselines
        self._mode = _mode_of(env)
        self._calls_for_masks = description.interface.mask_is_beside and masks.has_method(env)
        self.gaps = self._mode is AutoresetMode.NEXT_STEP and self.count > 1
        self._frames = np.zeros((self.count, description.interface.reading_size), np.float32)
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
        observation, info = self._env.reset(**copy.deepcopy(arguments))  # Gymnasium pops the mask.
        fresh = arguments.get("options", {}).get("reset_mask", np.ones(self.count, bool))
        self._frames[fresh] = self._readings(observation, info, fresh, fresh)[fresh]
        self._ended[:] = False

    def _settle(self) -> None:
        interface, nobody = self.description.interface, np.zeros(self.count, bool)
        still = np.zeros((self.count, interface.bounds.sent_size))
        for _ in range(100):
            observation, info = self._env.reset()
            sent = interface.obeying(still, self._readings(observation, info, nobody, nobody))
            if not np.any(self._env.step(interface.bounds.decode(sent))[2:4]):
                return
        raise RunError("its autoresets cannot be cleared. Make it with shared_memory=True")

    def _step(self, actions: np.ndarray) -> Outcome:
        interface = self.description.interface
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        if interface.mask:  # An environment that is about to reset ignores its action.
            interface.require_options(self._frames[~self._ended | is_same_step])
        decoded = interface.bounds.decode(interface.obeying(actions, self._frames))
        observation, reward, terminated, truncated, info = self._env.step(decoded)
        outcome = Outcome(
            np.zeros_like(self._frames),
            np.asarray(reward, float).reshape(self.count),
            np.asarray(terminated, bool).reshape(self.count),
            np.asarray(truncated, bool).reshape(self.count),
            self._numbers(info),
        )
        for index in np.flatnonzero(~(abs(outcome.reward) <= LARGEST_REWARD)):
            raise RunError(f"reward of environment {index} is {outcome.reward[index]}")
        fresh, self._ended = self._ended, outcome.terminated | outcome.truncated
        if is_same_step and self._ended.any():
            final = info.get("final_obs", info.get("final_observation"))
            if final is None:
                raise UsageError(
                    "an episode ended with a same-step autoreset, and its last observation is "
                    "lost. Give it in info['final_obs'], or reset at the next step"
                )
            given = None
            if interface.mask and interface.mask_is_beside:
                masked = masks.in_info(info.get("final_info"))  # A method shows the next start.
                given = interface.mask.encode_array(masked, (self.count,))
            for row in np.flatnonzero(self._ended).tolist():
                last, mask = _row(final, row), None if given is None else given[row]
                encoded, own = interface.encode(last, mask=mask), self._baselines[row : row + 1]
                outcome.frame[row] = own[0].completed(encoded, last, False) if own else encoded
            outcome.info[self._ended] = self._numbers(info.get("final_info", {}))[self._ended]
        self._frames = self._readings(observation, info, self._ended if is_same_step else fresh)
        goes_on = ~(self._ended & is_same_step)
        outcome.frame[goes_on] = self._frames[goes_on]
        return outcome

    def _readings(
        self, batch: Any, info: Any, fresh: np.ndarray, asked: np.ndarray | None = None
    ) -> np.ndarray:
        """Read a batch [E, ...]. Only `asked` baselines act, and `fresh` ones start anew."""
        interface, mask = self.description.interface, None
        if interface.mask_is_beside:
            mask = masks.from_method(self._env) if self._calls_for_masks else masks.in_info(info)
        elif self.description.refuses_masks:
            masks.require_none_in_info(info)
        encoded = interface.encode(batch, (self.count,), mask=mask)
        if not self._baselines:
            return encoded
        readings = np.zeros((self.count, interface.reading_size), np.float32)
        for n in range(self.count) if asked is None else np.flatnonzero(asked).tolist():
            readings[n] = self._baselines[n].completed(encoded[n], _row(batch, n), fresh[n])
        return readings

    def _numbers(self, info: dict[str, Any]) -> np.ndarray:
        columns = []
        for key in success_key(info), *self.description.info_keys:
            is_there = info.get(f"_{key.partition('[')[0]}", True)
            columns.append(np.where(is_there, look_up(info, key, (self.count,)), np.nan))
        return np.array([np.broadcast_to(column, self.count) for column in columns], float).T


def _mode_of(env: Any) -> AutoresetMode:
    declared = (env.metadata or {}).get("autoreset_mode")
    try:
        # Vector environments of one kind may share their metadata, so the attribute comes first.
        return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
    except ValueError:
        raise UsageError(f"The vector environment does not say when it resets. {_MODES}") from None


def _row(batch: Any, index: int) -> Any:
    """Return one environment's observation, from a list of them or from a batch."""
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items()}
    return tuple(_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]
