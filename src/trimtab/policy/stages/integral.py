"""Integral action, which removes the offset that a network leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.types import Array, clip, namespace
from trimtab.policy.ranges import TrainedRanges
from trimtab.spaces.stage import Stage, State

REACH = 0.25
"""The largest trim, as a share of the range that the measurement had in training."""
SMOOTHING = 0.25
"""The rate of the filter that keeps a sensor's noise and steps from being clipped."""
GROWTH, LEAST = 1.08, 0.002
"""How fast the usual error follows the error's size, and its floor as a share of the reach."""
SATURATED = 0.98


class Loops(NamedTuple):
    """P loops on F signals."""

    measured: np.ndarray
    """[P] columns."""
    target: np.ndarray
    """[P] columns, which for a constant target are those of `measured`."""
    constant: np.ndarray
    """[P] what to add to the difference of the two columns, or else the constant target."""
    shifted: np.ndarray
    """[F] for each signal, the loop whose trim moves it."""
    signs: np.ndarray
    """[F] 1, −1, or 0 for a signal that stays."""
    reach: np.ndarray


@dataclass(frozen=True)
class Integral(Stage):
    """Sums each error of `follow` into a trim, and shows the network a setpoint moved by that.

    The network already knows how to follow a setpoint, so the loop's sign and gain are known
    for any plant, and loops do not upset each other. Training goes without this stage, since a
    network would learn to undo it.
    """

    loops: Any
    integral_time: float

    @classmethod
    def of(cls, about: dict[str, Any], ranges: TrainedRanges, bounds: Any) -> "Integral | None":
        """Return the stage for the pairs in a policy's `about` that its inputs can show, if any."""
        rows, size = list[tuple[int, int, float, float]](), len(ranges.owners)
        shifted, signs = np.zeros(size, int), np.zeros(size, np.float32)
        for name, to in about.get("follow", ()) if about.get("integral_time") else ():
            own, other = ranges.find(name), ranges.find(to) if isinstance(to, str) else None
            if not (own and own.width and (other or not isinstance(to, str))):
                continue
            # A network ignores a setpoint that never moved. The measurement is moved instead.
            moved = other if other and other.width and not signs[other.column] else own
            shifted[moved.column], signs[moved.column] = len(rows), -1 if moved is own else 1
            constant = (other.origin if other else to) - own.origin
            rows.append((own.column, (other or own).column, constant, REACH * own.width))
        if not rows:
            return None
        measured, target, constant, reach = map(np.array, zip(*rows, strict=True))
        loops = Loops(measured, target, constant.astype("f"), shifted, signs, reach.astype("f"))
        return cls(loops, about["integral_time"], signals=size, bounds=bounds)

    @property
    def sizes(self) -> dict[str, int]:
        count = len(self.loops.reach)
        return {"trim": count, "error": count, "usual": count, "saturated": 1}

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp, loops, trim = namespace(signals), self.loops, state["trim"]
        target = self._has_target * signals[..., loops.target] + loops.constant
        error = state["error"]
        error = error + SMOOTHING * (target - signals[..., loops.measured] - error)
        # The network deals with a transient, so an error counts in full only once it has lasted.
        usual = state["usual"]
        usual = xp.where(abs(error) > usual, usual * GROWTH, usual / GROWTH)
        usual = xp.maximum(usual, LEAST * loops.reach)
        moved = clip(trim + clip(error, 3 * usual) / self.integral_time, loops.reach)
        is_blocked = (state["saturated"] > 0) & (abs(moved) > abs(trim))
        if "tracking" in state:
            is_blocked = is_blocked | (state["tracking"] > 0)
        trim = xp.where(is_blocked, trim, moved)
        changes = {"trim": trim, "error": error, "usual": xp.where(is_blocked, 0, usual)}
        return signals + loops.signs * trim[..., loops.shifted], changes

    def track(self, state: State, applied: Array) -> State:
        """Note whether fewer actions are free to move than there are errors to remove."""
        numbers = applied[..., : getattr(self.bounds, "numbers", self.bounds.size)]
        if not numbers.shape[-1]:
            return {}
        free = (abs(numbers) < SATURATED).astype(np.float32).sum(axis=-1, keepdims=True)
        needed = min(len(self.loops.reach), numbers.shape[-1])
        return {"saturated": (free < needed).astype(np.float32)}

    @cached_property
    def _has_target(self) -> np.ndarray:
        return np.array(self.loops.target != self.loops.measured, np.float32)
