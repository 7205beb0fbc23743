"""What one seed keeps on disk as it trains, and where it starts from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.assembly.warm_start import with_weights_of
from trimtab.core.backend import jax
from trimtab.core.errors import RunError, UsageError
from trimtab.core.files import reading
from trimtab.core.types import Weights
from trimtab.loops.base import Counters, Start
from trimtab.monitor.metrics import ACTIVITIES
from trimtab.monitor.shortfall import best_standing
from trimtab.monitor.standing import Standing
from trimtab.policy.file import BEST, LATEST, is_whole, save_policy
from trimtab.policy.loaded import AnyPolicy
from trimtab.replay.elite import kept_episodes
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint, stored_reading
from trimtab.store.datasets.recordings import ELITE, Recording, save_recordings
from trimtab.store.trees import fill, flatten
from trimtab.training.exported_policy import policy_of


@dataclass
class RunState:
    """The bookkeeping of a run that a checkpoint holds."""

    episodes: int = 0
    failed_episodes: int = 0
    evaluated_at: int = -1
    logged_at: int = 0
    kept_at: int = 0
    saved_at: int = 0
    metrics_bytes: int = 0
    window: list[list[float]] | None = None
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("total", *ACTIVITIES), 0.0)
    )
    latest_return: float | None = None
    eval_return: float | None = None
    standing: dict[str, Any] | None = None
    """The `Standing` of the last evaluation."""
    richest: dict[str, Any] | None = None
    """The `Standing` of the evaluation with the highest score, which need not be the best."""
    successes: list[list[float]] = field(default_factory=list)
    """The return and the length of the latest training episodes that ended in success."""
    longest: int = 0
    """The steps of the longest training episode."""
    spent: int = 0
    """The steps that an instance has taken in checks and evaluations."""
    advantage: dict[str, Any] | None = None
    """The advantage over the baseline at the last evaluation."""
    estimate: dict[str, Any] | None = None
    """An offline run's last `Estimate`."""
    recent_returns: list[float] = field(default_factory=list)
    stage: int = -1
    """The curriculum's present stage."""
    own_numbers: dict[str, list[float]] = field(default_factory=dict)
    needs_confirming: bool = False
    confirmation_episodes: int = 0
    has_had_faults: bool = False
    """Whether a confirmation has met a breach or a failure."""
    solved: dict[str, float] | None = None
    fingerprint: list[list[float]] | None = None
    """What a device environment gave for a fixed seed and fixed actions."""

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began


class CheckpointManager:
    def __init__(
        self, folder: Path, agent: AnyAgent, interface: Interface, about: dict[str, Any]
    ) -> None:
        self._folder, self._agent, self._interface = folder, agent, interface
        self._about = about
        self._checkpoint = Checkpoint(folder / "checkpoint")
        # Without a checkpoint the run starts again, perhaps on a simulator that has been mended.
        has_best = self._checkpoint.exists() and is_whole(folder / BEST)
        found = best_standing(folder) if has_best else None
        self.best = found[0] if found else None

    def start(self, seed: int, init_from: str | None) -> tuple[Start, RunState]:
        """Return the state to start from: the checkpoint's if there is one, or else a fresh one."""
        if not self._checkpoint.exists():
            return first_start(self._agent, seed, init_from), RunState()
        state = self._agent.init(seed)
        arrays, header = self._checkpoint.load()
        public = self._interface.public
        stored = stored_reading(self._folder) or public
        stored.public.require_same_spaces(public, "The run", "the environment")
        try:
            loaded = fill(state.without_rows(), arrays, "agent/")
        except UsageError as error:
            raise UsageError(f"The checkpoint does not fit the run's settings: {error}.") from None
        state = _to_device(loaded._replace(stores=state.stores._replace(own=loaded.stores.own)))
        rows = self._checkpoint.load_rows(state.stores.rows)
        state = state._replace(stores=state.stores._replace(rows=rows))
        own = {k.removeprefix("loop/"): v for k, v in arrays.items() if k.startswith("loop/")}
        with reading(self._checkpoint.folder):
            start = Start(seed, state, Counters(**header["counters"]), own)
            return start, RunState(**header["ledger"])

    def policy(self, state: AgentState, step: int) -> AnyPolicy:
        policy = policy_of(self._agent, self._interface, state, self._about | {"step": step})
        _require_finite(policy.weights, step)
        return policy

    def offer(self, policy: AnyPolicy, standing: Standing) -> None:
        """Keeps the policy as the best, if it is. Of two equals, the later has learned more."""
        if self.best is None or not self.best.outranks(standing):
            about = {"return": standing.score, "standing": standing._asdict()}
            save_policy(self._folder / BEST, policy, **about)
            self.best = standing

    def offer_unrated(self, policy: AnyPolicy) -> None:
        """Keep the latest policy as the best. Choosing by estimates would favor their errors."""
        save_policy(self._folder / BEST, policy)

    def keep(self, policy: AnyPolicy) -> None:
        save_policy(self._folder / "policies" / f"step-{policy.about['step']}.safetensors", policy)

    @property
    def keeps_rows(self) -> bool:
        """Whether replay is saved. An on-policy learner is done with its rows after each block."""
        return not self._agent.learner.on_policy

    def save(
        self, state: AgentState, counters: Counters, snapshot: Weights, run_state: RunState
    ) -> None:
        arrays = flatten(state.without_rows(), "agent/")
        _require_finite(arrays, counters.step)
        arrays |= {f"loop/{name}": array for name, array in snapshot.items()}
        header = {"counters": asdict(counters), "ledger": asdict(run_state)}
        header["interface"] = self._interface.as_dict()
        rows = state.stores.rows if self.keeps_rows else None
        self._checkpoint.save(arrays, header, rows, counters.tick)
        save_policy(self._folder / LATEST, self.policy(state, counters.step))
        if "elite" in state.stores.own and (best := kept_episodes(state.stores.own["elite"])):
            recordings = [Recording.of_rows(rows, self._interface) for rows in best]
            save_recordings(self._folder / ELITE, recordings, self._interface, self._about)


def first_start(agent: AnyAgent, seed: int, init_from: str | None) -> Start:
    state = agent.init(seed)
    if init_from is not None:
        state = with_weights_of(Path(init_from), state, agent.spec.envs)
    return Start(seed, _to_device(state), Counters(), None)


def require_checkpoint(folder: Path) -> None:
    """Refuse a run that has lost its checkpoint, as starting again would overwrite the policy."""
    if (folder / LATEST).exists() and not Checkpoint(folder / "checkpoint").exists():
        raise UsageError(
            f"{folder} has a policy but no checkpoint, so it cannot be continued. "
            "Put checkpoint/ back, or train in another folder."
        )


def _to_device(state: AgentState) -> AgentState:
    # Each leaf gets a buffer of its own: one that is shared, as with a target, cannot be donated.
    return jax.device_put(state, may_alias=False)


def _require_finite(arrays: dict[str, np.ndarray], step: int) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all() and not name.endswith("/info"):  # There NaN is "absent".
            raise RunError(f"Training diverged by step {step:,}: {name} is not finite")
