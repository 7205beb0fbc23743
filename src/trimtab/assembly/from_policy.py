"""Takes settings and an actor's weights from a policy file, for a run or an evaluation."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.observation_statistics import ObservationStatistics
from trimtab.config.auto import as_learner
from trimtab.config.request import Config, SetBy
from trimtab.core.errors import UsageError
from trimtab.core.files import reading
from trimtab.core.stored import typed
from trimtab.core.types import Tree, Weights
from trimtab.envs.batched import FOR_CRITICS
from trimtab.nets.layers import Activation, Dense, LayerNorm, Standardize
from trimtab.policy.file import load_policy, needs_candidates
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import EXTREMES, TrainedRanges
from trimtab.policy.stages import STAGES
from trimtab.spaces.interface import Interface
from trimtab.store.trees import fill, flatten

SETTLED_BLOCKS, IMPORTED_BLOCKS = 1_000, 1_000_000
"""How much the file's statistics count against new observations.

An imported policy's hardly move, as they also stand for parts that were never standardized.
"""


def task_settings(interface: Interface, about: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under which a policy sees an environment as it did in training."""
    first = interface.each[0]
    settings: dict[str, Any] = {"stack": first.stack, "action_repeat": first.action_repeat}
    for camera in (field.camera for field in first.fields if field.camera):
        settings |= {"pixels.size": camera.size, "pixels.crop": camera.crop}
        settings["pixels.grey"] = camera.grey
    if any(field.is_under(group) for field in first.fields for group in FOR_CRITICS):
        settings["privileged"] = None
    for stage in (*STAGES, *first.stages) if first.stages else ():  # What it lacks is off.
        own = (each.name for each in dataclasses.fields(stage) if "rules" in each.metadata)
        settings |= {name: getattr(stage, name) for name in own}
    return settings | {"smoothness": about.get("smoothness", 0.0)}


def aims_in(path: Path) -> dict[str, Any]:
    """Return the `follow` and `limits` that a policy's inputs can show, by their usual names."""
    policy = None if needs_candidates(path, best=False) else load_policy(path)
    if not isinstance(policy, Policy):
        return {}
    about, unnamed = policy.about, TrainedRanges(policy.interface, {}).inputs

    def usual(name: Any) -> Any:
        found = policy.ranges.find(name) if isinstance(name, str) else None
        return unnamed[policy.ranges.inputs.index(found)].name if found else None

    pairs = [
        (usual(x), usual(to) if isinstance(to, str) else to) for x, to in about.get("follow", ())
    ]
    limits = [f"{usual(x)} {sign} {to!r}" for x, sign, to in about.get("limits", ()) if usual(x)]
    follow = {name: to for name, to in pairs if None not in (name, to)}
    return {"follow": follow, "limits": limits, "integral_time": about.get("integral_time")}


def with_actor_of(path: Path, config: Config) -> Config:
    """Take the learner and the actor's shape from the file, unless they are set."""
    policy = _lone_policy(path)
    algorithm = policy.about["algorithm"]
    # An imported PPO may end in a tanh, as only the off-policy actors do here.
    is_squashed = algorithm == "ppo" and policy.actor[-1] == Activation("tanh")
    config = as_learner(config, "sac" if is_squashed else algorithm)
    widths = [layer.width for layer in policy.actor if isinstance(layer, Dense)]
    kinds = [layer.kind for layer in policy.actor[:-1] if isinstance(layer, Activation)]
    limits = [layer.limit for layer in policy.preprocessor if isinstance(layer, Standardize)]
    settings = task_settings(policy.interface, policy.about) | {
        "actor.hidden": tuple(widths[:-1]),
        "actor.layer_norm": any(isinstance(layer, LayerNorm) for layer in policy.actor),
        "normalize_observations": bool(limits),
    }
    settings |= {"actor.activation": kinds[0]} if kinds else {}
    settings |= {"observation_clip": limits[0]} if limits else {}
    settings |= _after_import(path, policy.about, config) if "imported" in policy.about else {}
    if focus := policy.focus:
        settings |= {"focus.scale": focus.scale, "focus.on": focus.on}
    known = {name: value for name, value in settings.items() if name in config.schema.entries}
    return config.under(SetBy.IMPLIED, known)


def _after_import(path: Path, about: dict[str, Any], config: Config) -> dict[str, Any]:
    """Keep an imported policy's objective, and spare it the steps that suit a fresh actor."""
    with reading(path):
        if not about["imported"].get("trainable", True):
            raise UsageError(
                f"{path} cannot be trained further, as norm_obs_keys left out a part of its "
                "observation that has very wide bounds, or none."
            )
        settings = {"discount": typed(float, about["discount"]), "actor.learning_rate": 1e-4}
    if config.schema.learner.on_policy or config["preset"].lower() != "fast":
        return settings
    # Without these, DDPG's critic is still far off when the actor begins to follow it.
    return settings | {"tau": 0.06, "critic.layer_norm": True, "saturation_penalty": 0.0}


def require_same_actor(path: Path, layers: tuple[Any, ...], interface: Interface) -> None:
    """Refuse a file whose layers, from raw observation to action, are not these."""
    policy = _lone_policy(path)
    policy.interface.require_same_spaces(interface.public, str(path), "this environment")

    def shown(layer: Any) -> str:
        return f"Dense {layer.width}" if isinstance(layer, Dense) else str(layer)

    theirs, ours = (", ".join(map(shown, each)) for each in (policy.layers, layers))
    if theirs != ours:
        raise UsageError(
            f"init_from needs the actor of {path}, which {policy.about['algorithm']} trained. "
            f"Its layers are {theirs}, and this run's {ours}."
        )


def with_weights_in(path: Path, state: AgentState) -> AgentState:
    """Give a fresh state the file's actor, statistics and encoder. Critics stay fresh."""
    weights = (policy := _lone_policy(path)).weights
    state = state._replace(
        learner=_filled(state.learner, weights), encoder=_filled(state.encoder, weights)
    )
    if "observation.mean" not in weights:
        return state
    mean, scale = weights["observation.mean"], weights["observation.scale"]
    if mean.shape != state.moments.mean.shape:
        raise UsageError("With privileged observations, init_from needs a run folder.")
    variance = np.divide(1, scale, np.zeros_like(scale), where=scale > 0) ** 2
    blocks = IMPORTED_BLOCKS if "imported" in policy.about else SETTLED_BLOCKS
    moments = ObservationStatistics.of_moments(blocks, mean, variance)
    if weights.keys() >= set(EXTREMES):  # A file of format 1 has none.
        moments = moments._replace(extremes=np.stack([weights[name] for name in EXTREMES]))
    return state._replace(moments=moments)


def _filled(tree: Tree, weights: Weights) -> Tree:
    """Put the file's weights into each network that has all their names, so into targets too."""
    arrays, networks = flatten(tree), defaultdict[str, Weights](dict)
    for key, array in arrays.items():
        place, _, name = key.rpartition("/")
        is_weight = not {"optimizer", "mu", "nu"} & set(place.split("/"))
        if is_weight and name in weights and weights[name].shape == array.shape:
            networks[place][key] = weights[name]
    most = max(map(len, networks.values()), default=0)  # A critic has only some of the names.
    for own in networks.values():
        arrays |= own if len(own) == most else {}
    return fill(tree, arrays)


def _lone_policy(path: Path) -> Policy:
    policy = load_policy(path)
    if not isinstance(policy, Policy) or policy.chooser:
        raise UsageError("For a team or for Wolpertinger, init_from needs a run folder.")
    return policy
