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
    """A preset with changes that were tuned on plain jobs. Any other job gets its `base`."""

    def __init__(self, base: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        super().__init__({**base, **changes})
        self.base = base


class Layer(Protocol):
    """One step of a network. All layers of a network keep their weights in one flat dict."""

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        """The layer's first weights, and the size of its output."""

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
        """How many numbers an update holds beside its networks, if that can be many."""
        return 0

    @abstractmethod
    def init(self, rng: np.random.Generator) -> Tree:
        """The first state, as NumPy arrays: initializing them in JAX would cost a compilation."""

    @property
    @abstractmethod
    def policy(self) -> Sequence[Layer]:
        """The layers that lead from a normalized observation to the noise-free action."""

    @abstractmethod
    def weights(self, state: Tree) -> Weights:
        """The weights that `policy` and `propose` read."""

    @abstractmethod
    def update(
        self, state: Tree, batch: Batch, key: Array, clock: Clock
    ) -> tuple[Tree, Array, Metrics]:
        """One gradient step. Returns the new state, the TD errors [B] and scalar metrics."""

    def propose(self, weights: Weights, observation: Array, noise: Array) -> Array:
        """The action [E, A] to take in training, given standard normal noise [E, A].

        It runs on NumPy arrays as well as on JAX's.
        """
        return forward(self.policy, weights, observation)

    def exported(self, weights: Weights) -> list[tuple[Sequence[Layer], Weights]]:
        """The layers and weights for a policy file; if it is centralized, those of each agent."""
        return [(self.policy, weights)]

    @property
    def chooser(self) -> Any:
        """What turns an action into one of a finite set, for a learner that has such a set."""
        return None

    def annotate(self, state: Tree, block: Transition) -> tuple[Tree, Tree]:
        """The new state, and extras [T, E, ...] that batches will carry for these rows."""
        return state, ()

    def predict(self, state: Tree, observation: Array, action: Array) -> Array | None:
        """The discounted return [B] that it expects, for reports. None if it cannot say."""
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

    @property
    @abstractmethod
    def ticks(self) -> int:
        """Steps of each environment that the ring holds, a multiple of `block`."""

    def kept(self, block: Transition) -> Transition:
        """What is stored of these rows."""
        return block

    @property
    def size(self) -> int:
        """The rows of all its stores."""
        return self.ticks * self.spec.envs

    @abstractmethod
    def updates_between(self, before: int, after: int) -> int:
        """The updates earned by a block that took the run from one step count to the other."""

    @abstractmethod
    def draw(self, stores: ReplayState, key: Array, clock: Clock) -> Tree:
        """The random numbers [U, ...] of as many updates as a block can earn."""

    @abstractmethod
    def read(
        self, stores: ReplayState, drawn: Tree, clock: Clock, scaled: Scaling = unscaled
    ) -> tuple[Batch, Array]:
        """The raw batch for one update's part of `draw`, and the numbers of its rows."""

    def init(self, block: Transition) -> ReplayState:
        """As NumPy arrays, whose pages take no memory until they are used."""
        kept = jax.eval_shape(self.kept, block)
        rows = jax.tree.map(lambda new: np.zeros((self.ticks, *new.shape[1:]), new.dtype), kept)
        return ReplayState(rows, (), {})

    def record(self, stores: ReplayState, block: Transition, clock: Clock) -> ReplayState:
        def write(ring: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(ring, new, clock.tick % self.ticks, axis=0)

        return stores._replace(rows=jax.tree.map(write, stores.rows, self.kept(block)))

    @abstractmethod
    def found_rows(self, stores: ReplayState, drawn: Tree) -> Array:
        """Whether `draw` came upon anything but gaps."""

    def update_priorities(self, own: Tree, numbers: Array, errors: Array) -> Tree:
        """`ReplayState.own` after an update that had these TD errors."""
        return own

    def variants(self, block: Transition) -> list[Transition]:
        """The forms in which batches will show these rows."""
        return [block]

    @property
    def given(self) -> Sequence[Transition]:
        """The episodes that it holds before the run has any."""
        return ()

    @property
    def is_offline(self) -> bool:
        """Whether those are all that it will ever hold."""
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
        """The state after a block. `actions` gives a policy's actions on a batch from replay."""
        return state

    def plan(self, state: Tree, weights: Weights, key: Array, clock: Clock) -> tuple[Weights, Tree]:
        """The weights to act with in the coming block, and its random numbers [T, E, ...]."""
        return weights, ()

    def start(self) -> Tree:
        """What `act` carries from step to step, before the first."""
        return ()

    def act(
        self, action: Array, carry: Tree, draws: Tree, t: Array, position: Array
    ) -> tuple[Array, Tree]:
        """The changed action [E, A] at step t of the block. It runs on NumPy arrays too."""
        return action, carry

    def is_random(self, draws: Tree, t: Array) -> Array:
        """For which environments [E] `act` replaces the action at step t by a random one."""
        return False

    def gauges(self, state: Tree) -> Metrics:
        """Scalars to log."""
        return {}
