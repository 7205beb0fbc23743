"""`trimtab.import_sb3`: from a model's zip to a policy file that fits an environment."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.config.schema import settings_of
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.files import reading, require_free
from trimtab.envs.pixels import Pixels
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.envs.spaces import UNBOUNDED, action_set, declared_range, observation_fields
from trimtab.envs.wrappers import learns_statistics
from trimtab.policy.file import load_policy, save_policy
from trimtab.policy.loaded import Policy
from trimtab.policy.validate import check_interface, check_policy, require
from trimtab.sb3.actor import algorithm_of, rebuilt
from trimtab.sb3.archive import Archive, as_space
from trimtab.sb3.inputs import Inputs
from trimtab.sb3.normalization import Normalization, normalization_of
from trimtab.sb3.pickles import as_array
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface

PathLike = str | os.PathLike[str]
MOST_SHRINKING = 1_000
"""A fresh critic could not learn from an input that is shrunk by more."""
_AS_TRAINED = "Give --env as it was in training, inside any wrappers."


def import_sb3(
    model: PathLike,
    out: PathLike,
    *,
    env: Reference,
    env_kwargs: dict[str, Any] | None = None,
    vecnormalize: PathLike | None = None,
    accept_changed_env: bool = False,
    force: bool = False,
) -> Policy:
    """Write a model of Stable-Baselines3 as a policy file for `env`, and return the policy.

    `vecnormalize` is the file of its statistics, or "none" to do without.
    """
    path, out = Path(model).expanduser(), Path(out).expanduser()
    if out.suffix.lower() != ".safetensors" or out.is_dir():
        raise UsageError(f"The policy's file should end in .safetensors, got {out}.")
    if not force:
        require_free(out, ", or pass --force")
    zoo = _zoo_folder(path if path.is_dir() else path.parent)
    if zoo and path.is_dir():
        path /= f"{zoo.name}.zip"
    if zoo and vecnormalize is None and (zoo / "vecnormalize.pkl").is_file():
        vecnormalize = zoo / "vecnormalize.pkl"
    with reading(path):
        policy, observed = _converted(Archive.read(path), vecnormalize)
    source = settings_of(Source, {"env": env, "env_kwargs": env_kwargs or {}, "loop": "host"})
    description = _fitting(source, policy.interface, observed, accept_changed_env)
    if zoo and not description.wrappers and b"env_wrapper" in (zoo / "config.yml").read_bytes():
        text = f"{zoo / 'config.yml'} has an env_wrapper, but the environment has none."
        warnings.warn(f"{text} {_AS_TRAINED}", stacklevel=2)
    wrappers = {"wrappers": description.wrappers} if description.wrappers else {}
    save_policy(out, policy, **wrappers, **description.stated.as_about())
    return load_policy(out)


def _zoo_folder(run: Path) -> Path | None:
    """Find the folder ENV of settings and statistics, if this is a run ENV_1 of RL Zoo."""
    for folder in (file.parent for file in run.glob("*/config.yml")):
        is_named = run.resolve().name.startswith(f"{folder.name}_")
        if is_named or (run / f"{folder.name}.zip").is_file():
            return folder
    return None


def _converted(archive: Archive, vecnormalize: PathLike | None) -> tuple[Policy, Any]:
    """Return the model's policy and its observation space."""
    algorithm = algorithm_of(archive)
    observed, acted = (as_space(archive[f"{kind}_space"]) for kind in ("observation", "action"))
    actions = action_set(acted, None, None, None)
    if isinstance(actions, Bounds) and actions.is_whole:
        raise UsageError(f"The model's actions are {acted}, which SB3 does not round.")
    interface = Interface(observation_fields(observed, Pixels(layout="flat"), ()), actions)
    check_interface(interface)
    found, file = Normalization(), Path(vecnormalize).expanduser() if vecnormalize else None
    if vecnormalize != "none":
        found, doubt = normalization_of(archive, observed, file, algorithm == "ppo")
        if doubt:
            warnings.warn(doubt, stacklevel=3)
    inputs = Inputs.of(interface.fields, observed, found)
    layers, weights = rebuilt(archive, algorithm, interface, inputs)
    weights = {name: array.astype(np.float32) for name, array in (weights | inputs.weights).items()}
    require(all(np.isfinite(x).all() for x in weights.values()), "its weights are not all finite")
    origin: dict[str, Any] = {"library": f"Stable-Baselines3 {archive.version}"}
    origin |= {"vecnormalize": file.name} if file and found.means else {}
    origin |= {"trainable": False} if inputs.factor.max() > MOST_SHRINKING else {}
    if (episodes := archive["ep_info_buffer"]) is not None and episodes.listed:
        origin["return"] = float(np.mean([as_array(each["r"]) for each in episodes.listed[-10:]]))
    about = {"algorithm": algorithm, "step": int(as_array(archive["num_timesteps"]))}
    about |= {"discount": float(as_array(archive["gamma"])), "imported": origin}
    interface = replace(interface, fields=inputs.fields)
    check_policy(policy := Policy(interface, (*inputs.layers, *layers), weights, about))
    return policy, observed


def _fitting(source: Source, interface: Interface, observed: Any, accepts: bool) -> Description:
    """Describe the environment, and refuse one that is not as the model knew it."""
    source = replace(source, reading=interface)
    with source.single() as env:
        description = source.describe(env)
        if learns_statistics(env):
            raise UsageError("The statistics of NormalizeObservation are in no file of the model.")
    try:
        interface.require_same_spaces(description.interface, "The model", "the environment")
    except UsageError as error:
        raise UsageError(f"{error} {_AS_TRAINED}") from None
    both = observed, description.observation_space
    ends = [declared_range(each, interface.fields).clip(-UNBOUNDED, UNBOUNDED) for each in both]
    if not (accepts or np.allclose(ends[0], ends[1], 1e-5, 0)):
        raise UsageError(
            f"The model's observations are {both[0]}, but the environment's are {both[1]}. "
            f"{_AS_TRAINED} If only the bounds have changed, pass --accept-changed-env."
        )
    return description
