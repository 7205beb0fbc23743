"""Plays a run's policy and its rivals, within what a real plant and its budget allow."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from trimtab.agent.actor_learner import AgentState
from trimtab.config.settings import RunSettings
from trimtab.core.errors import TrimtabError
from trimtab.core.randomness import Stream
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Actor, Evaluation, episode_seeds, evaluate
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.references import blind_actors, evaluate_baseline
from trimtab.policy.team import AnyPolicy
from trimtab.training.allowance import Allowance
from trimtab.training.checkpointing import RunState

Player = Callable[[Sequence[int]], Evaluation | None]
"""Plays the episodes that have these seeds."""


@dataclass
class Evaluator:
    """The simulators to evaluate on, which may be borrowed from training."""

    simulators: Simulators
    source: Source
    """What makes the simulators."""
    target: float | None
    instance: Description | None = None
    """The description of training's environment, if all of its steps count toward the budget."""
    is_borrowed: bool = False
    given: Collection[str] = ()
    """The settings that the user gave."""
    estimate: Callable[[Actor], Any] | None = None
    """Makes an `Estimate` of an offline run's policy."""
    teacher: Callable[[], Actor] | None = None
    """Makes a student's teacher, ready for one batch of episodes."""
    steps_between: int = 0
    """The fewest steps of training between evaluations, unless the user gave `eval_every`."""
    is_free: Callable[[], bool] = lambda: True
    give_back: Callable[[], None] = lambda: None


class Evaluated(Protocol):
    @property
    def step(self) -> int: ...
    def state(self) -> AgentState: ...
    def policy(self) -> AnyPolicy: ...
    def seconds(self) -> float: ...
    def ending(self) -> str | None: ...
    def say(self, text: str) -> None: ...


@dataclass
class Arena:
    session: Evaluated
    run: RunSettings
    run_state: RunState
    evaluator: Evaluator
    interruption: Interruption
    allowance: Allowance

    def play(
        self, seeds: Sequence[int], share: float = 1, actor: Actor | None = None
    ) -> Evaluation | None:
        """Play the actor, or else the latest policy."""
        actor, simulators = actor or self.session.policy(), self.evaluator.simulators
        play = partial(evaluate, actor, simulators, cap=self.run.eval_max_steps)
        try:
            return self._within_budget(play, seeds, share)
        except TrimtabError as error:
            raise type(error)(f"Evaluating at step {self.session.step:,}, {error}") from error

    def play_baseline(self, seeds: Sequence[int], share: float = 1) -> Evaluation | None:
        play = partial(evaluate_baseline, self.evaluator.source, cap=self.run.eval_max_steps)
        return self._within_budget(play, seeds, share)

    def _within_budget(
        self, play: Callable[..., Evaluation], seeds: Sequence[int], share: float = 1
    ) -> Evaluation | None:
        """Play the episodes. On an instance, play those that fit in a share of the steps left."""
        if self.left == math.inf:
            return self._outside(play, seeds, math.inf)
        parts, kept = [], self.left * (1 - share)
        for seed in seeds:
            if (most_steps := int(self.left - kept)) < self.allowance.episode:
                break
            part = self._outside(play, [seed], most_steps)
            if part.capped[0] and self.left - kept < 1:  # Its return would be too small a sum.
                break
            parts.append(part)
        return Evaluation.joined(parts) if parts else None

    def _outside(
        self, play: Callable[..., Evaluation], seeds: Sequence[int], most_steps: float
    ) -> Evaluation:
        """Play where a signal can stop the user's code, then give borrowed simulators back."""
        play = partial(play, each_step=self.interruption.check, most_steps=most_steps)
        with self.run_state.timing("eval"):
            evaluation: Evaluation = self.interruption.outside(play, seeds)
        if not self.session.ending():
            self.evaluator.give_back()
        return evaluation

    def rivals(self, policy: Evaluation, stack: ExitStack) -> dict[str, Player]:
        """Return the rivals that may play here, by their keys in a `Verdict`."""
        source, simulators = self.evaluator.source, self.evaluator.simulators
        rivals: dict[str, Player] = {"baseline": self.play_baseline} if source.baseline else {}
        # Unless it had to spare the plant, training has itself begun with random actions there.
        is_spared = rivals or source.limits or self.run.init_from or self._was_stopped
        if self._may_be_real and (is_spared or not self.evaluator.is_borrowed):
            self.session.say("The instance may be a real plant, so no random actions are tried.")
            return rivals
        if source.residual:
            others = tuple(stage for stage in source.stages if not stage.takes_baseline)
            simulators = stack.enter_context(closing(replace(source, stages=others).open(1)))
        # If a rival's episodes never end where the policy's do, a part of each shows enough.
        cap = min(self.run.eval_max_steps, max(10 * max(policy.lengths), 1_000))

        def play(actor: Actor, seeds: Sequence[int]) -> Evaluation | None:
            with suppress(TrimtabError):  # A rival that breaks the simulator must not fail the run.
                return self._within_budget(partial(evaluate, actor, simulators, cap=cap), seeds)
            return None

        def as_teacher(make: Callable[[], Actor], seeds: Sequence[int]) -> Evaluation | None:
            count = simulators.count
            parts = [play(make(), seeds[at : at + count]) for at in range(0, len(seeds), count)]
            return Evaluation.joined([*filter(None, parts)]) if all(parts) else None

        if self.evaluator.teacher:
            rivals["teacher"] = partial(as_teacher, self.evaluator.teacher)
        actors = blind_actors(simulators, self.run.seed)
        return rivals | {name: partial(play, actor) for name, actor in actors.items()}

    def topped_up(self, played: Evaluation | None, play: Player, count: int) -> Evaluation | None:
        """Add evaluation episodes up to `count`, unless an instance has too few steps left."""
        first = len(played.seeds) if played else 0
        if first >= count or self.left < (count - first) * self.allowance.episode:
            return played
        more = play(episode_seeds(self.run.seed, Stream.EVALUATION_EPISODES, count - first, first))
        return Evaluation.joined([played, more]) if played and more else played or more

    @property
    def is_done(self) -> bool:
        """Whether play must end, as it must on a real plant outside its budget or after a stop."""
        return self._may_be_real and (self.left == math.inf or self._was_stopped)

    @property
    def _may_be_real(self) -> bool:
        return self.evaluator.source.is_instance and self.evaluator.simulators.independent

    @property
    def _was_stopped(self) -> bool:
        return self.session.ending() == "stopped"

    @property
    def left(self) -> float:
        """The steps that evaluations may still take."""
        return self.allowance.left(self.session.step)
