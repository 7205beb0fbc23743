"""What a learner, a replay and an explorer must do.

Each is a frozen dataclass with pure methods. Its fields are its settings, and all that changes is
a tree of arrays that it is handed and hands back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.fields import Settings, setting
from trimtab.core.types import (
    Array,
    Batch,
    Clock,
    Metrics,
    ReplayState,
    Spec,
    Transition,
    Tree,
    Weights,
)

Presets = Mapping[str, Mapping[str, Any]]
"""Settings by preset. A value may be a function of the `Job`."""


class Tuned(dict[str, Any]):
    """A preset with tuned changes. Sweeps before format 3 gave those only to plain jobs."""

    def __init__(self, base: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        super().__init__({**base, **changes})
        self.base = base


class Layer(Protocol):
    """One step of a network. All layers of a network keep their weights in one flat dict."""

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        """Return the layer's first weights, and the size of its output."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        """[..., inputs] -> [..., outputs]"""


Step = Callable[[Weights, Array], Array]
rewriting = ContextVar[Callable[[Sequence[Layer]], Sequence[Step]]]("rewriting", default=tuple)
"""Turns layers into faster steps that compute the same. `nets.kernels` sets it while learning."""


def forward(layers: Sequence[Layer], weights: Weights, x: Array) -> Array:
    for step in rewriting.get()(layers):
        x = step(weights, x)
    return x


@dataclass(frozen=True)
class Learner(ABC):
    """An algorithm's networks and update. It knows no environment, loop or file."""

    spec: Spec
    discount: float = setting(
        0.99, "What a reward one step later is worth.", least=0, most=1, common=True
    )

    presets: ClassVar[Presets] = {}
    metrics: ClassVar[tuple[str, ...]]
    """The keys of the metrics that `update` returns."""
    on_policy: ClassVar[bool] = False
    """Whether it learns from the latest rollout alone, and explores only by its own sampling."""
    centralized: ClassVar[bool] = False
    """Whether it learns for a whole team, from joint rows. It is then given the team's `groups`."""
    takes_choices: ClassVar[bool] = False
    """Whether actions may have discrete parts; see `Spec.choices`."""
    parts: ClassVar[tuple[type, ...]] = ()
    """More classes of settings that it takes."""

    @staticmethod
    def implied(settings: Settings) -> Mapping[str, Any]:
        """Return the defaults that follow from other settings."""
        return {}

    @staticmethod
    def workspace(actions: int) -> int:
        """Count the numbers that an update holds beside its networks, if they can be many."""
        return 0

    @abstractmethod
    def init(self, rng: np.random.Generator) -> Tree:
        """Return the first state as NumPy arrays, since making it in JAX costs a compilation."""

    @property
    @abstractmethod
    def policy(self) -> Sequence[Layer]:
        """Give the layers that lead from a normalized observation to the noise-free action."""

    @abstractmethod
    def weights(self, state: Tree) -> Weights:
        """Return the weights that `policy` and `propose` read."""

    @abstractmethod
    def update(
        self, state: Tree, batch: Batch, key: Array, clock: Clock
    ) -> tuple[Tree, Array, Metrics]:
        """Take one gradient step. Return the new state, the TD errors [B] and scalar metrics."""

    def propose(self, weights: Weights, observation: Array, noise: Array) -> Array:
        """Choose the action [E, A] for training from standard normal noise, in NumPy or JAX."""
        return forward(self.policy, weights, observation)

    def exported(self, weights: Weights) -> list[tuple[Sequence[Layer], Weights]]:
        """Return the layers and weights of a policy file: one pair, or one for each agent."""
        return [(self.policy, weights)]

    @property
    def chooser(self) -> Any:
        """Give the part that picks among a finite set of actions, if the learner has one."""
        return None

    def annotate(self, state: Tree, block: Transition) -> tuple[Tree, Tree]:
        """Return the new state, and extras [T, E, ...] that batches will carry for these rows."""
        return state, ()

    def predict(self, state: Tree, observation: Array, action: Array) -> Array | None:
        """Estimate the discounted return [B] for reports, or return None if it cannot."""
        return None


Scaling = Callable[[Transition], Transition]
"""Changes the rewards of single steps, before any are summed."""


def unscaled(rows: Transition) -> Transition:
    return rows


class Replay(ABC):
    """Keeps rows, and says how often and on which of them to learn."""

    spec: Spec
    block: int
    """T: steps of each environment between calls to learn."""
    batch_size: int

    @property
    @abstractmethod
    def ticks(self) -> int:
        """Count the steps of each environment that the ring holds, a multiple of `block`."""

    def kept(self, block: Transition) -> Transition:
        """Return the part of these rows that is stored."""
        return block

    @property
    def size(self) -> int:
        """Count the rows of all stores."""
        return self.ticks * self.spec.envs

    @abstractmethod
    def updates_between(self, before: int, after: int) -> int:
        """Count the updates that a block earns by taking the run between two step counts."""

    @abstractmethod
    def draw(self, stores: ReplayState, key: Array, clock: Clock) -> Tree:
        """Draw the random numbers [U, ...] for as many updates as a block can earn."""

    @abstractmethod
    def read(
        self, stores: ReplayState, drawn: Tree, clock: Clock, scaled: Scaling = unscaled
    ) -> tuple[Batch, Array]:
        """Return the raw batch for one update's part of `draw`, and the numbers of its rows."""

    def init(self, block: Transition) -> ReplayState:
        """Make empty stores as NumPy arrays, whose pages take no memory until they are used."""
        kept = jax.eval_shape(self.kept, block)
        rows = jax.tree.map(lambda new: np.zeros((self.ticks, *new.shape[1:]), new.dtype), kept)
        return ReplayState(rows, (), {})

    def record(self, stores: ReplayState, block: Transition, clock: Clock) -> ReplayState:
        def write(ring: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(ring, new, clock.tick % self.ticks, axis=0)

        return stores._replace(rows=jax.tree.map(write, stores.rows, self.kept(block)))

    @abstractmethod
    def found_rows(self, stores: ReplayState, drawn: Tree) -> Array:
        """Tell whether `draw` came upon any row that is not a gap."""

    def update_priorities(self, own: Tree, numbers: Array, errors: Array) -> Tree:
        """Return `ReplayState.own` after an update that had these TD errors."""
        return own

    def variants(self, block: Transition) -> list[Transition]:
        """List the forms in which batches will show these rows."""
        return [block]

    @property
    def given(self) -> Sequence[Transition]:
        """List the episodes that the replay holds before the run has played any."""
        return ()

    @property
    def is_offline(self) -> bool:
        """Tell whether the `given` episodes are all that the replay will ever hold."""
        return False


class Explorer:
    """Changes what the learner proposes: its weights once a block, or its action at each step.

    Explorers are applied in turn, so they combine. Each hook does nothing unless overridden.
    """

    def init(self, weights: Weights, rng: np.random.Generator) -> Tree:
        return ()

    def adapt(
        self,
        state: Tree,
        weights: Weights,
        actions: Callable[[Weights], Array],
        block: Transition,
        key: Array,
        clock: Clock,
    ) -> Tree:
        """Return the state after a block. `actions` runs a policy on a batch from replay."""
        return state

    def plan(self, state: Tree, weights: Weights, key: Array, clock: Clock) -> tuple[Weights, Tree]:
        """Return the weights to act with in the next block, and its random numbers [T, E, ...]."""
        return weights, ()

    def start(self) -> Tree:
        """Return the first value of what `act` carries from step to step."""
        return ()

    def act(
        self, action: Array, carry: Tree, draws: Tree, t: Array, position: Array
    ) -> tuple[Array, Tree]:
        """Change the action [E, A] at step t of the block, in NumPy or JAX."""
        return action, carry

    def is_random(self, draws: Tree, t: Array) -> Array:
        """Tell for which environments [E] `act` replaces the action at step t by a random one."""
        return False

    def gauges(self, state: Tree) -> Metrics:
        """Return scalars to log."""
        return {}
