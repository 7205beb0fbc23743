"""Labels a student's own steps with what a teacher would have done, as DAgger does."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, Settings, setting
from trimtab.core.types import Array, Transition, Tree, clip
from trimtab.policy.chain import Chain
from trimtab.policy.loaded import Policy
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import State


@dataclass(frozen=True, eq=False)
class Teaching:
    policy: Policy
    student: Interface
    columns: np.ndarray
    """[R] where the student's frame has each number of the teacher's reading."""
    shifts: np.ndarray
    """[R] what to add to those, where the two measure from other origins."""
    teacher: str | None = setting(
        None,
        "A run folder or a policy file to imitate, on the new policy's own episodes.",
        needs=Needs.SIMULATOR | Needs.ONE_AGENT,
        is_path=True,
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        if not (settings["teacher"] and settings.on_policy):
            return {}
        # Labels are exact, so far larger steps are safe than under a policy gradient.
        return {"initial_std": 0.3, "learning_rate": 3e-3, "final_rate": 0.02, "recurrent_rate": 1}

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if settings["teacher"] and "clip_range" not in settings:
            yield "teacher needs the algorithm auto or ppo."
        if settings["teacher"] and settings["residual"]:
            yield "teacher does not work with residual. The student learns the whole action."

    def init(self, envs: int) -> State:
        return self.chain.start(envs)

    def labeled(self, state: State, block: Transition) -> tuple[State, Transition]:
        """Put the teacher's actions into a raw block. Its state follows what the student did."""
        chain, student = self.chain, self.student
        now, later = (
            x[..., -student.frame_size :] for x in (block.observation, block.next_observation)
        )
        applied = later[..., student.last_action] if student.added else clip(block.action, 1)

        def step(state: State, row: Tree) -> tuple[State, Tree]:
            reading, action, position = row
            state = {name: jnp.where(position[:, None] > 0, x, 0) for name, x in state.items()}
            observation, state = chain.observe(state, reading)
            return chain.track(state, action), (observation, state)

        rows = self.readings(now), applied, block.position
        state, (observations, states) = jax.lax.scan(step, state, rows)
        actions = chain.act(states, self.policy.unit_actions(observations))
        return state, block._replace(action=clip(actions, 1))

    def readings(self, frames: Array) -> Array:
        """Map the student's frames [..., F] to the teacher's readings [..., R]."""
        return frames[..., self.columns] + self.shifts

    @cached_property
    def chain(self) -> Chain:
        """The teacher's stages as they were in its training, with no screening and no trim."""
        return Chain(self.policy.interface, weights=self.policy.weights)


class Teacher:
    """Plays one batch of episodes as the teacher, from the student's observations."""

    chain = None

    def __init__(self, teaching: Teaching) -> None:
        self._teaching, self._state = teaching, State()

    def act_in(self, theirs: Interface, stacked: np.ndarray) -> np.ndarray:
        teaching, chain = self._teaching, self._teaching.chain
        reading = teaching.readings(stacked[:, -theirs.frame_size :])
        observation, state = chain.observe(self._state or chain.start(len(stacked)), reading)
        action = chain.act(state, teaching.policy.unit_actions(observation))
        self._state = chain.track(state, action)
        return np.asarray(action)
