"""The settings and parts of a `trimtab.Agent`, which has spaces and no environment."""

import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.agent.agent import Agent
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.interface import Interface
from trimtab.core.types import Spec
from trimtab.envs.checks import faults
from trimtab.envs.simulators import Description
from trimtab.envs.source import Source
from trimtab.replay.buffer import Buffer
from trimtab.store.folder import RunFolder
from trimtab.training import experience, idle
from trimtab.training.action_sets import action_table
from trimtab.training.archive import stored_reading
from trimtab.training.companions import Watching
from trimtab.training.config import Config
from trimtab.training.experience import Experience
from trimtab.training.guest import use_compilation_cache
from trimtab.training.limits import require_fitting
from trimtab.training.preparation import choose_device, notices_of
from trimtab.training.settings import RunSettings
from trimtab.training.team_wiring import check_for_team
from trimtab.training.trust import code_in, remember, trusted_config
from trimtab.training.warm_start import require_same_networks, with_units_of
from trimtab.training.wiring import build_agent

_OF_A_RUN = ("preset", "steps", "horizon", "seed", "device", "init_from")
_OF_SPACES = (
    "stack",
    "privileged",
    "action_low",
    "action_high",
    "action_repeat",
    "max_episode_steps",
)
_OTHERS_NEEDING_ONE = ("pixels.render", "hindsight.kind", "actuator_noise", "overlap")


def describe(
    algorithm: Reference, observed: Any, acted: Any, settings: dict[str, Any]
) -> tuple[Config, Interface]:
    asked = Config.gather(None, {"algorithm": algorithm, **settings})
    remember(code_in(asked))
    for name in [*asked.given, *["out"] * bool(asked.out)]:
        part = name == "out" or asked.schema.entries[name].part in (RunSettings, Source, Watching)
        if (part and name not in _OF_A_RUN + _OF_SPACES) or name in _OTHERS_NEEDING_ONE:
            raise UsageError(f"{name} does not apply to an Agent, as the loop is yours.")
    asked = asked.changed(envs=1)
    # With blocks of one, `learn` uses every row and `act` the newest weights.
    if not asked.schema.learner.on_policy:
        asked = asked.changed(block=asked.given.get("block", 1), overlap=False)
    wiring: dict[str, Any] = {"action_table": action_table(asked, None)}
    if init_from := asked.run.init_from:
        wiring["reading"] = stored_reading(Path(init_from))
        asked = with_units_of(Path(init_from), asked)
    first = asked.build(Source, **wiring).interface(observed, acted)
    config = asked.resolved(asked.job(Description(first, None, None, ()), device_loop=False))
    interface = config.build(Source, **wiring).interface(observed, acted)
    if config.run.init_from is not None:
        require_same_networks(config, Path(config.run.init_from), interface)
    for warning in idle.warnings_about(asked, config):
        warnings.warn(warning, stacklevel=3)
    return config, interface


def stored(folder: Path, settings: dict[str, Any], trust: bool) -> Config:
    before = RunFolder(folder).config()
    config = trusted_config(folder, settings, trust)
    config = replace(config, given=config.schema.defaults() | config.given)
    return config.continuing(before, folder, may_shorten=True)


def build(
    config: Config, interface: Interface, folder: Path | None
) -> tuple[Agent, Experience, Any]:
    """The agent, the episodes that it is given, and its device."""
    idle.check_observations(config, interface)
    check_for_team(config, interface)
    require_fitting(config, interface)
    notices = [f"Warning: {text}" for text in [use_compilation_cache()] if text]
    given = experience.gather(config, interface, folder)
    description = Description(interface, config.given["max_episode_steps"], None, ())
    spec = Spec(interface.observation_size, interface.action_size)
    agent = build_agent(config, spec, description, notices, given)
    # `steps` spans the schedules, but the user may go on for longer.
    if isinstance(agent.replay, Buffer):
        agent = replace(agent, replay=replace(agent.replay, steps=None))
    device = choose_device(config, agent)[0]
    notices += notices_of(config, interface, given, device)
    notices += [f"Warning: {f}" for f in faults.in_bounds(interface) if f.name != "discrete"]
    for notice in notices:
        text, _, warning = notice.partition("Warning: ")
        print(text, file=sys.stderr, end="\n" * bool(text))
        if warning:
            warnings.warn(warning, stacklevel=4)
    return agent, given, device
