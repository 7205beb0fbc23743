"""Shows the network how long the episode has lasted."""

from dataclasses import dataclass

from trimtab.core.fields import setting
from trimtab.core.types import Array, namespace
from trimtab.spaces.stage import FROM_ACTIONS, Stage, State


@dataclass(frozen=True)
class Clock(Stage):
    """Appends the count of the episode's actions so far."""

    clock: bool = setting(
        False,
        "Let the policy count its steps, for a deadline. A time limit then ends the task.",
        shapes_weights=True,
    )

    switch = "clock"

    @property
    def sizes(self) -> dict[str, int]:
        return {"steps": 1}

    @property
    def sources(self) -> tuple[int, ...]:
        return (FROM_ACTIONS,)

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        return namespace(signals).concatenate([signals, state["steps"]], axis=-1), {}

    def track(self, state: State, applied: Array) -> State:
        return {"steps": state["steps"] + 1}

    def __str__(self) -> str:
        return "a clock"
