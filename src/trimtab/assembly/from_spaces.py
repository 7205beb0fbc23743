"""Sets up a `trimtab.Agent`, which has spaces and no environment."""

import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trimtab.assembly.datasets import Reader
from trimtab.assembly.environment import check_job, with_inputs
from trimtab.assembly.modeling import check_for_model
from trimtab.assembly.setup import Setup, assemble
from trimtab.config import validate
from trimtab.config.auto import wants_a_model, with_freedom, with_learner
from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import job_of, resolve
from trimtab.config.stored import continuing
from trimtab.config.trust import code_in, remember, trusted_config
from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, Reference
from trimtab.envs.goals import GoalTask
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.policy.file import stored_about
from trimtab.spaces.interface import Interface
from trimtab.store.folder import RunFolder


def describe(
    algorithm: Reference,
    observed: Any,
    acted: Any,
    settings: dict[str, Any],
    has_mask: bool = False,
) -> tuple[Config, Interface]:
    """Resolve a new agent's settings, and find its interface from the spaces."""
    asked = Config.gather(None, {"algorithm": algorithm, **settings})
    remember(code_in(asked))
    refused = [name for name in asked.given if Needs.SIMULATOR in asked.schema.entry(name).needs]
    for name in refused + ["out"] * bool(asked.out):
        raise UsageError(f"{name} does not apply to an Agent, as the loop is yours.")
    asked, wiring = with_inputs(asked.under(SetBy.IMPLIED, {"envs": 1}), None)
    if start := wiring["reading"]:
        asked = asked.under(SetBy.IMPLIED, _kept_from(Path(asked["init_from"]), start))

    def interface(config: Config) -> Interface:
        info = {"action_mask": [1]} if has_mask else {}
        return config.build(Source, **wiring).interface(observed, acted, info=info)

    first = Description(interface(asked), None, None, ())
    if has_mask and not first.interface.mask:
        raise UsageError("action_mask needs actions with a discrete part.")
    asked = with_learner(asked, first, device_loop=False)
    asked = asked.changed(model_based=True) if wants_a_model(asked, first.interface) else asked
    if asked.learns_between_episodes:
        config = with_freedom(asked, job_of(asked, first, device_loop=False), first, True)
    else:
        if not asked.schema.learner.on_policy:  # So `learn` uses every row, and `act` new weights.
            asked = asked.under(SetBy.IMPLIED, {"block": 1, "overlap": False})
        config = resolve(asked, job_of(asked, first, device_loop=False))
        if config["baseline"] is not None and not config["residual"]:
            text = "Without residual or model_based, an Agent never calls the baseline."
            warnings.warn(f"{text} Only evaluations use it.", stacklevel=3)
    for warning in validate.warnings_about(asked, config):
        warnings.warn(warning, stacklevel=3)
    return config, interface(config)


def stored(folder: Path, settings: dict[str, Any], trust: bool) -> Config:
    """Return a saved agent's settings, with those that the user gives again."""
    config = trusted_config(folder, settings, trust)
    config = config.under(SetBy.DEFAULT, config.schema.defaults())
    return continuing(config, RunFolder(folder).config(), folder, resuming=True)


def goal_task(config: Config, interface: Interface, functions: dict[str, Any]) -> GoalTask | None:
    """Return what judges goals by the user's functions, if the agent learns by hindsight."""
    if config.given.get("hindsight.kind", "none") == "none":
        for name in functions:
            raise UsageError(f'{name} is for hindsight. Add hindsight={{"kind": "future"}}.')
        return None
    shapes = {field.path[0]: np.zeros(field.shape) for field in interface.fields if field.path}
    return GoalTask(SimpleNamespace(observation_space=shapes, **functions), interface)


def build(
    config: Config,
    interface: Interface,
    folder: Path | None,
    space: Any,
    task: GoalTask | None = None,
) -> tuple[Description, Setup]:
    """Check the settings, look up the signals that limits name, and build the agent."""
    check_job(config, interface)
    check_for_model(config, interface)
    plain = Description(interface, config["max_episode_steps"], None, (), observation_space=space)
    description = config.build(Source).with_signals(plain, None)
    spec = replace(interface.spec(), info=len(description.info_keys))
    return description, assemble(config, description, spec, Reader(config, folder), task=task)


def _kept_from(path: Path, start: Interface) -> dict[str, Any]:
    """Return the smoothness and names that an agent takes over from `init_from`."""
    about = stored_about(path)
    # A policy lacks the names of privileged numbers.
    names = ["smoothness", "action_names"] + ["observation_names"] * (not start.layout.privileged)
    return {k: tuple(v) if isinstance(v, list) else v for k, v in about.items() if k in names}
