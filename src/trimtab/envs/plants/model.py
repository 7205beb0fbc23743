"""A plant that was fitted to data: its arithmetic, which runs on NumPy and JAX, and its file.

A row has C columns in standard units: S signals, and then the A actions that were taken on them.
A window [L, C] holds the latest rows, newest first. There are M members, which differ as much as
the data leaves open.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.files import load_tensors, reading, save_tensors
from trimtab.core.types import Array, Weights, namespace
from trimtab.policy.stored import read_interface
from trimtab.spaces.interface import Interface
from trimtab.spaces.stated import Stated

FILE = "plant.safetensors"
RECENT = 8


@dataclass(frozen=True)
class PlantModel:
    interface: Interface
    arrays: Weights
    """Weights, and the logged rows that episodes start from. docs/models.md lists them."""
    stated: Stated = Stated()
    hidden: tuple[str, ...] = ()
    """The keys in `info` of the signals that follow the observed ones."""
    about: dict[str, Any] = field(default_factory=dict)
    """The steps of an episode, and the figures of the fit."""

    @cached_property
    def signals(self) -> int:
        return self.interface.fields_size + len(self.hidden)

    @cached_property
    def lags(self) -> int:
        return int(self.arrays["linear"].shape[1] - self.signals - 1) // len(self.arrays["mean"])

    @property
    def members(self) -> int:
        return len(self.arrays["linear"])

    @property
    def names(self) -> list[str]:
        """A name for each column."""
        sizes = self.interface.fields_size, self.interface.action_size
        observed = self.stated.observation_names or [f"obs[{n}]" for n in range(sizes[0])]
        acted = self.stated.action_names or [f"action[{n}]" for n in range(sizes[1])]
        return [*observed, *self.hidden, *acted]

    def advance(self, window: Array, outside: Array, member: Any = slice(None)) -> Array:
        """Predict the next signals [M, K, S] from windows [M, K, L, C], or one member's [K, S].

        `outside` [..., K, S] has the next values of the signals that are replayed.
        """
        xp, arrays = namespace(window), self.arrays
        inputs = regressors(window, outside * arrays["replayed"])
        change = inputs @ xp.asarray(arrays["linear"])[member]
        change += network(arrays, "plant", inputs, member)
        after = xp.where(arrays["replayed"], outside, window[..., 0, : self.signals] + change)
        return after @ arrays["derivation"]

    def bounded(self, signals: Array) -> Array:
        """Keep signals [..., S] within reach of the data, and true to the laws between them."""
        xp, circles, own = namespace(signals), self.arrays["circles"], slice(self.signals)
        if circles.any():
            raw = self.raw(signals, own)
            on_circle = self.standard(raw / xp.sqrt(raw**2 @ circles + 1e-12), own)
            signals = xp.where(circles.any(0), on_circle, signals)
        return xp.clip(signals, *self.arrays["reach"]) @ self.arrays["derivation"]

    def reward(self, window: Array, after: Array) -> Array:
        """Return the rewards [..., K] of the steps from windows to the signals [..., K, S]."""
        xp, arrays = namespace(window), self.arrays
        inputs = reward_inputs(window, after)
        reward = ((inputs @ arrays["reward.square"]) * inputs).sum(-1)
        reward += abs(inputs @ arrays["reward.kinks"]) @ arrays["reward.slopes"]
        reward += network(arrays, "reward", inputs, 0)[..., 0]
        most, at_the_end = arrays["reward.ends"]
        return xp.minimum(reward, most) + at_the_end * self.terminates(after)

    def strangeness(self, window: Array) -> Array:
        """Return a cost [...] for windows whose recent rows are, on average, unlike any logged."""
        arrays = self.arrays
        recent = window[..., None, :RECENT, :].mean(-2) * arrays["support.columns"]
        nearest = ((recent - arrays["support"]) ** 2).sum(-1).min(-1) ** 0.5
        radius, price = arrays["support.cost"]
        return price * namespace(window).clip(nearest / radius - 1, 0, 3)

    def terminates(self, signals: Array) -> Array:
        low, high = self.arrays["ends"]
        return ((signals < low) | (signals > high)).any(-1)

    def raw(self, values: Array, columns: slice) -> Array:
        """Convert these columns [..., n] from standard units to the plant's own."""
        return values * self.arrays["scale"][columns] + self.arrays["mean"][columns]

    def standard(self, values: Array, columns: slice) -> Array:
        return (values - self.arrays["mean"][columns]) / self.arrays["scale"][columns]

    def save(self, path: Path) -> None:
        header = {"interface": self.interface.as_dict(), "stated": self.stated.as_about()}
        header |= {"hidden": self.hidden, "about": self.about}  # type: ignore[dict-item]
        save_tensors(path, "plant", self.arrays, header)

    @classmethod
    def load(cls, path: Path) -> "PlantModel":
        arrays, header = load_tensors(path, "plant")
        with reading(path):
            known = read_interface(header["interface"]), arrays, Stated.from_about(header["stated"])
            model = cls(*known, tuple(header["hidden"]), dict(header["about"]))
            window = windows(arrays["rows"], arrays["position"], arrays["starts"][:1], model.lags)
            after = model.advance(window, arrays["noise"][:1], 0)
            if not np.isfinite(model.reward(window, model.bounded(after))).all():
                raise ValueError("it predicts values that are not finite")
        return model


def windows(rows: Array, position: Array, at: Array, lags: int) -> Array:
    """Return the windows [..., L, C] that end at these rows. An episode's first row is repeated."""
    xp = namespace(rows)
    return rows[at[..., None] - xp.minimum(xp.arange(lags), position[at][..., None])]


def regressors(window: Array, outside: Array) -> Array:
    """Join a window, the next replayed signals and a 1 into [..., L × C + S + 1]."""
    xp, flat = namespace(window), window.reshape((*window.shape[:-2], -1))
    outside = xp.broadcast_to(outside, (*flat.shape[:-1], outside.shape[-1]))
    return xp.concatenate([flat, outside, xp.ones_like(flat[..., :1])], axis=-1)


def reward_inputs(window: Array, after: Array) -> Array:
    """Join the next signals, the present row, the last action and a 1 into [..., 2 C + 1]."""
    xp, last = namespace(window), window[..., 1, after.shape[-1] :]
    return xp.concatenate([after, window[..., 0, :], last, xp.ones_like(last[..., :1])], axis=-1)


def network(arrays: Weights, name: str, inputs: Array, member: Any) -> Array:
    """Return what the named network adds to a prediction, which is 0 if there is none."""
    xp = namespace(inputs)
    if f"{name}.inputs" not in arrays:
        return xp.zeros_like(inputs[..., :1])
    # Beyond the data it stays as it is at the edge, and only the linear part goes on.
    x = xp.clip(inputs @ arrays[f"{name}.inputs"], *arrays[f"{name}.range"])
    return layers([xp.asarray(arrays[f"{name}.layer{n}"])[member] for n in range(3)], x)


def layers(weights: list[Array], x: Array) -> Array:
    """Apply dense layers [..., inputs + 1, outputs], whose last row is the bias, with SiLUs."""
    for depth, matrix in enumerate(weights):
        x = x * (0.5 + 0.5 * namespace(x).tanh(0.5 * x)) if depth else x
        x = x @ matrix[..., :-1, :] + matrix[..., -1:, :]
    return x
