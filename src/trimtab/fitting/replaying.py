"""Finds what another controller would have earned on logged steps, with the same disturbances."""

from collections.abc import Callable

import numpy as np

from trimtab.envs.plants.model import PlantModel, windows
from trimtab.fitting.playback import play

Acting = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""Maps readings [B, F], and the actions [B, A] that led to them if any, to actions in [-1, 1]."""


def returns(
    model: PlantModel, acting: Acting, first: np.ndarray, lead: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what a controller earns [M, K] in K stretches of the log, and the logged actions [K].

    Stretches begin at the rows `first` and have up to `steps` steps [K]. In the first `lead` [K]
    of them the logged actions stay in charge, while the controller gathers its state.
    """
    bounds, applied = model.interface.bounds.box, None
    observed, acted = slice(model.interface.fields_size), slice(model.signals, None)
    *_, center, radius = bounds.arrays

    def controller(t: int, signals: np.ndarray, logged: np.ndarray) -> np.ndarray:
        nonlocal applied
        readings = model.raw(signals[..., observed], observed)
        own = acting(readings.reshape(-1, readings.shape[-1]), applied)
        own = own.reshape(*signals.shape[:2], -1)
        own = np.where(model.arrays["switches"], np.where(own > 0, 1, -1), own)
        chosen = np.where((t < lead)[:, None], bounds.encode(model.raw(logged, acted)), own)
        applied = chosen.reshape(-1, bounds.size).astype(np.float32)
        return np.asarray(model.standard(center + radius * chosen, acted))

    ours = play(model, first, int(steps.max()), controller, is_disturbed=True)
    rows, times = model.arrays["rows"], np.arange(len(ours.at))[:, None]
    logged = windows(rows, model.arrays["position"], ours.at, 2), rows[ours.at + 1, : model.signals]
    counts = ours.is_real & (lead <= times) & (times < steps)
    earned = (ours.rewards * counts[:, None]).sum(0, float)
    return earned, (model.reward(*logged) * counts).sum(0, float)
