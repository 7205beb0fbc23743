"""Decides how a run learns from logs: in a model where one is sound, or else from their rows."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.assembly.datasets import JUDGE, Gathered
from trimtab.assembly.modeling import suited_to
from trimtab.config.auto import is_auto
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.envs.plants.model import FILE, PlantModel
from trimtab.envs.simulators.base import Description
from trimtab.fitting import excitation
from trimtab.fitting.fit import Fit, obstacle
from trimtab.fitting.summary import described
from trimtab.spaces.interface import Interface
from trimtab.store.choices import shown
from trimtab.store.datasets.recordings import Recording

FEWEST_STEPS = 200
MOST_CURVED_INPUTS, CURVED = 10, 0.2
"""A log covers too little of a plant that has more inputs, and is far from linear."""
CLONE = "To copy the logged controller all the same, pass --imitation 1."


@dataclass
class Logs:
    """What a run has made of its logs."""

    model: PlantModel | None = None
    judge: PlantModel | None = None
    """A model of only the data that the other has not seen."""
    doubt: str = ""
    """Why the run can give no estimate, or an empty text."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The settings that follow."""
    notices: list[str] = field(default_factory=list)

    def keep(self, folder: Path) -> None:
        for name, model in (JUDGE, self.judge), (FILE, self.model):
            if model and not (folder / name).exists():
                model.save(folder / name)

    def held_out(self, interface: Interface) -> list[Recording]:
        """Return the judge's stretches of the log."""
        judge = self.judge
        assert judge
        rows, arrays = judge.raw(judge.arrays["rows"], slice(None)), judge.arrays
        frames, actions = (
            rows[:, : judge.signals],
            interface.bounds.encode(rows[:, judge.signals :]),
        )
        whole = Recording(frames, actions[:-1], arrays["rewards"][:-1], False)
        stretches = zip(arrays["held_out"], arrays["held_out_steps"], strict=True)
        return [whole.part(at, at + steps).with_features(interface) for at, steps in stretches]


def stored(folder: Path) -> Logs | None:
    if not (folder / FILE).exists():
        return None
    model, judge = PlantModel.load(folder / FILE), PlantModel.load(folder / JUDGE)
    return Logs(model, judge, model.about["doubt"])


def fit_to(data: Gathered, description: Description) -> Fit:
    """Fit the demonstrations, or raise a UsageError that says why no model can hold them."""
    interface = description.interface
    if found := obstacle(interface):
        raise UsageError(f"a model cannot have {found}")
    recordings = [each.without_features(interface) for each in data["demonstrations"]]
    if (steps := sum(len(each.rewards) for each in recordings)) < FEWEST_STEPS:
        raise UsageError(f"a model needs {FEWEST_STEPS} steps, and the logs have {steps}")
    return Fit(recordings, interface, data.stated, limit=description.limit)


def examined(
    asked: Config, free: Collection[str], data: Gathered, description: Description
) -> Logs:
    """Examine a new run's logs. Refuse those that cannot show what the actions do."""
    is_forced = asked["model_based"]
    is_free = is_auto(asked) and not {"model_based", "imitation"} & asked.given.keys()
    try:
        fit = fit_to(data, description)
    except UsageError as error:
        if is_forced:
            raise UsageError(f"model_based does not apply, as {error}.") from None
        return Logs(doubt=str(error))
    shows = excitation.of(fit)
    is_meant = (
        "imitation" in asked.given or asked.defaults < 3
    )  # A stored sweep goes on as it began.
    if shows.is_blind.any() and (is_forced or not is_meant):
        raise UsageError(f"{excitation.advice(fit, shows.is_blind)} {CLONE}")
    doubt = doubt_about(fit, shows)
    if not (is_forced or (is_free and not doubt)):
        chosen = {"memory": True} if shows.remembers and "memory" in free else {}
        notices = [f"auto uses no model, as {doubt}."] * is_free
        notices += ["The logged controller has a state, so auto takes memory."] * len(chosen)
        return Logs(doubt=doubt or "the run uses no model", chosen=chosen, notices=notices)
    model = described(fit, fit.trained, doubt)
    chosen = suited_to(fit, model, free, is_regulator=fit.needs_memory)
    notices = [f"The run learns in a model. {model.about['text']}"]
    notices += [f"For it, auto takes {shown(chosen)}."] * bool(chosen)
    notices += [f"Warning: the model may mislead, as {doubt}."] * bool(doubt)
    return Logs(model, fit.judge(), doubt, {"model_based": True} | chosen, notices)


def doubt_about(fit: Fit, shows: excitation.Excitation) -> str:
    """Say why a policy that was learned in the model could not be trusted, if there is a reason."""
    if fit.history.terminated.any():
        return "logged episodes end in terminations, near which small errors decide"
    if not np.any(shows.effect > excitation.CLEAR):
        return "no action has a clear effect in the logs"
    if fit.reward_error > 0.2:
        return "the observations and actions do not explain the reward"
    if fit.design.columns.sum() > MOST_CURVED_INPUTS and (
        fit.curvature > CURVED or fit.error > 0.3
    ):
        return "the plant is far from linear, and has too many signals for a log to cover"
    return ""
