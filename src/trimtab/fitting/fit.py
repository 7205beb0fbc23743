"""Chooses the form of a plant's model on held-out data, and fits it to any part of a log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Array, Weights, clip
from trimtab.envs.plants.model import RECENT, PlantModel, layers
from trimtab.fitting import network, roles
from trimtab.fitting.history import HELD_OUT, History
from trimtab.fitting.linear import EDGES, Design, solved
from trimtab.fitting.playback import play, step_responses
from trimtab.fitting.rewards import fitted_reward
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.stated import Stated
from trimtab.store.datasets.recordings import Recording

MEMBERS, HORIZON = 6, 10
MOST_SIGNALS, MOST_ACTIONS = 32, 8
MOST_NETWORK_INPUTS = 64
EPISODE_STEPS = 500


class Form(NamedTuple):
    depths: tuple[tuple[int, float], ...]
    """Each signal's spans of the past, and its ridge."""
    network: int = 0
    """The spans that a network sees, or 0 for none."""

    @property
    def depth(self) -> int:
        return max(depth for depth, _ in self.depths)


class Errors(NamedTuple):
    """What four in five held-out errors stay under, in standard units."""

    single: np.ndarray
    """Each output's, in one step."""
    ahead: float
    """The outputs' geometric mean, in up to `HORIZON` steps."""


def obstacle(interface: Interface) -> str | None:
    """Name what keeps a task from being modeled, if anything does."""
    fields = interface.fields
    kinds = {
        "several agents": interface.team,
        "pictures": interface.layout.pictures,
        "actions that are not one Box": not isinstance(interface.bounds, Bounds),
        "discrete observations": any(field.choices or field.mask for field in fields),
        "privileged observations": interface.layout.privileged,
        "readings too far from 0 for float32": any(field.origin for field in fields),
        "action_repeat": interface.action_repeat > 1,
        f"over {MOST_SIGNALS} observed numbers": interface.fields_size > MOST_SIGNALS,
        f"over {MOST_ACTIONS} actions": interface.action_size > MOST_ACTIONS,
    }
    return next((name for name, applies in kinds.items() if applies), None)


@dataclass
class Fit:
    recordings: Sequence[Recording]
    """Episodes whose frames hold the observation and any `hidden` signals, and no features."""
    interface: Interface
    stated: Stated = Stated()
    hidden: tuple[str, ...] = ()
    limit: int | None = None
    """The most steps of an episode, if that is known."""
    seed: int = 0

    def __post_init__(self) -> None:
        self.interface = replace(self.interface, stages=(), stack=1)
        self.history = history = History.of(self.recordings, self.interface.bounds.box)
        self.replayed = roles.replayed(history)
        self._derivation = roles.derivation(history, self.replayed)
        is_derived = ~np.diag(self._derivation).astype(bool)
        self.outputs = outputs = ~self.replayed & ~is_derived
        self._reward, is_rewarded, self.prices_moves, self.reward_error = fitted_reward(history)
        is_rewarded = abs(self._derivation) @ is_rewarded > 0.05
        self._is_watched = outputs & is_rewarded if (outputs & is_rewarded).any() else outputs
        self.setpoints = roles.setpoints(history, self.replayed, outputs, is_rewarded)
        columns = np.append(~self.setpoints & ~is_derived, [True] * self.interface.action_size)
        self.design = Design(history, columns, self.replayed & ~self.setpoints)

    def model(self) -> PlantModel:
        """Fit all of the data."""
        return self._timed(self._fitted(self.form, np.ones(len(self.history.rows), bool)))

    def judge(self) -> PlantModel:
        """Fit only the held-out data, which `trained` has never seen."""
        model = self._fitted(self.form, self.history.fold == HELD_OUT)
        first, lengths = self.history.held_out
        own = {"held_out": first, "held_out_steps": lengths, "rewards": self.history.rewards}
        return replace(model, arrays=model.arrays | own)

    @cached_property
    def trained(self) -> PlantModel:
        """The model of all but the held-out data."""
        return self._timed(self._choice[1])

    @property
    def form(self) -> Form:
        return self._choice[0]

    @property
    def error(self) -> float:
        """The typical error over several held-out steps, as a share of a signal's spread."""
        return self._choice[2]

    @property
    def needs_memory(self) -> bool:
        """Whether earlier rows predict the plant clearly better than the latest one alone."""
        return self.form.depth > 1

    @cached_property
    def linear(self) -> Form:
        pairs = zip(self.design.best(), ~self.outputs, strict=True)
        return Form(tuple((1 if is_out else depth, ridge) for (depth, ridge), is_out in pairs))

    @cached_property
    def curvature(self) -> float:
        """The largest share of a linear model's errors that nonlinear features explain."""
        history, found = self.history, []
        for form, seen in (self._shallow, 1), (self.linear, self._network_depth):
            at = self.design.steps(form.depth)[-network.MOST_ROWS :]
            features, changes = self.design.features(at, form.depth), history.changes(at)
            errors = (changes - features @ self._solved(form, features, changes))[:, self.outputs]
            errors = clip(errors, 3 * network.usual_size(errors))
            found.append(
                network.promise(features[:, : self.design.size(seen)], errors, history.fold[at])
            )
        return max(found)

    @property
    def _shallow(self) -> Form:
        return Form(tuple((1, ridge) for _, ridge in self.linear.depths))

    @cached_property
    def _choice(self) -> tuple[Form, PlantModel, float]:
        """The simplest form that no other clearly beats, its `trained` model, and its error."""
        models = {form: self._fitted(form, self.history.fold != HELD_OUT) for form in self._forms()}
        errors = {form: self._errors(model) for form, model in models.items()}
        # Each later form is more intricate, and has to be 5% better for that.
        scores = {form: errors[form].ahead * 1.05**n for n, form in enumerate(models)}
        best = min((form for form in models if form.depth == 1), key=scores.__getitem__)
        moves = network.usual_size(self.history.changes(self.history.steps))[self.outputs]
        is_enough = (errors[best].single < 0.1 * moves + 1.2e-3).all()
        if not is_enough and (deep := [form for form in models if form.depth > 1]):
            rival = min(deep, key=scores.__getitem__)
            # In a curved plant, the past may only stand in for a better fit of the present.
            is_curved = 2 * errors[best].ahead < errors[next(iter(models))].ahead
            is_closer = (errors[best].single > 1.03 * errors[rival].single).any()
            if (
                is_closer
                and errors[best].ahead > (1.5 if is_curved else 0.97) * errors[rival].ahead
            ):
                best = rival
        return best, models[best], errors[best].ahead

    def _forms(self) -> Iterator[Form]:
        yield from dict.fromkeys([self._shallow, self.linear])
        if self.curvature > network.WORTH_TRYING:
            yield self._shallow._replace(network=1)
            if self._network_depth > 1:
                yield self.linear._replace(network=self._network_depth)

    @property
    def _network_depth(self) -> int:
        deepest, size = self.linear.depth, self.design.size
        return max(n for n in range(1, deepest + 1) if n == 1 or size(n) <= MOST_NETWORK_INPUTS)

    def held_out(self, steps: int, lags: int, most: int = 200) -> np.ndarray:
        """Return some rows from which so many steps stay in the held-out data, if any do."""
        history, at = self.history, self.history.steps
        at = at[history.fold[at] == HELD_OUT]
        ahead = history.stretch[np.minimum(at + steps - 1, len(history.rows) - 1)]
        merit = 2 * (history.position[at] >= lags - 1) + (ahead == history.stretch[at])
        at = at[merit == merit.max()]
        return at[:: len(at) // most + 1]

    def _errors(self, model: PlantModel) -> Errors:
        history, lags = self.history, EDGES[self.design.depths[-1]]
        at = self.held_out(1, lags, 5_000)
        following = model.advance(history.windows(at, model.lags)[None], history.after(at))
        single = np.quantile(abs(following.mean(0) - history.after(at)), 0.8, 0)
        played = play(model, self.held_out(HORIZON, lags), HORIZON)
        errors = (played.signals.mean(1) - history.after(played.at))[played.is_real]
        outputs, ahead = self.outputs, np.log(np.quantile(abs(errors), 0.8, 0) + 1e-3)
        return Errors(single[outputs] + 1e-3, np.exp(ahead[outputs].sum() / max(outputs.sum(), 1)))

    def _timed(self, model: PlantModel) -> PlantModel:
        """Note how soon the actions show, and make episodes long enough for that."""
        history, scale = self.history, model.arrays["scale"]
        for steps in 60, 1_500:
            responses = abs(step_responses(model, steps).mean(2))
            responses *= scale[history.signals :, None, None] / scale[: history.signals]
            # A step of the usual size has to move some output by a third of its spread.
            sizes = responses[..., self._is_watched].max((0, 2), initial=0)
            if sizes.max() > 1 / 3:
                break
        slowness = int(np.argmax(sizes >= min(1 / 3, 0.6 * sizes.max()))) + 1
        ended = history.lengths[~history.terminated[np.cumsum(history.lengths + 1) - 2]]
        longest = max(EPISODE_STEPS, 12 * slowness)
        steps = min(self.limit or (int(ended.max()) if len(ended) else longest), longest)
        delay = int(np.argmax(sizes >= 0.1 * sizes[slowness - 1]))
        about = {"episode_steps": steps, "response_steps": slowness, "dead_steps": delay}
        return replace(model, about=about)

    def _fitted(self, form: Form, is_seen: np.ndarray) -> PlantModel:
        """Fit a form to the rows that are seen [N]."""
        history, design, rng = self.history, self.design, np.random.default_rng(self.seed)
        depth = form.depth
        at, lags = design.steps(depth), max(EDGES[depth], 2)
        at = at[is_seen[at]] if is_seen[at].any() else at
        features, changes = design.features(at, depth), history.changes(at) * self.outputs
        arrays, left = dict(self._reward), np.stack([changes] * MEMBERS)
        if form.network:
            errors = changes - features @ self._solved(form, features, changes)
            seen, stretch = features[:, : design.size(form.network)], history.stretch[at]
            projection = design.projection(form.network, lags)
            arrays |= network.fitted("plant", projection, seen, errors, stretch, MEMBERS)
            arrays |= roles.support(history, at, min(lags, RECENT), design.columns)
            left -= layers([arrays[f"plant.layer{n}"] for n in range(3)], seen)
        # Each member weighs the stretches anew, which is a Bayesian bootstrap.
        shares = rng.exponential(size=(MEMBERS, history.stretch[-1] + 1))[:, history.stretch[at]]
        weights = np.array(
            [self._solved(form, features, *own) for own in zip(left, shares, strict=True)]
        )
        arrays["linear"] = design.projection(depth, lags) @ weights
        errors = left.mean(0) - features @ weights.mean(0)
        arrays["noise"] = np.resize(errors * self.outputs, (len(history.rows), history.signals))
        arrays |= self._logged(is_seen, rng)
        single = {k: x.astype(np.float32) if x.dtype == float else x for k, x in arrays.items()}
        return PlantModel(self.interface, single, self.stated, self.hidden)

    def _solved(
        self, form: Form, features: np.ndarray, changes: np.ndarray, shares: Array = 1.0
    ) -> np.ndarray:
        """Return the weights [F, S] of least squares, with each signal's own depth and ridge.

        Further passes give less of a share [K] to wild steps, such as a glitch or a hard stop.
        """
        both, signals = np.hstack([features, changes]), changes.shape[1]
        weights, trust = np.zeros((features.shape[1], signals)), np.ones(len(both))
        for _ in range(3):
            moments = (both.T * trust * shares) @ both
            for index, (depth, ridge) in enumerate(form.depths):
                kept = np.arange(self.design.size(depth))
                weights[kept, index] = solved(moments, kept, signals, ridge)[:, index]
            errors = (changes - features @ weights)[:, self._is_watched]
            trust = (
                1
                / np.maximum((abs(errors) / network.usual_size(errors)).max(1, initial=0) / 4, 1)
                ** 2
            )
            if trust.min() > 0.5:
                break
        return weights

    def _logged(self, is_seen: np.ndarray, rng: np.random.Generator) -> Weights:
        """Return the arrays that come straight from the log."""
        history = self.history
        starts = history.steps[is_seen[history.steps]]
        if len(firsts := starts[history.position[starts] == 0]) > 3:  # Half begin as episodes do.
            starts = np.append(starts, np.resize(firsts, len(starts)))
        signals = history.rows[:, : history.signals]
        low, high = signals.min(0), signals.max(0)
        return {
            **{name: getattr(history, name) for name in ("rows", "position", "mean", "scale")},
            "starts": starts.astype(np.int32),
            "range": np.array([low, high]),
            "reach": np.array([2 * low - high, 2 * high - low]),
            "replayed": self.replayed,
            "held": ~history.changes(history.steps).any(0),
            "shifts": roles.shifts(history, self.setpoints, rng),
            "switches": history.switches,
            "derivation": self._derivation,
            "ends": roles.ends(history),
            "circles": roles.circles(history),
        }
