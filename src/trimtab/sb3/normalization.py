"""Finds and reads a model's VecNormalize, and tells whether the model needs one."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import UsageError
from trimtab.core.files import reading
from trimtab.envs.spaces import UNBOUNDED, Keys
from trimtab.policy.validate import require
from trimtab.sb3 import pickles
from trimtab.sb3.archive import MOST_BYTES, Archive, as_space
from trimtab.sb3.pickles import as_array, name_of

DRIFT = 0.25
"""The deviations by which statistics may have moved between saving the model and saving them."""
Arrays = dict[Keys, np.ndarray]
"""The flat parts of an observation, by path."""


@dataclass(frozen=True)
class Normalization:
    """The statistics of the parts that are normalized. Other parts pass as they are."""

    means: Arrays = field(default_factory=dict)
    scales: Arrays = field(default_factory=dict)
    limit: float = UNBOUNDED

    @classmethod
    def read(cls, path: Path, observed: spaces.Space[Any]) -> "Normalization":
        with reading(path):
            require(path.stat().st_size <= MOST_BYTES, f"it has over {MOST_BYTES:,} bytes")
            saved = pickles.read(path.read_bytes())
            if name_of(saved) != "stable_baselines3.common.vec_env.vec_normalize.VecNormalize":
                raise UsageError(f"{path} is not a file that VecNormalize.save wrote.")
            if not (state := saved.state)["norm_obs"]:
                return cls()
            theirs = as_space(state["observation_space"])
            shapes = [{k: v.shape for k, v in parts(each).items()} for each in (theirs, observed)]
            if shapes[0] != shapes[1]:
                raise UsageError(f"{path} is for {theirs}, but the model takes {observed}.")
            moments: dict[Keys, Any] = {(): state["obs_rms"]}
            if isinstance(observed, spaces.Dict):
                keys = state.get("norm_obs_keys", observed.spaces)
                moments = {(key,): state["obs_rms"][key] for key in keys}
            means, scales, limit = {}, {}, float(as_array(state["clip_obs"]))
            for key, each in moments.items():
                mean, variance = (as_array(each.state[n]).astype(float) for n in ("mean", "var"))
                variance += as_array(state["epsilon"])
                is_box = isinstance(parts(observed)[key], spaces.Box)
                fits = is_box and mean.shape == variance.shape == shapes[1][key]
                is_sound = np.isfinite([mean, variance]).all() and variance.min() > 0 < limit
                require(fits and is_sound, "its statistics are impossible")
                means[key], scales[key] = mean.ravel(), variance.ravel() ** -0.5
        return cls(means, scales, min(limit, UNBOUNDED))

    def explains(self, raw: Arrays, seen: Arrays) -> bool:
        """Tell whether these statistics turn the one observation into about the other."""
        return all(
            np.allclose(
                np.clip((raw[key] - mean) * self.scales[key], -self.limit, self.limit),
                *(seen[key], DRIFT, DRIFT),
            )
            for key, mean in self.means.items()
        )


def parts(whole: Any) -> dict[Keys, Any]:
    """Return the parts of a space by path, in the order in which the model joins them."""
    if isinstance(whole, spaces.Dict):
        return {(key,): part for key, part in whole.spaces.items()}
    return {(): whole}


def normalization_of(
    archive: Archive, observed: spaces.Space[Any], file: Path | None, is_on_policy: bool
) -> tuple[Normalization, str]:
    """Read the file, or refuse to do without one that the model needs. Also return any warning.

    The zip keeps the last raw observation and the last that the network saw. PPO keeps a raw one
    only under VecNormalize, and then its first. Without it, the others keep the one before.
    """
    raw, seen = (_observation(archive[k], observed) for k in ("_last_original_obs", "_last_obs"))
    if file:
        found = Normalization.read(file, observed)
        fits = not seen or (raw and (is_on_policy or found.explains(raw, seen)))
        doubt = f"The model's last observation did not pass through {file}. Is that the right file?"
        return found, doubt * bool(found.means and not fits)
    if not raw or (not is_on_policy and _are_equal(raw, seen)):
        return Normalization(), ""
    beside = archive.path.parent.glob("*[nN]orm*.pkl")
    signs = (_explains(each, observed, raw, seen) for each in beside)
    if is_on_policy or (seen and (_look_normalized(observed, raw, seen) or any(signs))):
        raise UsageError(
            f"{archive.path} was trained under VecNormalize, and would act wrongly without its "
            "statistics. Pass the file that VecNormalize.save wrote: --vecnormalize FILE. If you "
            "know that its observations were not normalized, pass --vecnormalize none."
        )
    return Normalization(), (
        "This zip cannot show whether the model was trained under VecNormalize. If it was, the "
        "policy is wrong: import it again with --vecnormalize FILE."
    )


def _observation(saved: Any, observed: spaces.Space[Any]) -> Arrays:
    """Return the parts [environments, size] of a pickled batch of observations, if any."""
    return {
        key: as_array(saved[key[0]] if key else saved).reshape(-1, math.prod(part.shape))
        for key, part in parts(observed).items()
        if saved is not None and isinstance(part, spaces.Box)
    }


def _are_equal(raw: Arrays, seen: Arrays) -> bool:
    return bool(seen) and all(np.array_equal(raw[key], seen[key]) for key in raw)


def _explains(file: Path, observed: spaces.Space[Any], raw: Arrays, seen: Arrays) -> bool:
    with suppress(UsageError):
        found = Normalization.read(file, observed)
        return bool(found.means) and found.explains(raw, seen)
    return False


def _look_normalized(observed: spaces.Space[Any], raw: Arrays, seen: Arrays) -> bool:
    """Tell whether what the network saw has another dtype, or has left the space's bounds."""
    for key, box in parts(observed).items():
        if key in raw:
            inside = [
                (box.low.ravel() <= x) & (x <= box.high.ravel()) for x in (raw[key], seen[key])
            ]
            if raw[key].dtype != seen[key].dtype or (inside[0].all() and not inside[1].all()):
                return True
    return False
