"""Lets the policy take over from another controller without a bump."""

from dataclasses import dataclass

from trimtab.core.types import Array, clip, namespace
from trimtab.spaces.stage import Stage, State

FADING = 0.95
"""The share of the gap that is left after each step."""
FIRST_MOVE = 0.016
"""The most that the first action moves toward the policy's own, which is 0.8% of the range. If it
stayed put, a limiter that lets it pass could not be told from an operator who holds still."""
ROUNDING = 0.0101
"""An action that is altered by less, as to whole percent, still counts as the policy's own."""


@dataclass(frozen=True)
class Handover(Stage):
    """Starts from the other controller's last action, and lets the gap to its own fade.

    The gap is added, where a ramp would weaken the policy's feedback until it has ended. `slack` is
    how far the plant's action may be from the policy's, for the policy to be in charge.
    """

    @property
    def sizes(self) -> dict[str, int]:
        return {"applied": self.bounds.size, "gap": self.bounds.size, "slack": 1}

    def note(self, state: State, action: Array) -> State:
        xp, is_taking_over = namespace(action), state["tracking"] > 0
        move = clip(gap := state["applied"] - action, FIRST_MOVE)
        slack = 1e-5 + 0.3 * abs(move).max(axis=-1, keepdims=True)
        return {
            "gap": xp.where(is_taking_over, gap - move, FADING * state["gap"]),
            "slack": xp.where(is_taking_over, slack, ROUNDING),
        }

    def act(self, state: State, action: Array) -> Array:
        return action + state["gap"]

    def track(self, state: State, applied: Array) -> State:
        return {"applied": applied}
