"""Refuses a log in other units than the simulator's, or with a placeholder for a lost reading."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.spaces.actions import Bounds

PLACEHOLDERS = (999, 999.25, 999.9, 9_999, 99_999, 999_999, 32_767, 32_768, 65_535, 1e30, 1e38)
FARTHEST = 300
"""How far logged values may exceed simulated ones, in multiples of the largest simulated size."""


def require_plausible(
    source: str,
    names: Sequence[str],
    logged: np.ndarray,
    bounds: np.ndarray | None,
    simulated: np.ndarray | None,
) -> None:
    """Refuse `logged` [N, F] if it is at odds with `bounds` [2, F] or `simulated` [M, F]."""
    for index, name in enumerate(names):
        values = np.ascontiguousarray(logged[:, index])
        reached = values[:0] if simulated is None else simulated[:, index]
        problem = None if bounds is None else _outside(values, bounds[:, index], reached)
        if problem := problem or _placeholder(values, reached) or _far(values, reached):
            raise UsageError(
                f"{source}: {name} {problem}. Convert its unit, or delete the rows of lost "
                "readings. If it is right, set demonstrations.check_range to false."
            )


def require_whole_range(
    source: Path, names: Sequence[str], actions: np.ndarray, bounds: Bounds
) -> None:
    """Refuse actions [N, A] that look like percent saved as fractions, as 0.45 for 45%."""
    for name, values, high in zip(names, actions.T, bounds.high, strict=True):
        if high == 100 and abs(values).max() <= 1 and (values % 1).any():
            raise UsageError(
                f"{source}: {name} is {values.min():g} to {values.max():g}, but may reach 100, so "
                "it looks like percent that were saved as fractions. Convert it. If it is right, "
                "set demonstrations.check_range to false."
            )


def _outside(values: np.ndarray, bounds: np.ndarray, reached: np.ndarray) -> str | None:
    low, high = bounds
    if len(reached) and not low <= reached.min() <= reached.max() <= high:
        return None  # The simulator itself leaves these bounds.
    slack = 1e-3 * max((abs(end) for end in (low, high) if np.isfinite(end)), default=0)
    for value in values.min(), values.max():
        if not low - slack <= value <= high + slack:
            return f"reaches {value:g}, outside the observation space's [{low:g}, {high:g}]"
    return None


def _placeholder(values: np.ndarray, reached: np.ndarray) -> str | None:
    for value in values.min(), values.max():
        if np.isclose(abs(value), PLACEHOLDERS, 1e-6).any():
            others = np.append(values[values != value], reached)
            if len(others) and abs(others - value).min() > max(np.ptp(others), abs(value) / 2):
                return (
                    f"has {value:g}, which is far from its other values and looks like no reading"
                )
    return None


def _far(values: np.ndarray, reached: np.ndarray) -> str | None:
    if not (len(reached) and (size := abs(reached).max())):
        return None
    low, high, least, most = reached.min(), reached.max(), values.min(), values.max()
    is_apart = max(least - high, low - most) > max(high - low, size / 2)
    if is_apart or (low < high and max(most - high, low - least) > FARTHEST * size):
        return (
            f"is {least:g} to {most:g}, far from the {low:g} to {high:g} that the simulator gives"
        )
    return None
