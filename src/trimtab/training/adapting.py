"""Reviews a run of `auto` now and then, tries a challenger, and keeps the better of the two.

Reviews go by the horizon and by the training rows, so neither a stop nor `eval_every` changes them.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from trimtab.adapt.evidence import Evidence
from trimtab.adapt.handover import latest, restaged, taught
from trimtab.adapt.progress import Level, Progress
from trimtab.adapt.remedies import Remedies, Remedy
from trimtab.adapt.spread import harmless_spread
from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.assembly.variants import Variant, Variants
from trimtab.config.request import Config
from trimtab.core.errors import TrimtabError
from trimtab.core.randomness import Stream
from trimtab.core.types import Transition
from trimtab.loops.base import Counters, Loop, Start
from trimtab.monitor.evaluation import Actor, Evaluation, episode_seeds
from trimtab.monitor.verdict import Advantage
from trimtab.spaces.actions import Bounds
from trimtab.spaces.observations import figure
from trimtab.store.choices import Choice, in_force, shown
from trimtab.training.arena import Arena
from trimtab.training.checkpointing import CheckpointManager, RunState, first_start

FEWEST_STEPS, LONGEST_WAIT = 2_000, 25_000
"""The least that a review or a trial goes by, and the most steps between reviews."""
MOST_TAUGHT, MOST_MEASURED = 50_000, 12_000
"""The rows that an agent takes over, and that evidence is drawn from."""
PROBES, EPISODES, MOST_EPISODES = 4, 8, 32
MARGIN, MARGIN_FOR_A_STATE = 0.05, 0.25
"""The share that a win has to add to what the run has gained. A state is a burden to the user."""
_NO_WIN = {"beats": "too small a gain", "ends early": "only from ending early"}


class Adapted(Protocol):
    loop: Loop

    @property
    def step(self) -> int: ...
    def say(self, text: str) -> None: ...
    def save(self) -> None: ...
    def switch(self, start: Start) -> None: ...


@dataclass
class Adapter:
    session: Adapted
    run_state: RunState
    checkpoints: CheckpointManager
    variants: Variants
    arena: Arena

    def next_stop(self) -> int:
        """Return the step of the next review, or the one at which a trial is judged."""
        if trial := self.run_state.trial:
            return trial["step"] + self._trial_steps
        period = min(max(self._horizon // 10, FEWEST_STEPS), LONGEST_WAIT)
        return self.run_state.reviewed_at + max(period, 2 * self._config["warmup"])

    def attend(self) -> None:
        run_state, step = self.run_state, self.session.step
        if step < self.next_stop() or not self.arena.evaluator.is_free():
            return
        if trial := run_state.trial:
            self._judge(trial)
        elif self._has_room and (remedy := next(self._remedies(), None)):
            self._begin(remedy)
        else:
            run_state.reviewed_at, run_state.is_examined = step, True

    def _remedies(self) -> Iterator[Remedy]:
        """Yield the untried remedies that the signs call for, without any given setting."""
        config, tried = self._config, {choice["remedy"] for choice in self.run_state.choices}
        free = config["adapt"]
        for remedy in self._called_for():
            settings = {k: v for k, v in remedy.settings.items() if k in free and v != config[k]}
            if remedy.name not in tried and next(iter(remedy.settings)) in settings:
                yield remedy._replace(settings=settings)

    def _called_for(self) -> Iterator[Remedy]:
        run_state, ring, ticks = self.run_state, self._ring(), self.session.loop.counters.tick
        if not ticks:
            return
        light = ring._replace(observation=(), action=(), next_observation=(), info=())
        rows, envs = latest(light, ticks, ticks), ring.position.shape[1]
        longest = max(run_state.longest, int(rows.position.max()) + 1)
        if run_state.first_level is None:
            warmup = max(self._config["warmup"], FEWEST_STEPS // 4) // envs + 1
            first = Transition._make(field[:warmup] for field in rows)
            run_state.first_level = list(Level.of(first, longest))
        progress = Progress(rows, Level(*run_state.first_level), longest)
        threshold = self.arena.evaluator.simulators.description.reward_threshold
        is_stuck = progress.has_stalled and (threshold is None or progress.latest.total < threshold)
        if run_state.is_examined and not (is_stuck or progress.has_few_episodes):
            return
        remedies = Remedies(
            self._config, self.checkpoints.interface.bounds, self._evidence(ring, ticks), progress
        )
        if not run_state.is_examined:
            yield from remedies.from_the_task(lambda: self._spread(progress))
        elif progress.has_few_episodes:
            yield from remedies.for_few_episodes()
        # A first review has seen too little of learning to call it a stall.
        if is_stuck and run_state.reviewed_at:
            yield from remedies.for_a_stall()

    def _evidence(self, ring: Transition, ticks: int) -> Evidence:
        interface = self.checkpoints.interface
        rows = latest(ring, ticks, MOST_MEASURED // ring.position.shape[1] + 1)
        public = interface.layout.public
        seen = {name: public(getattr(rows, name)) for name in ("observation", "next_observation")}
        is_reading = np.arange(interface.frame_size) < interface.features.start
        return Evidence(rows._replace(**seen), public(np.tile(is_reading, interface.stack)))

    def _spread(self, progress: Progress) -> tuple[str, float] | None:
        bounds, seeds = self.checkpoints.interface.bounds, self._seeds(PROBES)
        if "focus.scale" not in self._config["adapt"] or self._config["focus.scale"]:
            return None

        def play(actor: Actor) -> Evaluation | None:
            with suppress(TrimtabError):  # A probe that breaks the simulator must not end the run.
                return self.arena.play(seeds, 0.05, actor)
            return None

        returns = progress.first.total, progress.latest.total
        return harmless_spread(bounds, play, *returns) if isinstance(bounds, Bounds) else None

    def _begin(self, remedy: Remedy) -> None:
        session, run_state = self.session, self.run_state
        session.save()  # What a lost trial goes back to.
        verb = "tries" if remedy.needs_trial else "starts again with"
        session.say(
            f"step {session.step:,}: {remedy.reason}. auto {verb} {shown(remedy.settings)}."
        )
        choice = Choice(
            step=session.step, remedy=remedy.name, reason=remedy.reason, settings=remedy.settings,
            outcome="on trial" if remedy.needs_trial else "kept",
        )  # fmt: skip
        run_state.choices.append(choice)
        run_state.reviewed_at = session.step
        new = self.variants(in_force(run_state.choices, with_trial=True))
        rows = self._rows_for(new, session.step * remedy.keeps_rows)
        counters = replace(session.loop.counters, tick=0, origin=session.step - rows.position.size)
        self.checkpoints.challenge(new.agent, new.interface, session.loop.state(0))
        if not remedy.needs_trial:
            self.checkpoints.promote(len(run_state.choices))
        self._go_on(new, first_start(new.agent, self._seed, None).state, counters, rows)

    def _judge(self, trial: Choice) -> None:
        session, run_state, checkpoints = self.session, self.run_state, self.checkpoints
        step, (lead, figures) = session.step, self._lead()
        assert run_state.first_level
        # Under a cost, the warm-up's return may be thousands of times any policy's.
        gained = min(abs(figures[1] - Level(*run_state.first_level).total), abs(figures[1]))
        margin = gained * (MARGIN_FOR_A_STATE if "memory" in trial["settings"] else MARGIN)
        wins = lead.outcome == "beats" and (lead.mean or 0) > margin
        result = "The challenger earns {} against {}".format(*map(figure, figures))
        if not wins and figures[0] > figures[1]:
            result += f", which is {_NO_WIN.get(lead.outcome, 'not clearly more')}"
        result = result if lead.mean is not None else "The challenger could not be compared"
        verb = "keeps" if wins else "goes back to the policy without"
        session.say(f"step {step:,}: {result}. auto {verb} {shown(trial['settings'])}.")
        trial["outcome"], run_state.reviewed_at = "kept" if wins else "dropped", step
        if wins:
            checkpoints.promote(len(run_state.choices))
            session.save()
            return
        old = self.variants(in_force(run_state.choices))
        # The rows of a challenger that is about as good make up for the time that it took.
        is_close = lead.outcome != "loses" or -(lead.mean or 0) < 2 * MARGIN * gained
        rows = self._rows_for(old, (step - trial["step"]) * is_close)
        start = checkpoints.withdraw()
        counters = replace(session.loop.counters, tick=start.counters.tick, origin=0)
        self._go_on(old, start.state, counters, rows)

    def _lead(self) -> tuple[Advantage, list[float]]:
        """Play both policies on the same episodes. Return the challenger's lead, and the means."""
        state, step = self.session.loop.state(0), self.session.step
        actors = self.checkpoints.challenger(state, step), self.checkpoints.policy(state, step)
        played: list[list[Evaluation]] = [[], []]
        lead, means, first = Advantage(None, None, None, "too few"), [0.0, 0.0], 0
        while first < MOST_EPISODES:
            seeds = self._seeds(max(2 * first, EPISODES))[first:]
            ours, theirs = (self.arena.play(seeds, 0.2, actor) for actor in actors)
            if not (ours and theirs):
                break
            played = [[*played[0], ours], [*played[1], theirs]]
            ours, theirs = map(Evaluation.joined, played)
            lead, means, first = (
                Advantage.of(ours, theirs),
                [ours.mean, theirs.mean],
                first + len(seeds),
            )
            if lead.outcome != "unclear" or (lead.mean or 0) <= 0:
                break
        return lead, means

    def _rows_for(self, heir: Variant, count: int) -> Transition:
        """Return up to `count` of the latest rows, in whole blocks and as the heir sees them."""
        ring, written = self._ring(), self.session.loop.counters.tick
        size, envs = ring.position.shape
        ticks = min(min(count, MOST_TAUGHT) // envs, written, size)
        ticks -= ticks % heir.agent.block
        # Stages need each episode from its beginning.
        rows = latest(ring, written, ticks and ticks + int(np.asarray(ring.position).max()))
        rows = restaged(rows, self.checkpoints.interface, heir.interface)
        return Transition._make(field[len(field) - ticks :] for field in rows)

    def _go_on(
        self, variant: Variant, state: AgentState, counters: Counters, rows: Transition
    ) -> None:
        assert isinstance(variant.agent, ActorLearner)
        counters.learned = counters.step
        with self.run_state.timing("learn"):
            state = taught(variant.agent, state, counters, self._config["horizon"], rows)
        self.session.switch(Start(self._seed, state, counters, None))
        self.session.save()

    def _ring(self) -> Transition:
        ring: Transition = self.session.loop.state(0, with_rows=True).stores.rows
        return ring

    def _seeds(self, count: int) -> list[int]:
        return episode_seeds(self._seed, Stream.TRIAL_EPISODES, count)

    @property
    def _seed(self) -> int:
        return self.run_state.agent_seed(self.arena.run.seed)

    @property
    def _config(self) -> Config:
        return self.variants({}).config.changed(**in_force(self.run_state.choices))

    @property
    def _horizon(self) -> int:
        """The steps that the run is expected to take."""
        run, longest = self.arena.run, self.run_state.longest
        by_episodes = run.episodes * (longest or 1) if run.episodes else math.inf
        return int(min(run.horizon or 0, by_episodes))

    @property
    def _has_room(self) -> bool:
        """Whether the budget has as many steps again as a trial takes."""
        run, step, episodes = self.arena.run, self.session.step, self.run_state.episodes
        end: float = max(self._horizon, run.steps or 0) - self.arena.allowance.spent
        if run.episodes and episodes:
            end = min(end, step * run.episodes / episodes)
        return step + 2 * self._trial_steps <= end

    @property
    def _trial_steps(self) -> int:
        return max(self._horizon // 8, FEWEST_STEPS)
