"""The data that passes between parts.

Shapes use T for the steps in a block, E for environments, B for the rows of a batch, D for the
size of a flat observation and A for the size of an action.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a JAX array. Code that acts runs on both."""

Tree: TypeAlias = Any
"""Arrays nested in dicts and named tuples."""

Weights: TypeAlias = dict[str, Array]
Metrics: TypeAlias = dict[str, Array]


def namespace(array: Array) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the array belongs to."""
    return np if type(array) is np.ndarray else array.__array_namespace__()


def clip(array: Array, limit: Array) -> Array:
    """Clip to ±limit. On the small arrays of one step this is thrice as fast as `numpy.clip`."""
    xp = namespace(array)
    return xp.minimum(xp.maximum(array, -limit), limit)


@dataclass(frozen=True)
class Spec:
    """The sizes that parts are built for."""

    observations: int
    actions: int
    envs: int = 1
    gaps: bool = False
    """Whether some rows are not transitions; see `Transition.position`."""
    info: int = 0
    """How many numbers from `info` each row keeps."""
    rewards: tuple[int, ...] = ()
    """The shape of a row's reward and flags: [N] where one learner serves N agents."""
    choices: tuple[int, ...] = ()
    """The options of each discrete choice. An action ends on a 1 or a 0 for each option."""
    mask: int | None = None
    """The column at which a learner's observation has the action mask, if the task has one."""

    @property
    def numbers(self) -> int:
        """How many numbers of an action are continuous."""
        return self.actions - sum(self.choices)

    def mask_in(self, observation: Array) -> Array:
        """Return the action mask [..., N] in a learner's observation, or None if it has none."""
        if self.mask is None:
            return None
        return observation[..., self.mask : self.mask + sum(self.choices)]


@dataclass(frozen=True)
class Goals:
    """Where a flat observation holds its goals, and what reaching one is worth."""

    achieved: slice
    """In the newest frame."""
    desired: tuple[slice, ...]
    """In each frame of the stack, oldest first."""
    evaluator: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
    """Achieved and desired goals [..., G], info [..., K], needed [...] -> reward, terminated."""
    trends: tuple[int, ...] = ()
    """The columns in which a memory tells how the desired goal has moved."""


@dataclass(frozen=True)
class Job:
    """What a preset may depend on. The task's name is left out on purpose."""

    observations: int
    actions: int
    steps: int
    envs: int
    device_loop: bool
    picture_side: int = 0
    """The shortest side of any picture in the observation, or 0 if there is none."""
    time_limit: int | None = None
    is_plain: bool = True
    """Whether one agent learns from states, and without hindsight."""
    has_choices: bool = False


class Transition(NamedTuple):
    """Rows of experience, with leading axes [T, E] in a block."""

    observation: Array
    """[..., D] as the environment gave it, not normalized."""
    action: Array
    """[..., A] in [-1, 1] units."""
    reward: Array
    next_observation: Array
    """[..., D] the true successor, also at an episode's end."""
    terminated: Array
    """Nothing follows, so the next state is worth 0."""
    truncated: Array
    """The episode was cut short, and the next state keeps its value."""
    position: Array
    """Steps since the episode began, or -1 for a gap: a step that an environment spent resetting.

    A row continues the one before it exactly when its position is above 0.
    """
    info: Array
    """[..., K] what hindsight and limits read from `info`."""
    extras: Tree = ()
    """What `Learner.annotate` adds."""
    pictures: Tree = ()
    """[..., 2, frames, P] bytes of both observations, once set apart from the numbers."""


class ReplayState(NamedTuple):
    """All that a replay holds, divided by how it is saved."""

    rows: Tree
    """The ring [ticks, E, ...]. A row never changes once it is written."""
    demonstrations: Tree
    own: dict[str, Tree]
    """What else changes, by the name of its part."""


class Units(NamedTuple):
    """A learner's value v stands for offset + scale·v."""

    offset: Array = 0.0
    scale: Array = 1.0


class Link(IntEnum):
    """How a row of a sequence follows the row before it."""

    NONE = 0
    NEXT = 1
    START = 2
    """It begins an episode."""


class Batch(NamedTuple):
    """What one update learns from, with leading axis [B]. Observations are normalized."""

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    discount: Array
    """What the next state's value counts for: 0 after a termination."""
    extras: Tree = ()
    weight: Array = 1.0
    """Of each row in the critic's loss."""
    actor_weight: Array = 1.0
    huber: bool = False
    """Whether errors beyond 1 should count linearly."""
    pictures: Tree = ()
    """[B, 2, stack, P] as replay gives them. A learner gets their features instead."""
    raw_next_observation: Array = ()
    """The numbers of the next observation, as the environment gave them."""
    units: Units = Units()
    has_terminated: Array = True
    """Whether any episode of the run may have ended by termination."""
    links: Array = ()
    """[L, B / L] each row's `Link`, if the rows are sequences of L steps, in this layout."""


class Clock(NamedTuple):
    """Where a run stands. It is the same for all seeds, so it stays outside their `vmap`."""

    tick: Array
    """Steps that each environment had taken when the block began."""
    update: Array
    """Updates made so far."""
    progress: Array
    """The share of the schedules' horizon that had passed when the block began, at most 1."""
