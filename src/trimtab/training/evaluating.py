"""Evaluates one seed's policy, keeps its best, confirms that it has solved, and judges it."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trimtab.config.settings import RunSettings
from trimtab.core.randomness import Stream
from trimtab.envs.remaking import Remakable
from trimtab.envs.simulators.absent import NoSimulators
from trimtab.monitor.evaluation import Evaluation, episode_seeds
from trimtab.monitor.standing import Standing
from trimtab.monitor.verdict import (
    EPISODES_FOR_A_WIN,
    FEWEST_EPISODES,
    RIVALS,
    Advantage,
    Verdict,
    confirm,
    episodes_wanted,
    listed,
)
from trimtab.policy.file import BEST
from trimtab.training.arena import Arena, Evaluated, Evaluator
from trimtab.training.checkpointing import CheckpointManager, RunState


@dataclass
class EvaluationManager:
    """Runs one seed's evaluations, and records their results in `run_state`."""

    session: Evaluated
    run: RunSettings
    run_state: RunState
    evaluator: Evaluator
    checkpoints: CheckpointManager
    arena: Arena
    baseline: Evaluation | None = None
    _latest: tuple[int, Evaluation | None] | None = None

    def __post_init__(self) -> None:
        if self.run_state.solved and self.run_state.solved["target"] != self.evaluator.target:
            self.run_state.solved = None
        was_evaluated = self._can_play and self.run_state.evaluated_at >= 0
        self.lacks_best = was_evaluated and self.checkpoints.best is None

    def restore_best(self) -> None:
        self.lacks_best = False
        self.session.say(f"{BEST} is missing or damaged. The best policy is chosen from here on.")
        if evaluation := self.arena.play(self._seeds):
            self._offer(evaluation)

    def evaluate(self) -> Evaluation | None:
        """Evaluate the policy. Return None with no simulator, or no steps left for an episode."""
        session, run_state, evaluator = self.session, self.run_state, self.evaluator
        if evaluator.estimate and session.step:
            with run_state.timing("eval"):
                estimate = evaluator.estimate(session.policy())
            run_state.estimate = estimate._asdict()
            session.say(f"step {session.step:,}: {estimate}")
        if not self._can_play:
            run_state.evaluated_at = session.step
            self.checkpoints.offer_unrated(session.policy())
            return None
        if evaluator.source.baseline is not None and not self.baseline:
            self.baseline = self.arena.play_baseline(self._seeds, share=0.5)
            session.say(f"baseline: {self.baseline or 'no whole episode'}")
        if not (evaluation := self.arena.play(self._seeds)):
            session.say(f"step {session.step:,}: no whole episode fits in the steps that are left")
            self._latest = session.step, None
            if run_state.evaluated_at != session.step:
                run_state.standing = run_state.eval_return = run_state.advantage = None
            if self.checkpoints.best is None:
                self.checkpoints.offer_unrated(session.policy())
            run_state.evaluated_at = session.step
            return None
        self._latest, standing = (session.step, evaluation), self._offer(evaluation)
        if self.baseline:
            run_state.advantage = Advantage.of(evaluation, self.baseline).figures
        run_state.evaluated_at, run_state.standing = session.step, standing._asdict()
        run_state.eval_return = evaluation.mean
        if not run_state.richest or standing.score > run_state.richest["score"]:
            run_state.richest = run_state.standing
        session.say(f"step {session.step:,}: {evaluation}")
        if not standing.faults:
            self.consider(evaluation.score)
        return evaluation

    def score_on_stage(self, env_kwargs: dict[str, Any]) -> Standing:
        """Evaluate the policy on a stage of the curriculum, then go back to the final task."""
        simulators = self.evaluator.simulators
        assert isinstance(simulators, Remakable)
        every = list(range(simulators.count))
        simulators.remake(every, env_kwargs)
        try:
            played = self.arena.play(self._seeds)
        finally:
            simulators.remake(every, {})
        assert played  # Only an instance can run out of steps, and it has no curriculum.
        return Standing.of(played)

    def consider(self, score: float) -> None:
        target = self.evaluator.target
        if target is not None and score >= target and not self.run_state.solved:
            self.run_state.needs_confirming = True

    def confirm(self) -> None:
        """Test the target on new episodes, since the score that passed it may have been luck."""
        run, run_state, target = self.run, self.run_state, self.evaluator.target
        first = run_state.confirmation_episodes

        def play(count: int) -> Evaluation | None:
            nonlocal first
            seeds = episode_seeds(run.seed, Stream.CONFIRMATION_EPISODES, count, first)
            first += count
            return self.arena.play(seeds, share=0.5)  # The last evaluation needs steps too.

        is_solved, played = False, None
        if target is not None:
            # Once faults have been seen, a few clean episodes may be mere luck.
            episodes = max(run.solve_episodes, EPISODES_FOR_A_WIN * run_state.has_had_faults)
            longest = self.evaluator.simulators.description.limit or run_state.longest
            is_solved, played = confirm(play, target, episodes, self.baseline, longest)
        run_state.confirmation_episodes = first
        run_state.needs_confirming, run_state.recent_returns = False, []
        if played is None or target is None:
            return
        run_state.has_had_faults |= bool(self._offer(played).faults)
        step, seconds = self.session.step, round(self.session.seconds(), 3)
        if is_solved:
            figures = {"target": target, "return": played.score}
            run_state.solved = figures | {"steps": step, "seconds": seconds}
        verdict = "reaches" if is_solved else "falls short of"
        is_open = not is_solved and played.score >= target
        text = f"confirmation {'does not establish' if is_open else verdict} {target:g}"
        self.session.say(f"step {step:,}: {text}, with {played}" + f". {played.endings}" * is_open)

    def judge(self) -> Verdict | None:
        """Play the policy and its rivals on the same episodes, adding more while that helps."""
        if not self._can_play:
            if not self.evaluator.instance:
                self.session.say("With no simulator, no episode shows how the policy compares.")
            return None
        is_fresh = self._latest and self._latest[0] == self.session.step
        if not is_fresh and self.arena.left < math.inf:
            self.session.say("The instance has too few steps left to train with.")
            return None
        policy = self._latest[1] if self._latest and is_fresh else self.evaluate()
        if policy is None:
            return None
        run_state, missing, count = self.run_state, [], len(policy.seeds)
        rivals: dict[str, Evaluation] = {}
        fewest = count if "eval_episodes" in self.evaluator.given else FEWEST_EPISODES
        # Beyond the usual episodes, a comparison takes no more steps than training did.
        room = self.session.step // (2 * max(*policy.lengths, 1))
        with ExitStack() as stack:
            for name, play in self.arena.rivals(policy, stack).items():
                theirs, wanted = self.baseline if name == "baseline" else None, max(fewest, count)
                rivals |= {name: theirs} if theirs else {}
                while wanted and not self.arena.is_done:
                    policy = self.arena.topped_up(policy, self.arena.play, wanted) or policy
                    if not (theirs := self.arena.topped_up(theirs, play, wanted)):
                        missing.append(RIVALS[name])
                        break
                    rivals[name] = theirs
                    outcome = Verdict(policy, rivals).advantages[name].outcome
                    more = episodes_wanted(name, outcome, room)
                    wanted = more if more > wanted else 0
        if missing:
            is_limited = self.arena.left < math.inf
            cause = "too few steps are left" if is_limited else "the simulator failed"
            self.session.say(f"There is no comparison with {listed(missing)}, as {cause}.")
        if len(policy.seeds) > count:
            self.session.say(f"step {self.session.step:,}, with more episodes: {policy}")
            run_state.standing = (standing := Standing.of(policy))._asdict()
            if run_state.solved and standing.faults:
                run_state.solved, run_state.has_had_faults = None, True
                self.session.say("So the task is not solved after all.")
                self.evaluator.give_back()
        richest = Standing(**run_state.richest) if run_state.richest else None
        earlier = [each for each in (self.checkpoints.best, richest) if each]
        verdict = Verdict(policy, rivals, earlier, run_state.successes)
        if "baseline" in rivals:
            run_state.advantage = verdict.advantages["baseline"].figures
        return verdict

    @property
    def _can_play(self) -> bool:
        return not isinstance(self.evaluator.simulators, NoSimulators)

    @cached_property
    def _seeds(self) -> list[int]:
        return episode_seeds(self.run.seed, Stream.EVALUATION_EPISODES, self.run.eval_episodes)

    def _offer(self, evaluation: Evaluation) -> Standing:
        standing = Standing.of(evaluation)
        self.checkpoints.offer(self.session.policy(), standing)
        return standing
