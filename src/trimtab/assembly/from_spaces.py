"""The set-up of a `trimtab.Agent`, which has spaces and no environment."""

import warnings
from pathlib import Path
from typing import Any

from trimtab.assembly.datasets import Reader
from trimtab.assembly.environment import check_job, with_inputs
from trimtab.assembly.setup import Setup, assemble
from trimtab.config import validate
from trimtab.config.auto import with_learner
from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import job_of, resolve
from trimtab.config.stored import continuing
from trimtab.config.trust import code_in, remember, trusted_config
from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, Reference
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.spaces.interface import Interface
from trimtab.store.folder import RunFolder


def describe(
    algorithm: Reference, observed: Any, acted: Any, settings: dict[str, Any]
) -> tuple[Config, Interface]:
    asked = Config.gather(None, {"algorithm": algorithm, **settings})
    remember(code_in(asked))
    refused = [name for name in asked.given if Needs.SIMULATOR in asked.schema.entry(name).needs]
    refused += asked.build(Source).control_settings
    for name in refused + ["out"] * bool(asked.out):
        raise UsageError(f"{name} does not apply to an Agent, as the loop is yours.")
    asked, wiring = with_inputs(asked.under(SetBy.IMPLIED, {"envs": 1}), None)
    first = Description(asked.build(Source, **wiring).interface(observed, acted), None, None, ())
    asked = with_learner(asked, first, device_loop=False)
    if not asked.schema.learner.on_policy:  # So `learn` uses every row, and `act` the new weights.
        asked = asked.under(SetBy.IMPLIED, {"block": 1, "overlap": False})
    config = resolve(asked, job_of(asked, first, device_loop=False))
    for warning in validate.warnings_about(asked, config):
        warnings.warn(warning, stacklevel=3)
    return config, config.build(Source, **wiring).interface(observed, acted)


def stored(folder: Path, settings: dict[str, Any], trust: bool) -> Config:
    config = trusted_config(folder, settings, trust)
    config = config.under(SetBy.DEFAULT, config.schema.defaults())
    return continuing(config, RunFolder(folder).config(), folder, resuming=True)


def build(config: Config, interface: Interface, folder: Path | None, space: Any) -> Setup:
    check_job(config, interface)
    description = Description(
        interface, config["max_episode_steps"], None, (), observation_space=space
    )
    return assemble(config, description, interface.spec(), Reader(config, folder))
