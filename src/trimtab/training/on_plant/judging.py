"""Judges a policy by its steps on the plant.

A few episodes differ more by their setpoints and disturbances than by their controllers. So each
rival plays those very steps again in the model, which by then has been fitted to them.
"""

from typing import TypedDict

import numpy as np

from trimtab.envs.plants.model import PlantModel
from trimtab.fitting.history import unbroken
from trimtab.fitting.replaying import Acting, returns
from trimtab.monitor.estimate import acting_of
from trimtab.policy.baseline import Baseline
from trimtab.policy.loaded import Policy
from trimtab.spaces.observations import figure
from trimtab.training.on_plant.journal import Step

MOST_EPISODES = 8
AT_ONCE = "it passed a limit or fell far behind"


class Trial(TypedDict):
    step: int
    steps: int
    earned: float
    by_baseline: float | None
    """What the baseline would have earned in those steps, by the model."""
    held_up: bool
    text: str


def judged(
    steps: Step,
    stop: int,
    was_withdrawn: bool,
    model: PlantModel,
    baseline: object,
    incumbent: Policy | None,
    lead: float,
) -> Trial:
    """Judge the latest steps of the model's data, which end at the step `stop`.

    `lead` is what the policy has gained on the baseline in earlier trials.
    """
    earned, count = float(steps.reward.sum()), len(steps.reward)
    text = f"The policy earned {figure(earned)} in {count:,} steps on the plant"
    by_baseline, faults = None, [AT_ONCE] * was_withdrawn
    if baseline is not None:
        by_baseline = earned + _gain(model, _acting_as(baseline, model), count)
        text += f", where the baseline would have earned about {figure(by_baseline)}"
        faults += ["it did worse"] * (by_baseline > earned + lead)
        if handed_back := int((~steps.by_policy).sum()):
            text += f". The baseline was in charge for {handed_back:,} of them"
            faults += ["it was seldom in charge"] * (handed_back > count / 2)
    if incumbent and not incumbent.is_residual:
        room = (steps.reward.max() - steps.reward).sum()
        is_worse = _gain(model, acting_of(incumbent), count) > 0.1 * room
        faults += ["the one before does better"] * bool(is_worse)
    text += f". It is withdrawn, as {faults[0]}." if faults else "."
    known = {"step": stop, "steps": count, "earned": earned, "by_baseline": by_baseline}
    return Trial(**known, held_up=not faults, text=text)  # type: ignore[typeddict-item]


def _gain(model: PlantModel, rival: Acting, count: int) -> float:
    """Return what a rival gains on the model's latest `count` steps."""
    position = model.arrays["position"]
    first, lengths = unbroken(np.flatnonzero(position[1:] > 0)[-count:])
    first, lengths = first[-MOST_EPISODES:], lengths[-MOST_EPISODES:]
    lead = position[first]  # A trial may begin in the middle of an episode.
    ours, theirs = returns(model, rival, first - lead, lead, lengths + lead)
    return float((ours.mean(0) - theirs).sum() * count / lengths.sum())


def _acting_as(baseline: object, model: PlantModel) -> Acting:
    copies, interface = list[Baseline](), model.interface

    def act(readings: np.ndarray, _: np.ndarray | None) -> np.ndarray:
        copies.extend(Baseline(baseline, interface.bounds, True) for _ in readings[len(copies) :])
        pairs = zip(copies, readings, strict=True)
        return np.array([each(interface.observed(reading)) for each, reading in pairs])

    return act
