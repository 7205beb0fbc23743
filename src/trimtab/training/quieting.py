"""Chooses how much a policy pays for its moves, by how little its baseline moves."""

from dataclasses import replace

import numpy as np

from trimtab.assembly.environment import Opened, playable
from trimtab.config.request import SetBy
from trimtab.monitor.references import evaluate_baseline
from trimtab.monitor.traces import travel
from trimtab.spaces.actions import Bounds

STEPS = 1_000
PRICE = 0.02
"""Smoothness is this over the baseline's mean move, which is a share of the actions' range."""
LEAST, MOST = 1.0, 5.0
"""Beyond the most, a policy may do worse than its baseline in order to keep still."""


def quieted(opened: Opened) -> tuple[Opened, list[str]]:
    """Settle the smoothness that a baseline has implied. Return the job, and a notice."""
    config, source, interface = opened.config, opened.source, opened.probe.description.interface
    is_open = config.set_by.get("smoothness") is SetBy.IMPLIED and source.baseline is not None
    if not is_open or config["init_from"] or config.given.get("model_based"):
        return opened, []
    # A rollout's noise is so wide that a higher price on moves drowns the task's rewards.
    may_rise = not config.schema.learner.on_policy and source.env and playable(source, opened.probe)
    if may_rise and isinstance(interface.bounds, Bounds):
        alone = replace(source.usual(), reading=interface, workers=0)
        played = evaluate_baseline(alone, [0], STEPS, record=True, most_steps=STEPS)
        if played.lengths[0] > 1:
            spans = np.maximum(2 * interface.bounds.arrays[3], 1e-30)
            move = np.mean(list(travel(played.traces).values()) / spans) / (played.lengths[0] - 1)
            chosen = round(max(PRICE / max(float(move), PRICE / MOST), LEAST), 1)
            config = config.changed(SetBy.IMPLIED, smoothness=chosen)
    notice = (
        f"With this baseline, smoothness is {config['smoothness']:g}. "
        "The policy sees its last action, so it has a state."
    )
    return opened._replace(config=config), [notice]
