"""The figures of one run that come from its policy, its critic and its replay."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.protocols import forward
from trimtab.policy.file import LATEST, load_policy, stored_about, stored_interface
from trimtab.policy.loaded import Policy
from trimtab.report.drawing import Plot, panels, shortened
from trimtab.report.rollouts import EPISODES, Rollouts, replay_states, roll_out
from trimtab.spaces.interface import Interface
from trimtab.spaces.mixed import Mixed
from trimtab.store.folder import RunFolder
from trimtab.training.api import Run

MOST_PANELS, MAP_SIDE = 24, 60


def from_checkpoint(
    folder: Path, dimensions: Sequence[int] | None, play: bool, trust: bool
) -> Iterator[Plot]:
    """Draw the plots, with a map over `dimensions`. With `play`, run the environment too."""
    if not (folder / LATEST).exists():
        yield Plot("policy", "The policy", "The run has saved no checkpoint yet.")
        return
    interface = stored_interface(folder)
    if interface.team:
        yield Plot("policy", "The policy", "Values, states and maps are drawn for one agent only.")
        return
    names = _names(interface, stored_about(folder))
    if dimensions and (len(set(dimensions)) < 2 or not set(dimensions) <= set(range(len(names)))):
        raise UsageError(f"--map takes two different numbers below {len(names)}, got {dimensions}.")
    fresh, title = None, "Predicted value against real return"
    try:
        policy = Run(folder, trust=trust).policy() if play else load_policy(folder)
        assert isinstance(policy, Policy)
    except TrimtabError as error:
        yield Plot("policy", "The policy", f"It could not be loaded: {error}")
        return
    try:
        fresh = roll_out(folder, policy, trust) if play else None
    except TrimtabError as error:
        cause = RunFolder(folder).scrubbed(str(error))
        yield Plot("values", title, f"No episodes could be played: {cause}")
    if fresh:
        yield _values(fresh, title)
    states, source = replay_states(folder, interface), "in replay"
    if states is None and fresh:
        states, source = fresh.states, f"of {EPISODES} fresh episodes, as no replay is kept"
    if fresh:
        yield _saturation(policy, fresh.actions, f"in {EPISODES} fresh episodes")
    elif states is not None and not interface.layout.pictures:
        yield _saturation(policy, _unit_actions(policy, states), "on the states in replay")
    if states is not None and names:
        numbers = interface.layout.numbers
        newest = states[:, -numbers:] + interface.origins[:numbers]
        yield _states(newest[:, : len(names)], names, source)
        if not (interface.layout.pictures or interface.added):
            yield _map(policy, states, names, dimensions or range(min(len(names), 2)))


def _names(interface: Interface, about: Mapping[str, Any]) -> list[str]:
    fields = (field for field in interface.fields if not field.camera)
    names = [f"{field.name}[{index}]" for field in fields for index in range(field.size)]
    given = about.get("observation_names", ())
    return list(map(str, given)) if len(given) == len(names) else names


def _action_name(policy: Policy, index: int) -> str:
    names = policy.about.get("action_names", ())
    if not names and isinstance(bounds := policy.interface.bounds, Mixed):
        names = [
            part.name + f"[{n}]" * (part.bounds.size > 1)
            for part in bounds.parts
            for n in range(part.bounds.size)
        ]
    return shortened(names[index], 28) if index < len(names) else f"action[{index}]"


def _unit_actions(policy: Policy, states: np.ndarray) -> np.ndarray:
    """Return the network's outputs [N, A], which for Wolpertinger are the actor's points."""
    if policy.interface.mask:
        return policy.unit_actions(states.astype(np.float32)).clip(-1, 1)
    return forward(policy.layers, policy.weights, states.astype(np.float32)).clip(-1, 1)


def _in_box(policy: Policy, actions: np.ndarray) -> np.ndarray:
    """Replace the scores of each discrete choice by one number in [-1, 1]."""
    bounds = policy.interface.bounds
    return bounds.box.encode(bounds.values(actions)) if isinstance(bounds, Mixed) else actions


def _values(fresh: Rollouts, title: str) -> Plot:
    if not len(fresh.real):
        return Plot("values", title, "Episodes are cut too soon for the discount to show a return.")
    figure, (axes,) = panels(1, height=3.6)
    axes.scatter(fresh.real, fresh.predicted, s=10, alpha=0.6)
    ends = np.percentile([fresh.real, fresh.predicted], [0, 100])
    axes.plot(ends, ends, color="0.3", linewidth=1, label="a perfect prediction")
    axes.legend()
    axes.set(xlabel="discounted return that followed", ylabel="predicted")
    caption = (
        f"Steps of {EPISODES} fresh episodes. Points above the line are overestimates; the mean "
        f"error is {(fresh.predicted - fresh.real).mean():+,.3g}. After a time limit the critic's "
        "last value stands in. SAC's values include its entropy bonus, and PPO's its exploration. "
        "Early in training, values lag far behind returns."
    )
    return Plot("values", title, caption, figure)


def _saturation(policy: Policy, actions: np.ndarray, source: str) -> Plot:
    actions, bounds = _in_box(policy, actions), policy.interface.bounds
    figure, each = panels(min(actions.shape[1], MOST_PANELS), across=3, height=2.1)
    for index, axes in enumerate(each):
        axes.set(title=_action_name(policy, index), yticks=[])
        if isinstance(bounds, Mixed) and bounds.is_discrete[index]:
            edges = np.arange(bounds.box.low[index] - 0.5, bounds.box.high[index] + 1)
            axes.hist(bounds.box.decode(actions)[:, index], edges, histtype="stepfilled")
            axes.set(xlabel="option")
            axes.locator_params("x", integer=True, min_n_ticks=1)
            continue
        axes.hist(actions[:, index], 41, range=(-1, 1), histtype="stepfilled")
        axes.set(xlabel=f"{(abs(actions[:, index]) > 0.98).mean():.0%} at a bound")
        axes.set_xticks([-1, 0, 1], ["low", "middle", "high"])
    kind = "corrections to the baseline" if policy.is_residual else "actions"
    caption = f"Noise-free {kind} {source}. At a bound means within 1% of the range."
    return Plot("saturation", "Action saturation", caption, figure)


def _states(states: np.ndarray, names: list[str], source: str) -> Plot:
    figure, each = panels(min(len(names), MOST_PANELS), across=4, height=1.7)
    for index, axes in enumerate(each):
        axes.hist(states[:, index].astype(float), 40, histtype="stepfilled")
        axes.set(title=shortened(names[index], 28), yticks=[])
    some = f" The first {MOST_PANELS} of {len(names)} numbers." * (len(names) > MOST_PANELS)
    return Plot("states", "States", f"The observations {source}.{some}", figure)


def _map(policy: Policy, states: np.ndarray, names: list[str], dimensions: Sequence[int]) -> Plot:
    spans = [np.percentile(states[:, each], [0.5, 99.5]).tolist() for each in dimensions]
    lines = [np.linspace(lo - (lo == hi), hi + (lo == hi), MAP_SIDE) for lo, hi in spans]
    grid = np.tile(np.median(states, 0), (MAP_SIDE ** len(lines), 1))
    for dimension, values in zip(dimensions, np.meshgrid(*lines), strict=True):
        grid[:, dimension :: len(names)] = values.reshape(-1, 1)
    lines = [line + policy.interface.origins[n] for line, n in zip(lines, dimensions, strict=True)]
    box = policy.interface.bounds.box
    actions = box.decode(_in_box(policy, _unit_actions(policy, grid))).reshape(len(grid), -1)
    across, height = (3, 2.4) if box.size > 2 else (2, 3)
    figure, each = panels(min(box.size, 6), across, height)
    for index, axes in enumerate(each):
        axes.set(title=_action_name(policy, index), xlabel=shortened(names[dimensions[0]], 40))
        if len(lines) == 1:
            axes.plot(lines[0], actions[:, index])
            continue
        extent = [line[end] for line in lines for end in (0, -1)]
        colors = {"cmap": "viridis", "vmin": box.low[index], "vmax": box.high[index]}
        picture = actions[:, index].reshape(MAP_SIDE, MAP_SIDE)
        image = axes.imshow(picture, extent=extent, origin="lower", aspect="auto", **colors)
        figure.colorbar(image)
        axes.set_ylabel(shortened(names[dimensions[1]], 40))
        axes.grid(False)
    caption = "The action in the environment's units, with all other numbers at their medians."
    return Plot("map", "Map of the policy", f"{caption} --map chooses the dimensions.", figure)
