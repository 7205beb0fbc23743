"""Adds to a model what a person needs to judge it: its form, and its errors on held-out data."""

from dataclasses import replace

import numpy as np

from trimtab.envs.plants.model import PlantModel
from trimtab.fitting.fit import Fit
from trimtab.fitting.linear import EDGES
from trimtab.fitting.playback import play
from trimtab.store.tables.names import listed

SHOWN = 3


def described(fit: Fit, model: PlantModel, doubt: str = "") -> PlantModel:
    """Return the model with a text, and with the predictions that `fit.trained` makes."""
    history, names, outputs = fit.history, np.array(model.names[: model.signals]), fit.outputs
    first, lengths = history.held_out
    ahead = int(np.clip(4 * model.about["response_steps"], 20, max(lengths.max(), 20)))
    played = play(fit.trained, starts := fit.held_out(ahead, model.lags), ahead)
    actual, counts = history.after(played.at), played.is_real[..., None]
    misses = played.signals.mean(1) - actual, history.rows[starts, : model.signals] - actual
    errors = np.sqrt((np.square(misses) * counts).sum(2) / np.maximum(counts.sum(1), 1))
    errors = errors[:, counts.any((1, 2))]
    longest = np.sort(np.argsort(-lengths, kind="stable")[:SHOWN])
    shown = play(fit.trained, first[longest], min(int(lengths[longest].min()), 4 * ahead))
    arrays = {"check.errors": errors, "check.rows": shown.at, "check.signals": shown.signals}

    lags = EDGES[fit.form.depth]
    text = f"It is linear{', with a network,' * bool(fit.form.network)} in the last "
    text += f"{lags} steps." if lags > 1 else "step."
    if fit.replayed.any():
        text += f" It replays {listed(names[fit.replayed].tolist())} from the log."
    if outputs.any():
        worst = np.flatnonzero(outputs)[errors[0, -1, outputs].argmax()]
        text += (
            f" On held-out data, {errors.shape[1]} steps ahead, its largest error is in"
            f" {names[worst]}: {errors[0, -1, worst]:.0%} of that signal's spread."
        )
    about = model.about | {"text": text, "doubt": doubt, "reward_error": fit.reward_error}
    return replace(model, arrays=model.arrays | arrays, about=about)
