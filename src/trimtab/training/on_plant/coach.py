"""Goes round by round: fits a model, judges the policy on trial, and trains the next one.

A round depends on nothing but the journal and the rounds before it, so one that is cut short can
be made again.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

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
from trimtab.fitting.fit import FEWEST_STEPS, Fit
from trimtab.fitting.summary import described
from trimtab.loops.change_check import packed, unpacked
from trimtab.store.trees import fill, flatten
from trimtab.training.checkpointing import first_start
from trimtab.training.on_plant import rehearsal
from trimtab.training.on_plant.journal import Step
from trimtab.training.on_plant.judging import Trial, judged
from trimtab.training.on_plant.pilot import Orders, Pilot
from trimtab.training.on_plant.rehearsal import Candidate

ROUNDS = 6
EARLY_STEPS, LATE_STEPS = 25_000, 60_000
"""The steps in the model while more data will soon come, and for the policies that may stay."""


class Ledger(TypedDict):
    rounds_at: list[int]
    """The step at which each round ended."""
    trials: list[Trial]
    is_tried: bool
    """Whether the incumbent has run on the plant."""
    orders: list[Any]


def plan_of(config: Config) -> str:
    """Say beforehand what the run will do to the plant."""
    start = "random actions" if config["baseline"] is None else "the baseline and a test signal"
    return (
        f"It learns in a model, and takes {config['steps']:,} real steps in all. It begins with "
        f"{start}. About every {config['horizon'] // ROUNDS:,} steps it fits the model anew, "
        "trains in that for some seconds, and tries the result."
    )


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
        self.ledger = Ledger(rounds_at=[], trials=[], is_tried=False, orders=[])
        state = first_start(setup.agent, seed, setup.config["init_from"]).state
        self.untrained = Candidate({}, self._first, state.without_rows())
        self.incumbent: Candidate | None = None
        """The best policy that has held up."""
        self.latest = self.untrained if setup.config["init_from"] else None
        """The policy that was last put on trial."""
        self.pilot.give(Orders(self.latest and self.latest.policy()))

    @property
    def result(self) -> Candidate:
        """The policy to hand over. An untrained residual is the baseline itself."""
        last = None if self._task.interface.takes_baseline else self.latest
        return self.incumbent or last or self.untrained

    @property
    def began(self) -> int:
        """The step at which the present orders were given."""
        return [0, *self.ledger["rounds_at"]][-1]

    def is_due(self, is_last: bool = False) -> bool:
        steps, began = len(self.pilot.journal), self.began
        period = max(self.horizon // ROUNDS, FEWEST_STEPS)
        if began >= self.horizon:  # An `Agent` may go on, with ever less to learn.
            period = max(period, began // 2)
        wait = 0.75 * period if not self.pilot.position else 2 * period
        return steps >= FEWEST_STEPS and steps - began >= (1 if is_last else wait)

    def round(
        self, is_last: bool = False
    ) -> Generator[np.ndarray | None, None, Callable[[], None]]:
        """Work piece by piece, and yield any metric sums. Return what puts the result in force."""
        pilot, ledger, task, source = self.pilot, self.ledger, self._task, self._source
        stop, was_withdrawn = len(pilot.journal), pilot.shortfall > pilot.orders.floor[1]
        recordings = [*self._logs, *pilot.journal.recordings(task.interface, stop)]
        fit = Fit(recordings, task.interface, self._stated, self._hidden, task.limit, self.seed)
        yield None
        model = described(fit, fit.model())
        yield None
        incumbent, latest, trials = self.incumbent, self.latest, list(ledger["trials"])
        is_tried, start = ledger["is_tried"], self.began
        if pilot.orders.policy and latest:
            rival = incumbent.policy() if incumbent and incumbent is not latest else None
            steps = pilot.journal.between(start, stop)
            trials.append(judged(steps, stop, was_withdrawn, model, self._baseline, rival))
            self._say(f"step {stop:,}: {trials[-1]['text']}")
            if trials[-1]["held_up"]:
                incumbent, is_tried = latest, True
            elif incumbent is latest:
                incumbent = None
        # A policy that may replace a baseline has to be tried first, which takes more steps.
        if not (is_last and self._baseline is not None and incumbent):
            latest = yield from self._trained(fit, model, stop)
            if incumbent:
                ours, theirs = (
                    rehearsal.standing(each.policy(), model, task, source)
                    for each in (latest, incumbent)
                )
                latest = latest if ours.outranks(theirs) else incumbent
            if self._baseline is None and is_last and latest is not incumbent:
                incumbent, is_tried = latest, False
        orders = self._orders(latest, model, stop)

        def enforce() -> None:
            self.incumbent, self.latest = incumbent, latest
            ledger.update({"trials": trials, "is_tried": is_tried, "orders": list(orders[1:-1])})
            ledger["rounds_at"].append(len(pilot.journal))
            pilot.give(orders)

        return enforce

    def closing_lines(self) -> Iterator[str]:
        held = [trial for trial in self.ledger["trials"] if trial["held_up"]]
        if self.incumbent and self.ledger["is_tried"]:
            yield f"The policy is the one that was tried up to step {held[-1]['step']:,}."
        elif self.incumbent or (self.latest and self._baseline is None):
            yield "The policy is the best in the final model. It has not been tried on the plant."
        elif self._baseline is None:
            yield f"Warning: the policy is untrained, as a model needs {FEWEST_STEPS} steps."
        else:
            yield "Warning: no policy has done better than the baseline on the plant. Keep that."

    def snapshot(self) -> Weights:
        pilot, kept = self.pilot, {"incumbent": self.incumbent, "latest": self.latest}
        about: dict[str, Any] = {name: each and each.chosen for name, each in kept.items()}
        about |= {"same": self.incumbent is self.latest, "ledger": self.ledger}
        about |= {"position": pilot.position, "shortfall": pilot.shortfall}
        states = {name: each.state for name, each in kept.items() if each}
        steps = pilot.journal.between(0, len(pilot.journal)) if pilot.journal else ()
        model = pilot.orders.model
        about["model"] = model and model.about
        arrays = states | {"journal": steps, "model": model.arrays if model else ()}
        return flatten(arrays) | {"coach": packed(about)}

    def restore(self, saved: Weights) -> None:
        about, pilot = unpacked(saved["coach"]), self.pilot

        def candidate(name: str) -> Candidate | None:
            if (chosen := about[name]) is None:
                return None
            own = self._variants(chosen)
            return Candidate(chosen, own, fill(own.agent.init(0).without_rows(), saved, f"{name}/"))

        self.incumbent, self.ledger = candidate("incumbent"), about["ledger"]
        self.latest = self.incumbent if about["same"] else candidate("latest")
        columns = (saved.get(f"journal/{name}", ()) for name in Step._fields)
        pilot.journal[:] = map(Step._make, zip(*columns, strict=True))
        orders = Orders(self.latest and self.latest.policy(), *self.ledger["orders"])
        if about["model"]:
            arrays = {k[6:]: x for k, x in saved.items() if k.startswith("model/")}
            known = self._stated, self._hidden, about["model"]
            orders = orders._replace(model=PlantModel(self.interface, arrays, *known))
        pilot.give(orders)
        pilot.position, pilot.shortfall = about["position"], about["shortfall"]
        pilot.catch_up()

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
        return Candidate(chosen, own, state)

    def _orders(self, latest: Candidate | None, model: PlantModel, stop: int) -> Orders:
        steps = self.pilot.journal.between(0, stop)
        floor = Orders().floor
        if len(rewards := steps.reward[~steps.is_policys]) and self._baseline is not None:
            # Twice what the baseline falls short of its best steps between two rounds.
            best = float(np.quantile(rewards, 0.9))
            floor = best, 2 * float(best - rewards.mean()) * self.horizon / ROUNDS
        signal, lead = float(stop < self.horizon), model.about["dead_steps"] + 2
        return Orders(latest and latest.policy(), signal, lead, floor, model)
