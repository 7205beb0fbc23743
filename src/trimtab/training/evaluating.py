"""Rates one seed's policy: its evaluations, its best, its baseline, and whether it has solved."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from trimtab.agent.actor_learner import AgentState
from trimtab.config.settings import RunSettings
from trimtab.core.errors import TrimtabError
from trimtab.core.randomness import Stream
from trimtab.envs.simulators.absent import NoSimulators
from trimtab.monitor.comparison import Advantage
from trimtab.monitor.evaluation import Evaluation, Evaluator, episode_seeds, evaluate
from trimtab.monitor.signals import Interruption
from trimtab.store.policies.file import BEST
from trimtab.store.policies.policy import AnyPolicy
from trimtab.training.checkpointing import CheckpointManager, RunState
from trimtab.training.curriculum import Curriculum


class Evaluated(Protocol):
    @property
    def step(self) -> int: ...
    def state(self) -> AgentState: ...
    def policy(self) -> AnyPolicy: ...
    def seconds(self) -> float: ...
    def ending(self) -> str | None: ...
    def say(self, text: str) -> None: ...


@dataclass
class EvaluationManager:
    """What it finds goes into `run_state`."""

    session: Evaluated
    run: RunSettings
    run_state: RunState
    evaluator: Evaluator
    checkpoints: CheckpointManager
    interruption: Interruption
    baseline: Evaluation | None = None
    lacks_best: bool = False

    def __post_init__(self) -> None:
        if self.run_state.solved and self.run_state.solved["target"] != self.evaluator.target:
            self.run_state.solved = None

    def begin(self) -> None:
        was_evaluated = self._can_play and self.run_state.evaluated_at >= 0
        self.lacks_best = was_evaluated and not self.checkpoints.has_best

    def restore_best(self) -> None:
        self.lacks_best = False
        self.session.say(f"{BEST} is missing or damaged. The best policy is chosen from here on.")
        self._play(self._seeds)

    def evaluate(self) -> Evaluation | None:
        """None where there is no simulator."""
        session, run_state, evaluator = self.session, self.run_state, self.evaluator
        if evaluator.estimate:
            with run_state.timing("eval"):
                estimate = evaluator.estimate(session.policy(), session.state())
            run_state.estimate = estimate._asdict()
            if session.step:  # An untrained critic says nothing.
                session.say(f"step {session.step:,}: {estimate}")
        if not self._can_play:
            run_state.evaluated_at = session.step
            self.checkpoints.offer_unrated(session.policy())
            return None
        if evaluator.play_baseline and not self.baseline:
            with run_state.timing("eval"):
                self.baseline = self.interruption.outside(evaluator.play_baseline, self._seeds)
            session.say(f"baseline: {self.baseline}")
        evaluation = self._play(self._seeds)
        if self.baseline:
            run_state.advantage = Advantage.of(evaluation, self.baseline)._asdict()
        run_state.evaluated_at, run_state.eval_return = session.step, evaluation.mean
        session.say(f"step {session.step:,}: {evaluation}")
        if not evaluation.breach_rate:
            self.consider(evaluation.score)
        return evaluation

    def score_on_stage(self, curriculum: Curriculum) -> float:
        """On the stage that is being trained."""
        simulators, run_state = self.evaluator.simulators, self.run_state
        with run_state.timing("eval"), curriculum.staged(simulators, run_state.stage):
            arguments = self.session.policy(), simulators, self._seeds, self.run.eval_max_steps
            score: float = self.interruption.outside(evaluate, *arguments).score
        return score

    def consider(self, score: float) -> None:
        target = self.evaluator.target
        if target is not None and score >= target and not self.run_state.solved:
            self.run_state.needs_confirming = True

    def confirm(self) -> None:
        """Plays new episodes, since the score that passed the target may have been luck."""
        run, run_state, target = self.run, self.run_state, self.evaluator.target
        count, played = run.solve_episodes, run_state.confirmation_episodes
        evaluation = self._play(
            episode_seeds(run.seed, Stream.CONFIRMATION_EPISODES, count, played)
        )
        run_state.confirmation_episodes += count
        run_state.needs_confirming, run_state.recent_returns = False, []
        step = self.session.step
        if target is not None and evaluation.score >= target and not evaluation.breach_rate:
            run_state.solved = {
                "target": target,
                "return": evaluation.score,
                "steps": step,
                "seconds": round(self.session.seconds(), 3),
            }
        verdict = "reaches" if run_state.solved else "falls short of"
        self.session.say(f"step {step:,}: confirmation {verdict} {target:g}, with {evaluation}")

    @property
    def _can_play(self) -> bool:
        return not isinstance(self.evaluator.simulators, NoSimulators)

    @cached_property
    def _seeds(self) -> list[int]:
        return episode_seeds(self.run.seed, Stream.EVALUATION_EPISODES, self.run.eval_episodes)

    def _play(self, seeds: list[int]) -> Evaluation:
        with self.run_state.timing("eval"):
            policy, simulators = self.session.policy(), self.evaluator.simulators
            arguments = policy, simulators, seeds, self.run.eval_max_steps, self.interruption.check
            try:
                evaluation: Evaluation = self.interruption.outside(evaluate, *arguments)
            except TrimtabError as error:
                raise type(error)(f"Evaluating at step {self.session.step:,}, {error}") from error
            self.checkpoints.offer(policy, evaluation.score, evaluation.breach_rate)
        if not self.session.ending():
            self.evaluator.give_back()
        return evaluation
