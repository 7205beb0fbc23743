"""Goes round by round: fits a model, judges the policy on trial, and trains the next one.

A round depends on nothing but the journal and the rounds before it, so one that is cut short can
be made again.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

import numpy as np

from trimtab.assembly.modeling import suited_to
from trimtab.assembly.setup import Setup
from trimtab.assembly.variants import Variant, variant
from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.types import Weights
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.fitting.fit import Fit
from trimtab.fitting.summary import described
from trimtab.loops.change_check import packed, unpacked
from trimtab.store.trees import fill, flatten
from trimtab.training.checkpointing import first_start
from trimtab.training.on_plant import rehearsal
from trimtab.training.on_plant.judging import AT_ONCE, Trial, judged
from trimtab.training.on_plant.pilot import Orders, Pilot
from trimtab.training.on_plant.rehearsal import Candidate

ROUNDS, FEWEST_STEPS = 6, 50
EARLY_STEPS, LATE_STEPS = 25_000, 60_000
"""The steps in the model while more data will soon come, and for the policies that may stay."""


def plan_of(config: Config) -> str:
    """Say beforehand what the run will do to the plant."""
    start = "random actions" if config["baseline"] is None else "the baseline and a test signal"
    return (
        f"It learns in a model, and takes {config['steps']:,} real steps in all. It begins with "
        f"{start}. About every {_period(config):,} steps it fits the model anew, trains in that "
        "for some seconds, and tries the result."
    )


def _period(config: Config) -> int:
    return int(max(config["horizon"] // ROUNDS, FEWEST_STEPS))


class Coach:
    def __init__(
        self, setup: Setup, task: Description, source: Source, seed: int, say: Callable[[str], None]
    ) -> None:
        self._config, self._task, self._source = setup.config, task, source
        self.horizon: int = setup.config["horizon"]
        self.interface = replace(task.interface, stages=(), stack=1)
        self.seed, self._say, self._stated = seed, say, setup.experience.stated
        self._first = Variant(setup.config, setup.agent, task.interface)
        self._variants = partial(variant, self._first, task)
        self._hidden = tuple(
            task.info_keys[x.signal.column] for x in task.limits if x.signal.in_info
        )
        logs = setup.experience.get("demonstrations", []) if not self._hidden else []
        self._logs = [each.without_features(task.interface) for each in logs]
        self._baseline = references.load(source.baseline)
        self.pilot = Pilot(task, self._baseline, seed)
        state = first_start(setup.agent, seed, setup.config["init_from"]).state
        self._start = Candidate({}, self._first, state.without_rows())
        self.trials: list[Trial] = []
        self.began = 0
        """The step at which the pilot got its present orders."""
        self._held: list[Candidate] = []
        """The last two policies that have held up. The later is the incumbent."""
        self._latest = self._start if self._config["init_from"] and not source.baseline else None
        """The policy of the present orders."""
        self.pilot.give(Orders(self._latest and self._latest.policy()))

    @property
    def result(self) -> Candidate:
        """The policy to hand over. An untrained residual is the baseline itself."""
        last = None if self._task.interface.takes_baseline else self._latest
        return self._held[-1] if self._held else last or self._start

    @property
    def caveat(self) -> str | None:
        """Why the result is not to be used, if it is not."""
        if self.result is self._start and not (self._config["init_from"] or self._source.residual):
            return "the policy is untrained, as no round of learning has ended."
        if self._baseline is not None and not self._held:
            return "no policy has done better than the baseline on the plant, so keep that."
        return None

    def closing_line(self) -> str:
        if self.caveat:
            return f"Warning: {self.caveat}"
        if step := self.result.tried_to:
            return f"The policy is the one that held up on the plant until step {step:,}."
        return "The policy is the best in the final model. It has not been tried on the plant."

    def is_due(self, is_last: bool = False) -> bool:
        steps, period = len(self.pilot.journal), _period(self._config)
        if self.began >= self.horizon:  # An `Agent` may go on, with ever less to learn.
            period = max(period, self.began // 2)
        wait = 0.75 * period if not self.pilot.position else 2 * period
        return steps >= FEWEST_STEPS and steps - self.began >= (1 if is_last else wait)

    def round(
        self, is_last: bool = False
    ) -> Generator[np.ndarray | None, None, Callable[[], None]]:
        """Work piece by piece, and yield any metric sums. Return what puts the result in force."""
        pilot, task, source, tried = self.pilot, self._task, self._source, self._latest
        stop, was_withdrawn = len(pilot.journal), pilot.is_withdrawn
        recordings = [*self._logs, *pilot.journal.recordings(task.interface, stop)]
        fit = Fit(recordings, task.interface, self._stated, self._hidden, task.limit, self.seed)
        yield None
        model = described(fit, fit.model())
        yield None
        held, trial = (
            self._judged(tried, model, stop, was_withdrawn) if tried else (self._held, None)
        )
        latest = held[-1] if held else tried
        if self._config["init_from"] and not tried:
            latest = self._start
        # A policy that may replace a baseline has to be tried first, which takes more steps.
        elif not (is_last and self._baseline is not None and latest):
            latest = yield from self._trained(fit, model, stop)
            if held:
                pair = (each.policy() for each in (latest, held[-1]))
                ours, theirs = (rehearsal.standing(each, model, task, source) for each in pair)
                latest = latest if ours.outranks(theirs) else held[-1]
            if self._baseline is None and is_last:
                held = [latest]
        # No steps are left for a trial, so an `Agent` that goes on does so with what has held up.
        is_in_charge = not (is_last and self._baseline is not None and not held)
        orders = self._orders(latest if is_in_charge else None, model, stop)

        def enforce() -> None:
            self._held, self._latest, given = held, latest, orders
            self.trials += [trial] if trial else []
            if tried and pilot.is_withdrawn and not was_withdrawn:  # It went on during the round.
                self._say(f"step {len(pilot.journal):,}: The policy is withdrawn, as {AT_ONCE}.")
                self._held = [each for each in held if each.born != tried.born]
                given = (
                    orders._replace(policy=None) if latest and latest.born == tried.born else orders
                )
            self.began = len(pilot.journal)
            pilot.give(given)

        return enforce

    def snapshot(self, of_pilot: Weights) -> Weights:
        """Add all else to the pilot's snapshot. No round may end meanwhile."""
        kept, orders = [*self._held, *filter(None, [self._latest])], self.pilot.orders
        about = {
            "candidates": [[each.chosen, each.born, each.tried_to, each.lead] for each in kept],
            "held": len(self._held),
            "orders": [orders.policy is not None, *orders[1:-1]],
            "model": orders.model and orders.model.about,
            **{"trials": self.trials, "began": self.began},
        }
        count = int(of_pilot["pilot/counts"][0])
        arrays = {"candidates": [each.state for each in kept]}
        arrays |= {"journal": self.pilot.journal.between(0, count) if count else ()}  # type: ignore[dict-item]
        model = flatten(orders.model.arrays if orders.model else (), "model/")
        return of_pilot | model | flatten(arrays) | {"coach": packed(about)}

    def restore(self, saved: Weights) -> None:
        about, kept, model = unpacked(saved["coach"]), [], None
        for index, (chosen, *record) in enumerate(about["candidates"]):
            own = self._variants(chosen)
            state = fill(own.agent.init(0).without_rows(), saved, f"candidates/{index}/")
            kept.append(Candidate(chosen, own, state, *record))
        self._held, self._latest = kept[: about["held"]], kept[-1] if kept else None
        self.trials, self.began = about["trials"], about["began"]
        if about["model"]:
            arrays = {k[6:]: x for k, x in saved.items() if k.startswith("model/")}
            model = PlantModel(self.interface, arrays, self._stated, self._hidden, about["model"])
        has_policy, signal, lead, floor = about["orders"]
        self.pilot.give(
            Orders(kept[-1].policy() if has_policy else None, signal, lead, floor, model)
        )
        self.pilot.restore(saved)

    def _judged(
        self, tried: Candidate, model: PlantModel, stop: int, was_withdrawn: bool
    ) -> tuple[list[Candidate], Trial | None]:
        """Judge the policy of the present orders. Return those that have then held up."""
        others = [each for each in self._held if each.born != tried.born]
        is_brief = stop - self.began < _period(self._config) / 3 and not was_withdrawn
        if is_brief or not self.pilot.orders.policy:
            return self._held, None
        rival = others[-1].policy() if others and not tried.tried_to else None
        steps = self.pilot.journal.between(self.began, stop)
        trial = judged(steps, stop, was_withdrawn, model, self._baseline, rival, tried.lead)
        self._say(f"step {stop:,}: {trial['text']}")
        gain = trial["earned"] - (trial["by_baseline"] or 0)
        tried = tried._replace(tried_to=stop, lead=tried.lead + gain)
        return [*others, *[tried] * trial["held_up"]][-2:], trial

    def _trained(
        self, fit: Fit, model: PlantModel, stop: int
    ) -> Generator[np.ndarray | None, None, Candidate]:
        free, has_baseline = self._config["adapt"] or (), self._baseline is not None
        chosen = suited_to(fit, model, free, has_baseline)
        chosen = {name: value for name, value in chosen.items() if value != self._config[name]}
        if chosen.get("memory") and "n_step" in free:  # As those settings imply in any other run.
            chosen["n_step"] = 1 if "smoothness" in chosen else 3
        own, seed = self._variants(chosen), episode_seed(self.seed, Stream.CHALLENGERS, stop)
        steps = LATE_STEPS if stop > self.horizon * 0.55 else EARLY_STEPS
        state = yield from rehearsal.trained(own, model, self._task, self._source, steps, seed)
        return Candidate(chosen, own, state, born=stop)

    def _orders(self, latest: Candidate | None, model: PlantModel, stop: int) -> Orders:
        steps = self.pilot.journal.between(0, stop)
        floor = Orders().floor
        if len(rewards := steps.reward[~steps.by_policy]) and self._baseline is not None:
            # Twice what the baseline falls short of its best steps between two rounds.
            best = float(np.quantile(rewards, 0.9))
            floor = best, 2 * float(best - rewards.mean()) * _period(self._config) or np.inf
        signal, lead = float(stop < self.horizon), model.about["dead_steps"] + 2
        return Orders(latest and latest.policy(), signal, lead, floor, model)
