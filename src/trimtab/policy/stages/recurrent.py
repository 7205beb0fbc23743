"""A learned memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.core.fields import Settings, setting
from trimtab.core.types import Array, namespace
from trimtab.nets.gru import GRU
from trimtab.spaces.stage import FROM_ACTIONS, Stage, State

MOST_UNITS = 4_096


@dataclass(frozen=True)
class Recurrent(Stage):
    """Appends the state of a GRU, which has just taken in the signals."""

    recurrent: bool = setting(
        False, "Give the policy a GRU, which learns what to remember.", shapes_weights=True
    )
    recurrent_width: int = setting(
        128,
        "The units of the GRU.",
        least=1,
        most=MOST_UNITS,
        shapes_weights=True,
        idle_if={"recurrent": [False]},
    )
    weights: Any = field(default=None, repr=False, compare=False)
    """The policy's weights, which a chain lends. Whoever plays without any gets zeros."""

    switch = "recurrent"

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        others = {
            "pictures": settings.job.picture_side,
            "a stack": settings["stack"] > 1,
            "hindsight": settings["hindsight.kind"] not in (None, "none"),
            "priorities": settings["priority.kind"] not in (None, "none"),
            "n_step over 1": (settings["n_step"] or 1) > 1,
            "decide_every": (settings["decide_every"] or 1) > 1,
        }
        names = "model_based", "demonstrations.load", "elite.episodes", "parameter_noise.distance"
        others |= {name: settings[name] for name in names}
        for name in filter(others.get, others if settings["recurrent"] else ()):
            yield f"recurrent does not work with {name}. memory does."

    @property
    def sizes(self) -> dict[str, int]:
        return {"hidden": self.recurrent_width}

    @property
    def sources(self) -> tuple[int, ...]:
        return (FROM_ACTIONS,) * self.recurrent_width

    def check(self) -> None:
        if not 0 < self.recurrent_width <= MOST_UNITS:
            raise UsageError(f"recurrent_width should be from 1 to {MOST_UNITS:,}.")

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        hidden = state["hidden"]
        if self.weights:
            hidden = GRU(self.recurrent_width)(self.weights, signals, hidden)
        return namespace(signals).concatenate([signals, hidden], axis=-1), {"hidden": hidden}

    def __str__(self) -> str:
        return f"a GRU of {self.recurrent_width}"
