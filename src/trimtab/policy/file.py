"""The policy file."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.files import load_tensors, reading, save_tensors
from trimtab.core.stored import typed
from trimtab.core.types import Weights
from trimtab.policy.layers import read_chooser, read_layers, write_chooser, write_layers
from trimtab.policy.loaded import Policy
from trimtab.policy.stored import known_extremes, read_interface
from trimtab.policy.team import AnyPolicy, TeamPolicy
from trimtab.policy.validate import check_interface, check_policy, check_screening
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface

LATEST, BEST = "policy.safetensors", "best.safetensors"
TABLE = "actions"

Candidates = Callable[[Any, np.ndarray, int], Any]


def save_policy(path: Path, policy: AnyPolicy, **about: Any) -> None:
    networks: dict[str, Any]
    if isinstance(policy, TeamPolicy):
        pairs = zip(policy.prefixes, policy.agents.values(), strict=True)
        networks = {"agents": [{"prefix": prefix, **_networks(agent)} for prefix, agent in pairs]}
    else:
        networks = _networks(policy)
    actions = policy.interface.each[0].bounds
    table = {TABLE: actions.table} if isinstance(actions, Choices) else {}
    header = {"interface": policy.interface.as_dict(), **networks, "about": policy.about | about}
    save_tensors(path, "policy", policy.weights | table, header)


def load_policy(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    agent: str | int | None = None,
    candidates: Candidates | None = None,
    baseline: Any = None,
) -> Any:
    """The policy in a file, or a run folder's latest or `best`. It needs NumPy alone.

    It is a `Policy`, or for several agents a `TeamPolicy`, unless `agent` picks one of them.
    A Wolpertinger policy that was trained with your own `candidates` needs that function again,
    and a residual one its `baseline`.
    """
    path = _file(Path(path), best)
    tensors, header = load_tensors(path, "policy")
    with reading(path):
        interface = read_interface(header["interface"], tensors.pop(TABLE, None))
        check_interface(interface)
        about = header["about"]
        if header["format"] < 3 and not interface.team:
            tensors |= known_extremes(tensors, header["layers"])
        json.dumps(about, ensure_ascii=False).encode()
        typed(tuple[str, int], [about["algorithm"], about["step"]])
        for key in "binding", "wrappers", "observation_names", "action_names":
            typed(tuple[str, ...], about.get(key, []))
        if not interface.team:
            if agent is not None:
                raise UsageError(f"{path} is the policy of one agent, so there is none to pick.")
            policy = _policy(interface, tensors, header, about, candidates)
            return policy if baseline is None else policy.correcting(baseline)
        team = _team(interface, tensors, header)
        return team if agent is None else team.of(agent)


def needs_candidates(path: Path, best: bool) -> bool:
    header = load_tensors(file := _file(path, best), "policy")[1]
    with reading(file):
        return bool(header.get("chooser", {}).get("own_candidates"))


def stored_about(path: Path) -> dict[str, Any]:
    """Return the `about` of a policy file, or of a run's latest policy."""
    with reading(file := _latest(path)):
        return dict(load_tensors(file, "policy")[1]["about"])


def is_whole(path: Path) -> bool:
    try:
        load_policy(path, candidates=(lambda *_: ()) if needs_candidates(path, False) else None)
    except UsageError:
        return False
    return True


def stored_interface(path: Path) -> Interface:
    """Return the interface of a policy file, or of a run's latest policy."""
    tensors, header = load_tensors(file := _latest(path), "policy")
    with reading(file):
        check_interface(interface := read_interface(header["interface"], tensors.get(TABLE)))
    return interface


def stored_table(path: Path) -> np.ndarray | None:
    """Return the embeddings of the actions that a policy file, or a run's latest, chooses from."""
    return load_tensors(_latest(path), "policy")[0].get(TABLE)


def _latest(path: Path) -> Path:
    return path if path.is_file() else path / LATEST


def _file(path: Path, best: bool) -> Path:
    path = path.expanduser()
    if not path.is_dir():
        return path
    if not (path / LATEST).exists() and (seeds := sorted(path.glob("seed-*"))):
        raise UsageError(f"{path} holds several seeds. Name one, such as {seeds[0]}.")
    return path / (BEST if best else LATEST)


def _networks(policy: Policy) -> dict[str, Any]:
    chooser = {"chooser": write_chooser(policy.chooser)} if policy.chooser else {}
    return {"layers": write_layers(policy.layers), **chooser}


def _team(interface: Interface, tensors: Weights, header: dict[str, Any]) -> TeamPolicy:
    weights: dict[str, Weights] = defaultdict(dict)
    for name, array in tensors.items():
        owner, _, rest = name.partition("/")
        weights[f"{owner}/"][rest] = array
    agents = {
        name: _policy(member, weights[stored["prefix"]], stored, header["about"], None)
        for (name, _, member), stored in zip(interface.team, header["agents"], strict=True)
    }
    return TeamPolicy(interface, agents, header["about"])


def _policy(
    interface: Interface, weights: Weights, header: Any, about: Any, candidates: Candidates | None
) -> Policy:
    layers = read_layers(header["layers"])
    chooser = None
    if "chooser" in header:
        chooser = read_chooser(header["chooser"], interface, candidates)
    elif candidates is not None:
        raise UsageError("candidates applies only to a policy that wolpertinger trained.")
    check_screening(interface, weights, about)
    check_policy(policy := Policy(interface, layers, weights, about, chooser))
    return policy
