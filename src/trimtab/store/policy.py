"""A trained policy and its file: layers, weights and the interface, with no code."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, TrimtabError, UsageError
from trimtab.core.interface import Interface
from trimtab.core.protocols import Layer, forward
from trimtab.nets.layers import PORTABLE
from trimtab.store.files import load_tensors, save_tensors

LATEST, BEST = "policy.safetensors", "best.safetensors"


class Policy:
    """Maps a raw observation to an action in the environment's own units, shape and dtype."""

    def __init__(
        self,
        interface: Interface,
        layers: Sequence[Layer],
        weights: dict[str, np.ndarray],
        about: dict[str, Any],
    ) -> None:
        self.interface = interface
        self.layers = tuple(layers)
        self.weights = weights
        self.about = about
        """The algorithm, the step and, if it was evaluated there, the return."""
        self._stacked: np.ndarray | None = None

    @property
    def action_repeat(self) -> int:
        """How many steps of the environment each action is meant to be held for."""
        return self.interface.action_repeat

    def __call__(self, observation: Any) -> np.ndarray:
        try:
            frame = self.interface.encode(observation)
        except TrimtabError as error:
            raise UsageError(f"This policy cannot take the observation: {error}.") from None
        if self.interface.stack > 1:
            before = self.interface.first(frame) if self._stacked is None else self._stacked
            frame = self._stacked = self.interface.push(before, frame)
        action: np.ndarray = self.interface.bounds.decode(self.unit_actions(frame))
        return action

    def reset(self) -> None:
        """Forgets the stacked observations. Call it when an episode starts."""
        self._stacked = None

    def unit_actions(self, stacked: np.ndarray) -> np.ndarray:
        """Flat, stacked observations [..., D] -> actions [..., A] in [-1, 1] units, unclipped."""
        actions: np.ndarray = forward(self.layers, self.weights, stacked)
        if np.count_nonzero(np.isnan(actions)):
            raise RunError("The policy's action is NaN, and was not sent.")
        return actions

    def save(self, path: Path) -> None:
        layers = [{"type": type(layer).__name__, **vars(layer)} for layer in self.layers]
        header = {"interface": asdict(self.interface), "layers": layers, "about": self.about}
        save_tensors(path, "policy", self.weights, header)


def require_portable(layers: Sequence[Layer]) -> None:
    for layer in layers:
        if type(layer) not in PORTABLE.values():
            raise UsageError(
                f"A policy file holds no code, so an actor cannot use {type(layer).__name__}. "
                f"Build it from {', '.join(PORTABLE)}."
            )


def load_policy(path: str | os.PathLike[str], *, best: bool = False) -> Policy:
    """The policy in a file, or a run folder's latest or `best`. It needs NumPy alone."""
    path = Path(path).expanduser()
    if path.is_dir():
        if not (path / LATEST).exists() and (seeds := sorted(path.glob("seed-*"))):
            raise UsageError(f"{path} holds several seeds. Name one, such as {seeds[0]}.")
        path /= BEST if best else LATEST
    weights, header = load_tensors(path, "policy")
    try:
        interface = Interface.from_dict(header["interface"])
        layers = [PORTABLE[layer.pop("type")](**layer) for layer in header["layers"]]
        forward(layers, weights, np.zeros(interface.observation_size, np.float32))
        return Policy(interface, layers, weights, header["about"])
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: its parts do not fit ({error!r}).") from None
