"""Makes the network's output a bounded correction to the user's own controller."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.core.fields import Settings, setting
from trimtab.core.types import Array, namespace
from trimtab.spaces.actions import Bounds
from trimtab.spaces.stage import FROM_ACTIONS, Stage, State


@dataclass(frozen=True)
class Correction(Stage):
    """Shows the network the baseline's action, and adds a share of the network's output to it."""

    residual: bool = setting(
        False, "Learn a bounded correction to the baseline.", shapes_weights=True
    )
    residual_limit: float = setting(
        0.25,
        "The largest correction, as a share of each action's range.",
        above=0,
        most=1,
        shapes_weights=True,
        idle_if={"residual": [False]},
    )

    switch = "residual"
    takes_baseline = True

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        """Start as the baseline, and with a memory, as the network cannot see its inner state."""
        return {"memory": True, "actor.output_scale": 0.0} if settings["residual"] else {}

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if settings["residual"] and settings["action_repeat"] > 1:
            yield "residual needs action_repeat = 1, as the baseline acts at every step."
        if settings["residual"] and "actor.output_scale" not in settings:
            yield "residual needs an algorithm with an actor, such as auto, td3 or ppo."

    @property
    def sizes(self) -> dict[str, int]:
        return {"baseline": self.bounds.size}

    @property
    def sources(self) -> tuple[int, ...]:
        return (FROM_ACTIONS,) * self.bounds.size

    def check(self) -> None:
        if not isinstance(self.bounds, Bounds):
            raise UsageError("residual needs actions that are one Box.")
        if self.bounds.is_whole:
            raise UsageError("residual needs a Box of floats: rounding would pass its limit.")
        if not 0 < self.residual_limit <= 1:
            raise UsageError(f"residual_limit should be a share, got {self.residual_limit}.")

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        return namespace(signals).concatenate([signals, state["baseline"]], axis=-1), {}

    def act(self, state: State, action: Array) -> Array:
        return state["baseline"] + 2 * self.residual_limit * action

    def undo(self, state: State, applied: Array) -> Array:
        return (applied - state["baseline"]) / (2 * self.residual_limit)

    def __str__(self) -> str:
        return f"a residual of {self.residual_limit:g}"
