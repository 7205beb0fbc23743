"""Integral action, which removes the offset that a network leaves."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.types import Array, clip, namespace
from trimtab.policy.ranges import Input, TrainedRanges
from trimtab.spaces.stage import Stage, State

REACH, BLIND_REACH = 0.15, 0.03
"""The largest trim, as a share of the measurement's range in training. It is the smaller one where
a binding limit is unseen, as the network may be leaving its offset in order to keep that."""
NEAR_A_LIMIT = 0.05
"""Within this share of its range from a limit, a reading is taken to be held back on purpose."""
SMOOTHING = 0.25
"""The rate of the filter that keeps a sensor's noise and steps from being clipped."""
GROWTH, LEAST = 1.08, 0.003
"""How fast the usual error follows the error's size, and its floor as a share of the reach."""
SATURATED = 0.9
"""An action beyond this counts as at its bound, which a network's tanh only comes near."""


class Loop(NamedTuple):
    measured: Input
    target: Input | float


def loops_in(about: dict[str, Any], ranges: TrainedRanges) -> list[Loop]:
    """Return the pairs of `follow` in a policy's `about` whose error its inputs can show."""
    pairs = (
        (ranges.find(name), ranges.find(to) if isinstance(to, str) else to)
        for name, to in about.get("follow", ())
    )
    return [Loop(own, to) for own, to in pairs if own and own.width and to is not None]


@dataclass(frozen=True, eq=False)
class Integral(Stage):
    """Sums each of P errors into a trim, and shows the network a setpoint moved by that.

    The network already knows how to follow a setpoint, so the loop's sign and gain are known
    for any plant, and loops do not upset each other. Training goes without this stage, since a
    network would learn to undo it.
    """

    integral_time: float
    errors: np.ndarray
    """[F, P] the errors are the signals times this, plus `constants` [P]."""
    constants: np.ndarray
    shifts: np.ndarray
    """[P, F] how far each trim moves each signal."""
    reach: np.ndarray
    free: np.ndarray
    """[2, F] the readings that are not near a limit."""
    held_back: np.ndarray
    """[2 F, 2 P] whether a signal below or above those keeps a trim from falling or rising."""

    @classmethod
    def of(cls, about: dict[str, Any], ranges: TrainedRanges, bounds: Any) -> "Integral | None":
        if not (about.get("integral_time") and (loops := loops_in(about, ranges))):
            return None
        size, count = len(ranges.owners), len(loops)
        errors, shifts = np.zeros((size, count), "f"), np.zeros((count, size), "f")
        constants, held_back = np.zeros(count, "f"), np.ones((2, size, 2, count), "f")
        for n, (own, to) in enumerate(loops):
            errors[own.column, n] = -1
            constants[n] = (to.origin if isinstance(to, Input) else to) - own.origin
            held_back[:, own.column, :, n] = np.eye(2)
            if isinstance(to, Input):
                errors[to.column, n] += 1
            # A network ignores a setpoint that never moved. The measurement is moved instead.
            moved = to if isinstance(to, Input) and to.width else own
            if shifts[:, moved.column].any():
                moved = own
            shifts[n, moved.column] = -1 if moved is own else 1
        if ranges.copies is not None:  # Such as an error that is observed too.
            shifts = shifts @ ranges.copies
        is_blind = any(not ranges.find(name) for name in about.get("binding", ()))
        reach = (BLIND_REACH if is_blind else REACH) * np.array([x.width for x, _ in loops], "f")
        widths = ranges.is_limited * (ranges.trained[1] - ranges.trained[0])
        free = (ranges.limits + NEAR_A_LIMIT * np.array([[1], [-1]]) * widths).astype("f")
        parts = errors, constants, shifts, reach, free, held_back.reshape(2 * size, -1)
        return cls(about["integral_time"], *parts, signals=size, bounds=bounds)

    @property
    def sizes(self) -> dict[str, int]:
        count = len(self.reach)
        return {"trim": count, "error": count, "usual": count, "saturated": 1}

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp, trim, error, usual = namespace(signals), state["trim"], state["error"], state["usual"]
        error = error + SMOOTHING * (signals @ self.errors + self.constants - error)
        # The network deals with a transient, so an error counts in full only once it has lasted.
        usual = xp.where(abs(error) > usual, usual * GROWTH, usual / GROWTH)
        usual = xp.maximum(usual, LEAST * self.reach)
        moved = clip(trim + clip(error, 3 * usual) / self.integral_time, self.reach)
        is_stuck = (state["saturated"] > 0) | self._is_held_back(signals, error)
        is_resting = is_stuck & (abs(moved) > abs(trim))
        if "tracking" in state:
            is_resting = is_resting | (state["tracking"] > 0)
        trim = xp.where(is_resting, trim, moved)
        changes = {"trim": trim, "error": error, "usual": xp.where(is_resting, 0, usual)}
        return signals + trim @ self.shifts, changes

    def track(self, state: State, applied: Array) -> State:
        """Note whether fewer actions are free to move than there are errors to remove."""
        numbers = applied[..., : getattr(self.bounds, "numbers", self.bounds.size)]
        if not numbers.shape[-1]:
            return {}
        free = (abs(numbers) < SATURATED).astype(np.float32).sum(axis=-1, keepdims=True)
        is_short = free < min(len(self.reach), numbers.shape[-1])
        return {"saturated": is_short.astype(np.float32)}

    def _is_held_back(self, signals: Array, error: Array) -> Array:
        xp, count = namespace(signals), len(self.reach)
        near = xp.concatenate([signals < self.free[0], signals > self.free[1]], axis=-1)
        votes = near.astype(np.float32) @ self.held_back
        return xp.where(error < 0, votes[..., :count], votes[..., count:]) > 0
