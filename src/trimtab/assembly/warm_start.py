"""Starts a new run from the networks of another."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.agent.team import AnyAgent
from trimtab.assembly import from_policy
from trimtab.assembly.datasets import own_copy
from trimtab.config.auto import as_learner
from trimtab.config.request import Config, SetBy
from trimtab.config.stored import read_stored
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.envs.source import Source
from trimtab.learners.presets import ONLINE_AFTER_OFFLINE
from trimtab.policy.file import LATEST, is_whole, stored_interface
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.choices import chosen_in
from trimtab.store.folder import CONFIG, RunFolder
from trimtab.store.trees import fill, flatten

MOST_REWARD_BLOCKS = 200
"""How settled the reward statistics are taken to be. The new task's rewards may differ."""
_OPTIONAL = r"/change\.|^agent/learner/(\d+/)?\w+$"
"""Arrays that the other run may lack: a critic's head for predictions, and figures for the log."""


def with_networks_of(run: Path, config: Config) -> Config:
    """Take networks and units from the other run, unless they are set. Never take code."""
    is_open = not config.complete and "follow" not in config.given
    if is_open and (run.is_file() or is_whole(run / LATEST)):
        aims = from_policy.aims_in(run)  # Or the new policy would lose its integral action.
        kept = {name: aims[name] for name in ("follow", "integral_time") if aims.get("follow")}
        config = config.under(SetBy.IMPLIED, kept)
    if run.is_file() and not config.complete:
        return from_policy.with_actor_of(run, config)
    stored = RunFolder(run).stored_config() if (run / CONFIG).is_file() else None
    if config.complete or not stored:
        return config
    config = as_learner(config, stored["algorithm"])
    if _short(stored["algorithm"]) != _short(config.algorithm):
        return config
    theirs, entries = read_stored(config, stored) | chosen_in(run), config.schema.entries
    names = [
        name for name in (*_shaping(config, theirs), *chosen_in(run)) if not entries[name].is_code
    ]
    config = config.under(SetBy.STORED, {name: theirs[name] for name in names})
    if theirs["smoothness"] and not config.build(Source).control_settings:
        # It alone gave the other run's networks the last action as an input.
        config = config.under(SetBy.STORED, {"smoothness": theirs["smoothness"]})
    if not theirs.get("offline") or config["offline"] or not own_copy(run).exists():
        return config
    # With its data gone and its actor free at once, the policy would first get worse.
    kept = {"demonstrations.load": (str(own_copy(run)),), "imitation": theirs["imitation"]}
    return config.under(SetBy.IMPLIED, kept | ONLINE_AFTER_OFFLINE)


def require_same_networks(config: Config, run: Path, agent: AnyAgent, interface: Interface) -> None:
    if run.is_file():
        layers = agent.from_raw(agent.learner.policy) if isinstance(agent, ActorLearner) else ()
        from_policy.require_same_actor(run, layers, interface)
        return
    if not Checkpoint(run / "checkpoint").exists():
        hint = "".join(f" Name one seed, such as {s}." for s in sorted(run.glob("seed-*"))[:1])
        raise UsageError(
            f"init_from should be a run folder with a checkpoint, or a policy, not {run}.{hint}"
        )
    stored_interface(run).require_same_spaces(interface.public, str(run), "this environment")
    stored = RunFolder(run).config()
    pairs = {"algorithm": (stored["algorithm"], config.algorithm)}
    if _short(stored["algorithm"]) == _short(config.algorithm):
        theirs = read_stored(config, stored) | chosen_in(run)
        pairs |= {name: (theirs[name], config[name]) for name in _shaping(config, theirs)}
    for name, (there, here) in pairs.items():
        if _short(there) != _short(here):
            raise UsageError(
                f"init_from needs the same algorithm and networks as {run}, "
                f"but {name} is {_short(there)} there and {_short(here)} here."
            )


def with_weights_of(run: Path, state: AgentState, envs: int) -> AgentState:
    """Give a fresh state another run's networks and statistics, but not its optimizers."""
    if run.is_file():
        return from_policy.with_weights_in(run, state)
    own = {name: getattr(state, name) for name in ("learner", "moments", "rewards", "encoder")}
    arrays = Checkpoint(run / "checkpoint").load()[0]
    # An offline run had nothing to explore, so the fields that a learner explores by start afresh.
    idle = getattr(state.learner, "exploring", ()) if RunFolder(run).config().get("offline") else ()
    for name, array in flatten(own, "agent/").items():
        if {"optimizer", *idle} & set(name.split("/")):
            arrays[name] = array
        elif name.startswith("agent/rewards/") and name.endswith("/blocks") and name in arrays:
            arrays[name] = np.minimum(arrays[name], np.uint32(MOST_REWARD_BLOCKS))
        elif array.shape == (envs,) != arrays.get(name, array).shape:  # One for each environment.
            arrays[name] = array
        elif re.search(_OPTIONAL, name):
            arrays.setdefault(name, array)
    try:
        return state._replace(**fill(own, arrays, "agent/"))
    except UsageError as error:
        raise UsageError(f"init_from needs the same networks as {run}, but {error}.") from None


def _shaping(config: Config, theirs: dict[str, Any]) -> list[str]:
    """List the settings that decide what the weights mean. A range places a critic's atoms."""
    names = [name for name, entry in config.schema.entries.items() if entry.rules.shapes_weights]
    return names + ["critic.value_range"] * bool(theirs.get("critic.atoms"))


def _short(value: Any) -> Any:
    """Reduce a reference to code to its name alone, as its file may have moved."""
    is_code = isinstance(value, str) or callable(value)
    return references.name_of(value).rpartition(":")[2] if is_code else value
