"""Plays stretches of a log again in a model, with the logged actions or with a controller's."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trimtab.envs.plants.model import PlantModel, windows

Controller = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""Maps the step, the signals [M, K, S] and the logged actions [K, A] to actions [M, K, A].

All are in standard units.
"""


class Playback(NamedTuple):
    """T steps of K stretches, by each of M members."""

    at: np.ndarray
    """[T, K] the logged rows of the steps."""
    is_real: np.ndarray
    """[T, K] whether the logged episode went on that long."""
    signals: np.ndarray
    """[T, M, K, S] what followed each step."""
    rewards: np.ndarray
    """[T, M, K]"""


def play(
    model: PlantModel,
    first: np.ndarray,
    steps: int,
    controller: Controller | None = None,
    is_disturbed: bool = False,
) -> Playback:
    """Play from the model's rows `first` [K], with the outside signals that followed them.

    If it `is_disturbed`, each member also gets the errors that it makes on those logged steps.
    The logged actions then give just the logged signals, and other actions meet the same luck.
    """
    rows, position, signals = model.arrays["rows"], model.arrays["position"], model.signals
    lasts = np.flatnonzero(np.append(position[1:] == 0, True))
    wanted = first + np.arange(steps)[:, None]
    at = np.minimum(wanted, lasts[np.searchsorted(lasts, first)] - 1)
    window, played = np.stack([windows(rows, position, first, model.lags)] * model.members), []
    for t, now in enumerate(at):
        logged, outside = rows[now, signals:], rows[now + 1, :signals]
        seen = window[:, :, 0, :signals]
        window[:, :, 0, signals:] = controller(t, seen, logged) if controller else logged
        after = model.advance(window, outside)
        if is_disturbed:
            after += outside - model.advance(
                windows(rows, position, now, model.lags)[None], outside
            )
        after = model.bounded(after)
        played.append((after, model.reward(window, after)))
        window = np.roll(window, 1, 2)
        window[:, :, 0, :signals] = after
    return Playback(at, at == wanted, *map(np.array, zip(*played, strict=True)))


def step_responses(model: PlantModel, steps: int) -> np.ndarray:
    """Return how the signals [A, T, M, S] answer a step of each action, for each unit of it.

    The step is a standard deviation of the action, up and down, at some of the logged rows.
    """
    starts, signals = model.arrays["starts"], model.signals
    first, scale = starts[np.linspace(0, len(starts) - 1, 8).astype(int)], model.arrays["scale"]
    held, responses = model.arrays["rows"][first, signals:], []
    still = replace(model, arrays=model.arrays | _held_still(model, first, steps))
    begins = np.arange(len(first)) * (steps + model.lags + 1) + model.lags - 1
    for index, push in enumerate(np.eye(held.shape[1]) / 2):
        up, down = (
            play(still, begins, steps, lambda *_, by=sign * push: held + by).signals
            for sign in (1, -1)
        )
        responses.append((up - down).mean(2) * scale[:signals] / scale[signals + index])
    return np.array(responses)


def _held_still(model: PlantModel, first: np.ndarray, steps: int) -> dict[str, np.ndarray]:
    """Make episodes that have the past of these rows, and in which nothing changes afterwards."""
    past = windows(model.arrays["rows"], model.arrays["position"], first, model.lags)[:, ::-1]
    rows = np.concatenate([past, past[:, -1:].repeat(steps + 1, 1)], 1)
    position = np.tile(np.arange(rows.shape[1]), len(rows))
    reach = 1e3 * model.arrays["reach"]
    return {"rows": rows.reshape(len(position), -1), "position": position, "reach": reach}
