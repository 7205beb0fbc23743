"""Shows the network its last action. Every policy with another stage has this one."""

from dataclasses import dataclass

from trimtab.core.errors import UsageError
from trimtab.core.types import Array, namespace
from trimtab.spaces.actions import Choices
from trimtab.spaces.stage import FROM_ACTIONS, Stage, State


@dataclass(frozen=True)
class LastAction(Stage):
    """Appends the last action. Before the first, that is the baseline's action or 0."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"last": self.bounds.size}

    @property
    def sources(self) -> tuple[int, ...]:
        return (FROM_ACTIONS,) * self.bounds.size

    def check(self) -> None:
        if isinstance(self.bounds, Choices):
            raise UsageError(
                "baseline, memory, clock, smoothness and rate_limit do not apply to a finite set "
                "of actions."
            )

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp, last = namespace(signals), state["last"]
        if "baseline" in state:
            last = xp.where(state["started"] > 0, last, state["baseline"])
        return xp.concatenate([signals, last], axis=-1), {}

    def track(self, state: State, applied: Array) -> State:
        return {"last": applied}

    def __str__(self) -> str:
        return "the last action"
