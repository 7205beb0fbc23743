"""Lets the policy take over from another controller without a bump."""

from dataclasses import dataclass

from trimtab.core.types import Array, namespace
from trimtab.spaces.stage import Stage, State

FADING = 0.95
"""The share of the gap that is left after each step."""
SAME = 0.0101
"""An action that is altered by less, as by rounding to whole percent, is still the policy's."""


@dataclass(frozen=True)
class Handover(Stage):
    """Starts from the other controller's last action, and lets the gap to its own fade.

    The gap is added, where a ramp would weaken the policy's feedback until it has ended.
    """

    @property
    def sizes(self) -> dict[str, int]:
        return {"applied": self.bounds.size, "gap": self.bounds.size}

    def note(self, state: State, action: Array) -> State:
        is_taking_over, gap = state["tracking"] > 0, FADING * state["gap"]
        return {"gap": namespace(action).where(is_taking_over, state["applied"] - action, gap)}

    def act(self, state: State, action: Array) -> Array:
        return action + state["gap"]

    def track(self, state: State, applied: Array) -> State:
        return {"applied": applied}
