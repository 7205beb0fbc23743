"""Starting a new run from another's networks."""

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
from trimtab.learners.presets import ONLINE_AFTER_OFFLINE
from trimtab.policy.file import stored_interface
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.folder import CONFIG, RunFolder
from trimtab.store.trees import fill, flatten

MOST_REWARD_BLOCKS = 200
"""How settled the reward statistics are taken to be. The new task's rewards may differ."""


def with_networks_of(run: Path, config: Config) -> Config:
    """Unless they are set, networks and units are the other run's, whatever today's defaults are.

    Code is never taken from the folder.
    """
    if run.is_file() and not config.complete:
        return from_policy.with_actor_of(run, config)
    stored = RunFolder(run).stored_config() if (run / CONFIG).is_file() else None
    if config.complete or not stored:
        return config
    config = as_learner(config, stored["algorithm"])
    if _short(stored["algorithm"]) != _short(config.algorithm):
        return config
    theirs, entries = read_stored(config, stored), config.schema.entries.items()
    names = [name for name, entry in entries if entry.rules.shapes_weights and not entry.is_code]
    names += ["critic.value_range"] * bool(theirs.get("critic.atoms"))
    config = config.under(SetBy.STORED, {name: theirs[name] for name in names})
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
        theirs = read_stored(config, stored)
        entries = config.schema.entries.items()
        pairs |= {k: (theirs[k], config[k]) for k, entry in entries if entry.rules.shapes_weights}
        if config.given.get("critic.atoms"):  # It says what value each atom stands for.
            pairs["value_range"] = theirs["critic.value_range"], config["critic.value_range"]
    for name, (there, here) in pairs.items():
        if _short(there) != _short(here):
            raise UsageError(
                f"init_from needs the same algorithm and networks as {run}, "
                f"but {name} is {_short(there)} there and {_short(here)} here."
            )


def with_weights_of(run: Path, state: AgentState, envs: int) -> AgentState:
    """The fresh state with another run's networks and statistics, but its own optimizers."""
    if run.is_file():
        return from_policy.with_weights_in(run, state)
    own = {name: getattr(state, name) for name in ("learner", "moments", "rewards", "encoder")}
    arrays = Checkpoint(run / "checkpoint").load()[0]
    was_offline = RunFolder(run).config().get("offline")
    for name, array in flatten(own, "agent/").items():
        # An offline run had nothing to explore.
        if "/optimizer/" in name or (was_offline and "/log_temperature/" in name):
            arrays[name] = array
        elif name.startswith("agent/rewards/") and name.endswith("/blocks") and name in arrays:
            arrays[name] = np.minimum(arrays[name], np.uint32(MOST_REWARD_BLOCKS))
        elif array.shape == (envs,) != arrays.get(name, array).shape:  # One for each environment.
            arrays[name] = array
        elif "/change." in name or name.endswith("/actor_metrics"):  # It may have had no use.
            arrays.setdefault(name, array)
    try:
        return state._replace(**fill(own, arrays, "agent/"))
    except UsageError as error:
        raise UsageError(f"init_from needs the same networks as {run}, but {error}.") from None


def _short(value: Any) -> Any:
    """Code counts by its name alone, as its file may have moved."""
    is_code = isinstance(value, str) or callable(value)
    return references.name_of(value).rpartition(":")[2] if is_code else value
