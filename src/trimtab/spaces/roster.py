"""The frame of a team, which holds all that is known of each agent after a step.

The loops treat a team as one environment with this frame, and so need to know nothing of agents.
"""

from dataclasses import dataclass
from typing import NamedTuple

from trimtab.core.types import Array


class Seats(NamedTuple):
    """The part of a frame for the n agents of one group. Each is [..., n] unless it says more."""

    observation: Array
    """[..., n, D] what the agent acts on, or last acted on."""
    successor: Array
    """[..., n, D] where its last action led. After its end, a new life may have begun since."""
    deciding: Array
    """Whether it needs an action now."""
    position: Array
    """The transitions of its life so far."""
    moved: Array
    """Whether one of its transitions ended in this step. If not, the rest are 0."""
    reward: Array
    terminated: Array
    truncated: Array


SCALARS = len(Seats._fields) - 2


class Group(NamedTuple):
    """Agents that share their spaces and their policy."""

    agents: int
    observations: int
    actions: int


@dataclass(frozen=True)
class Roster:
    groups: tuple[Group, ...]

    @property
    def frame_size(self) -> int:
        return sum(group.agents * (2 * group.observations + SCALARS) for group in self.groups)

    def seats(self, frames: Array) -> list[Seats]:
        """Return views into frames [..., F], one for each group."""
        seats, start = [], 0
        for agents, size, _ in self.groups:
            block = frames[..., start : (start := start + agents * (2 * size + SCALARS))]
            block = block.reshape((*frames.shape[:-1], agents, -1))
            scalars = (block[..., 2 * size + index] for index in range(SCALARS))
            seats.append(Seats(block[..., :size], block[..., size : 2 * size], *scalars))
        return seats
