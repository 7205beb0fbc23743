"""What a run's checkpoint holds, in the user's own units: its replay, and its critic."""

from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.valuer import Valuer
from trimtab.assembly import from_spaces
from trimtab.assembly.agent import build_learner
from trimtab.assembly.machine.host_state import as_guest, use_compilation_cache
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.observations import show
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.choices import chosen_in
from trimtab.store.datasets.saved_replay import saved_interface, saved_rows
from trimtab.store.trees import fill


def transitions(folder: Path) -> dict[str, Any]:
    rows, interface = saved_rows(folder)
    if interface.layout.pictures:
        raise UsageError(f"{folder} keeps its pictures shrunk, and cannot give them back raw.")
    newest = rows.next_observation[:, -interface.frame_size :]
    applied = newest[:, interface.last_action] if interface.added else rows.action
    return {
        "observation": interface.decode(rows.observation),
        "action": interface.bounds.from_learned(applied),
        "reward": rows.reward,
        "next_observation": interface.decode(rows.next_observation),
        "terminated": rows.terminated,
        "truncated": rows.truncated,
    }


class StoredCritic:
    @as_guest()
    def __init__(self, folder: Path, policy: AnyPolicy, trust: bool) -> None:
        self._interface, self._policy = saved_interface(folder), policy
        if self._interface.has_state:
            raise UsageError("This run's values depend on earlier steps, which value() lacks.")
        config = from_spaces.stored(folder, {}, trust).changed(**chosen_in(folder))
        use_compilation_cache()
        spec = self._interface.spec(config.run.envs)
        self._valuer = Valuer(*build_learner(config, spec, self._interface))
        saved = Checkpoint(folder / "checkpoint").load()[0]
        self._state = fill(self._valuer.blank(), saved, "agent/")

    @as_guest()
    def __call__(self, observation: Any, action: Any) -> Any:
        interface, bounds = self._interface, self._interface.bounds
        try:
            frames = interface.encode(observation)
        except TrimtabError as as_one:
            try:
                frames = interface.encode_many(observation)
            except TrimtabError as as_many:
                raise UsageError(
                    f"value() takes one observation or a batch. "
                    f"As one, {as_one}; as a batch, {as_many}."
                ) from None
        lead, frames = frames.shape[:-1], np.atleast_2d(frames)
        if action is None:
            learned = bounds.as_learned(self._policy.act_in(interface, frames))
        else:
            try:
                flat = bounds.flat(action, (len(frames),))
            except (TypeError, ValueError, LookupError):
                raise UsageError(
                    f"value() needs {len(frames)} action(s), got {show(action)}."
                ) from None
            for row, index in np.argwhere(~bounds.allows(flat))[:1]:
                allowed = bounds.describe_range(index)
                raise UsageError(f"action[{index}] is {flat[row, index]:g}, not {allowed}.")
            learned = bounds.encode(flat)
        return self._valuer(self._state, frames, learned).reshape(lead)[()]
