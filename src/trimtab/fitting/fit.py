"""Chooses the form of a plant's model on held-out data, and fits it to any part of a log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Weights
from trimtab.envs.plants.model import PlantModel, layers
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
MOST_SIGNALS, MOST_ACTIONS, FEWEST_STEPS = 32, 8, 50
MOST_NETWORK_INPUTS = 64
EPISODE_STEPS = 500
CURVED = 0.2
"""A plant is far from linear if its `Fit.curvature` is above this."""


class Form(NamedTuple):
    depths: tuple[tuple[int, float], ...]
    """Each signal's spans of the past, and its ridge."""
    network: int = 0
    """The spans that a network sees, or 0 for none."""

    @property
    def depth(self) -> int:
        return max(depth for depth, _ in self.depths)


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
        self._reward, is_rewarded, self.prices_moves, self.reward_error = fitted_reward(history)
        outputs = ~self.replayed
        self._is_watched = outputs & is_rewarded if (outputs & is_rewarded).any() else outputs
        self.setpoints = roles.setpoints(history, self.replayed, is_rewarded)
        columns = np.append(~self.setpoints, [True] * self.interface.action_size)
        self.design = Design(history, columns, self.replayed & ~self.setpoints)
        self._ends, self.explained_ends = roles.ends(history)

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
    def needs_memory(self) -> bool:
        """Whether earlier rows predict the plant clearly better than the latest one alone."""
        return self.form.depth > 1

    @cached_property
    def linear(self) -> Form:
        pairs = zip(self.design.best(), self.replayed, strict=True)
        return Form(tuple((1 if is_out else depth, ridge) for (depth, ridge), is_out in pairs))

    @cached_property
    def curvature(self) -> float:
        """The largest share of a linear model's errors that nonlinear features explain."""
        history, depth = self.history, self.linear.depth
        at = self.design.steps(depth)[-network.MOST_ROWS :]
        features = self.design.features(at, depth)
        weights = self._solved(self.linear, features, history.changes(at))
        errors = (history.changes(at) - features @ weights)[:, ~self.replayed]
        seen = features[:, : self.design.size(self._network_depth)]
        latest = features[:, : self.design.size(1)]
        return max(network.promise(x, errors, history.fold[at]) for x in (latest, seen))

    @cached_property
    def _choice(self) -> tuple[Form, PlantModel]:
        """The simplest form that no other clearly beats, and its model of all but held-out data."""
        models = {form: self._fitted(form, self.history.fold != HELD_OUT) for form in self._forms()}
        errors = {form: self._errors(model) for form, model in models.items()}
        shallow = [form for form in models if form.depth == 1]
        least = np.min([errors[form][0] for form in shallow], 0)
        ratios = [least / (each[0] + 1e-3) + 1e-9 for each in errors.values()]
        if self.curvature > CURVED:  # The past may only stand in for a better fit of the present.
            is_deep = any(np.log(each).mean() > np.log(1.25) for each in ratios)
        else:
            is_deep = any((each > 1.03).any() for each in ratios)
        forms = [form for form in models if (form.depth > 1) == is_deep]
        scores = [np.log(errors[form][1] + 1e-3).sum() / max(len(least), 1) for form in forms]
        best = forms[np.argmin(scores + 0.05 * np.arange(len(forms)))]
        return best, models[best]

    def _forms(self) -> Iterator[Form]:
        shallow = tuple((1, ridge) for _, ridge in self.linear.depths)
        yield from dict.fromkeys([Form(shallow), self.linear])
        if self.curvature > network.WORTH_TRYING:
            yield Form(shallow, 1)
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

    def _errors(self, model: PlantModel) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs' held-out errors: the usual one of a step, and those over several."""
        history, lags = self.history, EDGES[self.design.depths[-1]]
        at = self.held_out(1, lags, 5_000)
        following = model.advance(history.windows(at, model.lags)[None], history.after(at))
        single = np.quantile(abs(following.mean(0) - history.after(at)), 0.8, 0)
        played = play(model, self.held_out(HORIZON, lags), HORIZON)
        errors = (played.signals.mean(1) - history.after(played.at))[played.is_real]
        return single[~self.replayed], np.sqrt((errors**2).mean(0))[~self.replayed]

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
        features, changes = design.features(at, depth), history.changes(at) * ~self.replayed
        arrays, left = dict(self._reward), np.stack([changes] * MEMBERS)
        if form.network:
            errors = changes - features @ self._solved(form, features, changes)
            seen, stretch = features[:, : design.size(form.network)], history.stretch[at]
            projection = design.projection(form.network, lags)
            arrays |= network.fitted("plant", projection, seen, errors, stretch, MEMBERS)
            left -= layers([arrays[f"plant.layer{n}"] for n in range(3)], seen)
        # Each member weighs the stretches anew, which is a Bayesian bootstrap.
        shares = rng.exponential(size=(MEMBERS, history.stretch[-1] + 1))[:, history.stretch[at]]
        pairs = zip(np.sqrt(shares)[..., None], left, strict=True)
        weights = np.array([self._solved(form, root * features, root * own) for root, own in pairs])
        arrays["linear"] = design.projection(depth, lags) @ weights
        errors = left.mean(0) - features @ weights.mean(0)
        arrays["noise"] = np.resize(errors * ~self.replayed, (len(history.rows), history.signals))
        arrays |= self._logged(is_seen, rng)
        single = {k: x.astype(np.float32) if x.dtype == float else x for k, x in arrays.items()}
        return PlantModel(self.interface, single, self.stated, self.hidden)

    def _solved(self, form: Form, features: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Return the weights [F, S] of least squares, with each signal's own depth and ridge."""
        moments = (both := np.hstack([features, changes])).T @ both
        weights = np.zeros((features.shape[1], signals := changes.shape[1]))
        for index, (depth, ridge) in enumerate(form.depths):
            kept = np.arange(self.design.size(depth))
            weights[kept, index] = solved(moments, kept, signals, ridge)[:, index]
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
            "ends": self._ends,
        }
