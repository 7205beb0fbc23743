"""Finds a control task's setpoints, and refuses limits on signals that do not exist."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from trimtab.config.request import Config
from trimtab.core.errors import EpisodeFailure, UsageError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.setpoints import among, find_setpoints
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.source import Source
from trimtab.spaces.signals import Signal, Signals
from trimtab.store.datasets.recordings import Recording
from trimtab.store.folder import RunFolder

TRIAL_STEPS, LOGGED_STEPS, MOST_SEARCHED = 10, 5_000, 100


def unforeseen_setpoints(
    config: Config, probe: Simulators, logged: Sequence[Recording], folder: Path | None
) -> list[Signal]:
    """Find setpoints by playing, or offline in `logged`. A continued run keeps those it had."""
    description, source = probe.description, config.build(Source)
    interface = description.interface
    if config.learns_between_episodes:  # Its models find them.
        return []
    if not interface.added or source.anticipate or config.schema.learner.on_policy:
        return []
    if interface.layout.numbers - interface.added > MOST_SEARCHED:
        return []
    observed = Signals(interface, description.observation_names).observed
    signals = [signal for signal in observed if not signal.choices]
    if folder and (kept := RunFolder(folder).record().get("setpoints")) is not None:
        return [signal for signal in signals if signal.column in kept]
    stated = None
    if not folder:  # A run that has no record of them began with the plain search.
        targets = [to for _, to in description.follows if isinstance(to, Signal)]
        stated = [to.column for to in targets if not to.in_info] if description.follows else None
        # An instance may be a real plant. Learning from all of its steps is right in any case.
        if stated == [] or (source.is_instance and not logged):
            return []
    if not logged:
        return find_setpoints(probe, signals, min(config["horizon"] // 20, 1_000), stated)
    enough = np.searchsorted(np.cumsum([len(each.rewards) for each in logged]), LOGGED_STEPS)
    parts = [each.part(0, LOGGED_STEPS) for each in logged[: int(enough) + 1]]
    columns, origins = [s.column for s in signals], np.array([s.origin for s in signals])
    values = [each.frames[:, columns] + origins for each in parts]
    before, after = (np.concatenate([v[at] for v in values]) for at in (np.s_[:-1], np.s_[1:]))
    return among(signals, before, after, np.concatenate([each.rewards for each in parts]), stated)


def integral_notices(config: Config, description: Description) -> list[str]:
    """Name the errors of `follow` that the policy cannot compute, and so cannot integrate."""
    hidden = description.interface.layout.privileged
    signals = (x for pair in description.follows for x in pair if isinstance(x, Signal))
    unseen = [x for x in signals if not x.sensor and (x.in_info or x.column < hidden)]
    text = "The policy does not observe {}, so it has no integral action on that."
    return [text.format(x.name) for x in unseen if config["integral_time"]]


def require_signals(simulators: Simulators) -> None:
    """Refuse a name that `info` never has, since a limit on it would always seem to be kept."""
    description = simulators.description
    used = [limit.signal for limit in description.limits]
    used += [each for pair in description.follows for each in pair if isinstance(each, Signal)]
    if not (used := [signal for signal in used if signal.in_info]):
        return
    trials = Trials(simulators, math.inf)
    with suppress(EpisodeFailure):
        info = trials.play(0, trials.constant(0), 1).info
        if np.isnan(info[:, [signal.column for signal in used]]).any():
            info = trials.play(0, trials.constant(0), TRIAL_STEPS).info
        for signal in used:
            if np.isnan(info[:, signal.column]).all():
                observed = Signals(description.interface, description.observation_names).observed
                raise UsageError(
                    f"{signal.name.removeprefix('info.')} is no number in the info that step() "
                    f"returns, and the observation has {', '.join(s.name for s in observed[:20])}. "
                    "If it is there only at times, have step() always return it. "
                    "To bound an action, set action_low or action_high."
                )
