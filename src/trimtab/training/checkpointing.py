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
from trimtab.assembly.variants import Variants
from trimtab.assembly.warm_start import with_weights_of
from trimtab.core.backend import jax
from trimtab.core.errors import RunError, UsageError
from trimtab.core.files import reading
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.types import Weights
from trimtab.loops.base import Counters, Start
from trimtab.monitor.metrics import ACTIVITIES
from trimtab.monitor.shortfall import best_standing
from trimtab.monitor.standing import Standing
from trimtab.policy.file import BEST, LATEST, is_whole, save_policy
from trimtab.policy.team import AnyPolicy
from trimtab.replay.elite import kept_episodes
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint, stored_reading
from trimtab.store.choices import Choice, in_force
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
    choices: list[Choice] = field(default_factory=list)
    reviewed_at: int = 0
    is_examined: bool = False
    """Whether `auto` has done all that the task itself calls for."""
    first_level: list[float] | None = None
    """The `Level` of the warm-up."""

    @property
    def trial(self) -> Choice | None:
        return next((each for each in self.choices if each["outcome"] == "on trial"), None)

    def agent_seed(self, seed: int) -> int:
        """Return the seed of the training episodes, which is new after each change of agent."""
        changes = sum(1 + (each["outcome"] == "dropped") for each in self.choices)
        return episode_seed(seed, Stream.CHALLENGERS, changes) if changes else seed

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began


class CheckpointManager:
    """Saves the agent that trains. During a trial that is the challenger, in checkpoint/trial.

    The run's policy and its own checkpoint then stay as they were when the trial began.
    """

    def __init__(
        self, folder: Path, agent: AnyAgent, interface: Interface, about: dict[str, Any]
    ) -> None:
        self.folder, self.agent, self.interface = folder, agent, interface
        self._about = about
        self._checkpoint = Checkpoint(folder / "checkpoint")
        self._trial = Checkpoint(self._checkpoint.folder / "trial")
        self._incumbent: tuple[AnyAgent, Interface, AgentState] | None = None
        # Without a checkpoint the run starts again, perhaps on a simulator that has been mended.
        has_best = self._checkpoint.exists() and is_whole(folder / BEST)
        found = best_standing(folder) if has_best else None
        self.best = found[0] if found else None

    def start(
        self, seed: int, init_from: str | None, variants: Variants | None = None
    ) -> tuple[Start, RunState]:
        """Return the state to start from: the checkpoint's if there is one, or else a fresh one."""
        if not self._checkpoint.exists():
            return first_start(self.agent, seed, init_from), RunState()
        run_state = _run_state(self._checkpoint)
        if variants:
            _, self.agent, self.interface = variants(in_force(run_state.choices))
        public = self.interface.public
        stored = stored_reading(self.folder) or public
        stored.public.require_same_spaces(public, "The run", "the environment")
        start = self._load(self._checkpoint, seed)
        # A trial whose choice the run's own checkpoint lists is over.
        later = _run_state(self._trial) if self._trial.exists() else run_state
        if variants and len(later.choices) > len(run_state.choices):
            self._incumbent = self.agent, self.interface, start.state.without_rows()
            _, self.agent, self.interface = variants(in_force(later.choices, with_trial=True))
            start, run_state = self._load(self._trial, seed), later
        return start._replace(seed=run_state.agent_seed(seed)), run_state

    def challenge(self, agent: AnyAgent, interface: Interface, state: AgentState) -> None:
        """Set aside the agent that has this state, and save the given one from now on."""
        self._incumbent = self.agent, self.interface, state.without_rows()
        self.agent, self.interface = agent, interface

    def promote(self, number: int) -> None:
        """Make the challenger of this choice the run's agent."""
        self._incumbent = None
        self._checkpoint.begin_ring(number)

    def withdraw(self) -> Start:
        """Drop the challenger, and return the state at which the trial began."""
        assert self._incumbent
        (self.agent, self.interface, _), self._incumbent = self._incumbent, None
        return self._load(self._checkpoint, 0)

    def policy(self, state: AgentState, step: int) -> AnyPolicy:
        """Return the run's policy, given the state of the agent that trains."""
        return self._policy(*(self._incumbent or (self.agent, self.interface, state)), step)

    def challenger(self, state: AgentState, step: int) -> AnyPolicy:
        return self._policy(self.agent, self.interface, state, step)

    def offer(self, policy: AnyPolicy, standing: Standing) -> None:
        """Keeps the policy as the best, if it is. Of two equals, the later has learned more."""
        if self.best is None or not self.best.outranks(standing):
            about = {"return": standing.score, "standing": standing._asdict()}
            save_policy(self.folder / BEST, policy, **about)
            self.best = standing

    def offer_unrated(self, policy: AnyPolicy) -> None:
        """Keep the latest policy as the best. Choosing by estimates would favor their errors."""
        save_policy(self.folder / BEST, policy)

    def keep(self, policy: AnyPolicy) -> None:
        save_policy(self.folder / "policies" / f"step-{policy.about['step']}.safetensors", policy)

    @property
    def keeps_rows(self) -> bool:
        """Whether replay is saved. An on-policy learner is done with its rows after each block."""
        return not self.agent.learner.on_policy

    def save(
        self, state: AgentState, counters: Counters, snapshot: Weights, run_state: RunState
    ) -> None:
        arrays = flatten(state.without_rows(), "agent/")
        _require_finite(arrays, counters.step)
        arrays |= {f"loop/{name}": array for name, array in snapshot.items()}
        header = {"counters": asdict(counters), "ledger": asdict(run_state)}
        header["interface"] = self.interface.as_dict()
        rows = state.stores.rows if self.keeps_rows else None
        (self._trial if self._incumbent else self._checkpoint).save(
            arrays, header, rows, counters.tick
        )
        if not self._incumbent:
            self._trial.delete()
        save_policy(self.folder / LATEST, self.policy(state, counters.step))
        if "elite" in state.stores.own and (best := kept_episodes(state.stores.own["elite"])):
            recordings = [Recording.of_rows(rows, self.interface) for rows in best]
            save_recordings(self.folder / ELITE, recordings, self.interface, self._about)

    def _policy(
        self, agent: AnyAgent, interface: Interface, state: AgentState, step: int
    ) -> AnyPolicy:
        policy = policy_of(agent, interface, state, self._about | {"step": step})
        _require_finite(policy.weights, step)
        return policy

    def _load(self, checkpoint: Checkpoint, seed: int) -> Start:
        state, (arrays, header) = self.agent.init(seed), checkpoint.load()
        try:
            loaded = fill(state.without_rows(), arrays, "agent/")
        except UsageError as error:
            raise UsageError(f"The checkpoint does not fit the run's settings: {error}.") from None
        state = _to_device(loaded._replace(stores=state.stores._replace(own=loaded.stores.own)))
        rows = checkpoint.load_rows(state.stores.rows)
        state = state._replace(stores=state.stores._replace(rows=rows))
        own = {k.removeprefix("loop/"): v for k, v in arrays.items() if k.startswith("loop/")}
        with reading(checkpoint.folder):
            return Start(seed, state, Counters(**header["counters"]), own)


def _run_state(checkpoint: Checkpoint) -> RunState:
    header = checkpoint.load()[1]
    with reading(checkpoint.folder):
        return RunState(**header["ledger"])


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
