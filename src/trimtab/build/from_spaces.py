"""The settings and parts of a `trimtab.Agent`, which has spaces and no environment."""

import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.agent.actor_learner import ActorLearner
from trimtab.build import datasets
from trimtab.build.action_search import action_table
from trimtab.build.agent import build_agent
from trimtab.build.datasets import Experience
from trimtab.build.host_state import use_compilation_cache
from trimtab.build.limits import require_fitting
from trimtab.build.multi_agent import check_for_team
from trimtab.build.setup import choose_device, notices_of
from trimtab.build.warm_start import require_same_networks, with_units_of
from trimtab.config import validate
from trimtab.config.request import Config
from trimtab.config.settings import RunSettings, Watching
from trimtab.config.trust import code_in, remember, trusted_config
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.types import Spec
from trimtab.envs.checks import faults
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.replay.buffer import Buffer
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import stored_reading
from trimtab.store.folder import RunFolder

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
    for warning in validate.warnings_about(asked, config):
        warnings.warn(warning, stacklevel=3)
    return config, interface


def stored(folder: Path, settings: dict[str, Any], trust: bool) -> Config:
    before = RunFolder(folder).config()
    config = trusted_config(folder, settings, trust)
    config = replace(config, given=config.schema.defaults() | config.given)
    return config.continuing(before, folder, may_shorten=True)


def build(
    config: Config, interface: Interface, folder: Path | None
) -> tuple[ActorLearner, Experience, Any]:
    """The agent, the episodes that it is given, and its device."""
    validate.check_observations(config, interface)
    check_for_team(config, interface)
    require_fitting(config, interface)
    notices = [f"Warning: {text}" for text in [use_compilation_cache()] if text]
    given = datasets.gather(config, interface, folder)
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
