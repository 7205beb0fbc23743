"""A trained policy and its file: layers, weights and the interface, with no code."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.actions import Choices
from trimtab.core.errors import RunError, TrimtabError, UsageError
from trimtab.core.interface import Interface
from trimtab.core.protocols import Layer, forward
from trimtab.nets.chooser import Chooser
from trimtab.nets.layers import Standardize
from trimtab.nets.vision import Vision
from trimtab.store.files import load_tensors, save_tensors
from trimtab.store.policy_file import read_chooser, read_layers, write_chooser, write_layers

LATEST, BEST = "policy.safetensors", "best.safetensors"
TABLE = "actions"

Candidates = Callable[[Any, np.ndarray, int], Any]


class Policy:
    """Maps a raw observation to an action in the environment's own units, shape and dtype."""

    def __init__(
        self,
        interface: Interface,
        layers: Sequence[Layer],
        weights: dict[str, np.ndarray],
        about: dict[str, Any],
        chooser: Chooser | None = None,
    ) -> None:
        self.interface = interface
        self.layers = tuple(layers)
        perceiving = sum(isinstance(layer, Vision | Standardize) for layer in layers)
        self.perception, self.actor = self.layers[:perceiving], self.layers[perceiving:]
        self.weights = weights
        self.chooser = chooser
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
        """Flat, stacked observations [..., D] -> what the interface decodes into actions."""
        seen = forward(self.perception, self.weights, stacked)
        actions: np.ndarray = forward(self.actor, self.weights, seen)
        if np.count_nonzero(np.isnan(actions)):
            raise RunError("The policy's action is NaN, and was not sent.")
        if self.chooser is not None:
            sent = self.chooser(self.weights, *np.atleast_2d(seen, stacked, actions))[1]
            actions = sent.reshape((*actions.shape[:-1], -1))
        return actions

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Its tensors, and all but `about` of its header."""
        actions = self.interface.bounds
        table = {TABLE: actions.table} if isinstance(actions, Choices) else {}
        header = {"interface": self.interface.as_dict(), "layers": write_layers(self.layers)}
        chooser = {"chooser": write_chooser(self.chooser)} if self.chooser else {}
        return self.weights | table, header | chooser

    def save(self, path: Path, **about: Any) -> None:
        tensors, header = self.stored()
        save_tensors(path, "policy", tensors, header | {"about": self.about | about})


def load_policy(
    path: str | os.PathLike[str], *, best: bool = False, candidates: Candidates | None = None
) -> Policy:
    """The policy in a file, or a run folder's latest or `best`. It needs NumPy alone.

    A Wolpertinger policy that was trained with your own `candidates` needs that function again.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        if not (path / LATEST).exists() and (seeds := sorted(path.glob("seed-*"))):
            raise UsageError(f"{path} holds several seeds. Name one, such as {seeds[0]}.")
        path /= BEST if best else LATEST
    tensors, header = load_tensors(path, "policy")
    try:
        return _policy(tensors, header, header["about"], candidates)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: its parts do not fit ({error!r}).") from None


def stored_interface(folder: Path) -> Interface:
    """That of a run's latest policy."""
    tensors, header = load_tensors(folder / LATEST, "policy")
    return Interface.from_dict(header["interface"], tensors.get(TABLE))


def stored_table(folder: Path) -> np.ndarray | None:
    """The embeddings of the actions that a run's latest policy chooses from."""
    return load_tensors(folder / LATEST, "policy")[0].get(TABLE)


def _policy(
    tensors: dict[str, np.ndarray],
    header: dict[str, Any],
    about: dict[str, Any],
    candidates: Candidates | None,
) -> Policy:
    interface = Interface.from_dict(header["interface"], tensors.get(TABLE))
    weights = {name: array for name, array in tensors.items() if name != TABLE}
    layers = read_layers(header["layers"])
    forward(layers, weights, np.zeros(interface.observation_size, np.float32))
    if "chooser" not in header and candidates is not None:
        raise UsageError("candidates applies only to a policy that wolpertinger trained.")
    chooser = (
        read_chooser(header["chooser"], interface, candidates) if "chooser" in header else None
    )
    return Policy(interface, layers, weights, about, chooser)
