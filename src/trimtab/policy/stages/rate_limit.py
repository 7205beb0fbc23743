"""Limits how far an action moves in one step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.types import Array, clip, namespace
from trimtab.spaces.actions import Bounds
from trimtab.spaces.stage import Stage, State


@dataclass(frozen=True)
class RateLimit(Stage):
    """Keeps each action near the last one. An episode's first action is free."""

    rate_limit: tuple[float, ...] | None = setting(
        None,
        "The most that an action changes in a step, in its units: one, or one an action.",
        above=0,
        shapes_weights=True,
    )

    switch = "rate_limit"

    @cached_property
    def most_change(self) -> np.ndarray:
        """The limit [A] in [-1, 1] units."""
        radius = np.maximum(self.bounds.arrays[3], 1e-30)
        return np.minimum(np.array(self.rate_limit) / radius, 2).astype(np.float32)

    def check(self) -> None:
        limits = self.rate_limit or ()
        if not isinstance(self.bounds, Bounds):
            raise UsageError("rate_limit needs actions that are one Box.")
        if self.bounds.is_whole:
            raise UsageError("rate_limit needs a Box of floats: rounding would pass the limit.")
        if len(limits) not in (1, self.bounds.size) or min(limits) < 0:
            raise UsageError(f"rate_limit needs one number, or one for each action, got {limits}.")

    def act(self, state: State, action: Array) -> Array:
        limited = state["last"] + clip(action - state["last"], self.most_change)
        return namespace(action).where(state["started"] > 0, limited, action)

    def __str__(self) -> str:
        return f"a rate limit of {' '.join(map(str, self.most_change / 2))} of the range"
