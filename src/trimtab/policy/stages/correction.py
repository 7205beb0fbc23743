"""Makes the network's output a bounded correction to the user's own controller."""

from dataclasses import dataclass

from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.types import Array, namespace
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

    @property
    def sizes(self) -> dict[str, int]:
        return {"baseline": self.bounds.size}

    @property
    def sources(self) -> tuple[int, ...]:
        return (FROM_ACTIONS,) * self.bounds.size

    def check(self) -> None:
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
