"""Runs the user's baseline, which is Python code with a state, beside environments in JAX."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.envs.simulators.base import Description
from trimtab.policy.baseline import Baseline
from trimtab.spaces.observations import nested


class DeviceBaselines:
    """A copy of the baseline for each of E environments, and the episode that it has seen so far.

    A `raw` observation is the environment's own, flattened: no picture in it is resized.
    """

    def __init__(self, baselines: Sequence[Baseline], description: Description) -> None:
        self._baselines = baselines
        self._fields = [field for field in description.interface.fields if field.mask != "beside"]
        self._shape = len(baselines), description.interface.bounds.size
        self._ends = np.cumsum([math.prod(field.shape) for field in self._fields])
        self._dtypes = [field.find(description.observation_space).dtype for field in self._fields]
        self._seen: list[list[np.ndarray]] = [[] for _ in baselines]
        self.error: str | None = None
        """What went wrong in a call from compiled code, which cannot raise."""

    def actions(self, chosen: Array, elapsed: Array, raw: Array) -> np.ndarray:
        """Return actions [E, A] for the chosen [E] environments, with zeros for the rest."""
        actions, elapsed, raw = np.zeros(self._shape, np.float32), np.array(elapsed), np.array(raw)
        for index in np.flatnonzero(np.asarray(chosen) & np.isfinite(raw).all(1)).tolist():
            actions[index] = self._action(index, raw[index].copy(), not elapsed[index])
        return actions

    def called_back(self, chosen: Array, elapsed: Array, raw: Array) -> Array:
        """Call `actions` from compiled code."""

        def call(*arrays: Array) -> np.ndarray:
            try:
                return self.actions(*arrays)
            except UsageError as error:
                self.error = self.error or str(error)
                return np.zeros(self._shape, np.float32)

        result = jax.ShapeDtypeStruct(self._shape, np.float32)
        return jax.experimental.io_callback(call, result, chosen, elapsed, raw, ordered=True)

    def snapshot(self) -> dict[str, np.ndarray]:
        return {f"baselines/{index}": np.array(seen) for index, seen in enumerate(self._seen)}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Bring each baseline's state back, by showing it the running episode again."""
        for index in range(len(self._baselines)):
            for step, raw in enumerate(saved[f"baselines/{index}"]):
                self._action(index, raw, not step)

    def _action(self, index: int, raw: np.ndarray, is_first: bool) -> np.ndarray:
        if is_first:
            self._baselines[index].reset()
            self._seen[index].clear()
        self._seen[index].append(raw)
        parts = zip(self._fields, np.split(raw, self._ends[:-1]), self._dtypes, strict=True)
        arrays = {field.path: x.astype(dtype).reshape(field.shape)[()] for field, x, dtype in parts}
        return self._baselines[index](nested(arrays))
