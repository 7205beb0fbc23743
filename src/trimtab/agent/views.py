"""How the frames of a team look to a learner: agent by agent, or all agents as one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Transition, namespace
from trimtab.spaces.roster import Seats


class View(Protocol):
    @property
    def columns(self) -> int:
        """How many of the learner's environments each real one makes."""

    def now(self, seats: list[Seats], position: Array) -> tuple[Array, Array, Array]:
        """Return observations, positions, and whether each needs an action."""

    def rows(self, before: list[Seats], after: list[Seats], joint: Transition) -> Transition:
        """Return the learner's block. `joint` has only the actions of this view's agents."""


@dataclass(frozen=True)
class PerAgentView:
    """Each agent of one group is an environment, with a gap wherever it did not move."""

    group: int
    columns: int

    def now(self, seats: list[Seats], position: Array) -> tuple[Array, Array, Array]:
        own = seats[self.group]
        observation = own.observation.reshape((-1, own.observation.shape[-1]))
        return observation, own.position.ravel(), own.deciding.ravel() > 0

    def rows(self, before: list[Seats], after: list[Seats], joint: Transition) -> Transition:
        then, now = before[self.group], after[self.group]
        moved = now.moved > 0
        rows = Transition(
            then.observation,
            joint.action.reshape((*moved.shape, -1)),
            now.reward,
            now.successor,
            now.terminated > 0,
            (now.truncated > 0) | (joint.truncated[..., None] & moved),
            jnp.where(moved, then.position, -1).astype(np.int32),
            jnp.zeros((*moved.shape, 0)),
        )
        lead = (len(moved), moved.shape[1] * self.columns)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[3:]), rows)


@dataclass(frozen=True)
class JointView:
    """One environment with a reward for each agent. It observes all agents, then who is present."""

    columns = 1

    def now(self, seats: list[Seats], position: Array) -> tuple[Array, Array, Array]:
        observation = _side_by_side([s.observation for s in seats], [s.deciding for s in seats])
        return observation, position, np.ones(len(position), bool)

    def rows(self, before: list[Seats], after: list[Seats], joint: Transition) -> Transition:
        def each(seats: list[Seats], name: str) -> Array:
            return jnp.concatenate([getattr(own, name) for own in seats], -1)

        # An agent that joins has no successor, and one that ends may have started again.
        successors = [jnp.where(s.moved[..., None] > 0, s.successor, s.observation) for s in after]
        terminated, present = each(after, "terminated") > 0, each(before, "deciding")
        remaining = jnp.maximum(each(after, "deciding"), each(after, "moved")) * ~terminated
        # The youngest life sets the position, so that no n-step return runs into a new one.
        ages = jnp.where(present > 0, each(before, "position"), np.inf).min(-1)
        return Transition(
            _side_by_side([own.observation for own in before], [present]),
            joint.action,
            each(after, "reward"),
            _side_by_side(successors, [remaining]),
            terminated,
            (each(after, "truncated") > 0) | joint.truncated[..., None],
            jnp.where(present.any(-1), ages, 0).astype(np.int32),
            present,
        )


def _side_by_side(observations: list[Array], flags: list[Array]) -> Array:
    flat = [own.reshape((*own.shape[:-2], -1)) for own in observations]
    return namespace(flat[0]).concatenate([*flat, *flags], axis=-1)
