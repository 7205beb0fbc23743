"""What a learner sees of raw rows: standardized numbers, and features in place of pictures.

A learner never meets a picture. The encoder, or a GRU, is trained here, by the slope of the
learner's own loss with respect to the features that it was handed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.agent.observation_statistics import ObservationStatistics
from trimtab.agent.recurrence import Recurrence
from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Learner
from trimtab.core.types import Array, Batch, Clock, Metrics, Tree, Weights, namespace
from trimtab.nets.focus import Focus
from trimtab.nets.layers import Standardize
from trimtab.nets.network import value_network
from trimtab.nets.vision import Encoder
from trimtab.policy.ranges import EXTREMES, TRAINED
from trimtab.spaces.layout import Layout

Traced = tuple[Array, Callable[[Array], Tree], Callable[[Array, Array], Batch]]
"""Features, the map from a loss's slope in them to a gradient, and the batch that they make."""


class PreprocessorState(NamedTuple):
    """The part of an agent's state that the preprocessor reads."""

    moments: Tree
    """`ObservationStatistics`, if any numbers are standardized."""
    encoder: Tree
    """The `Trainable` of the pictures' encoder, or of the GRU."""


@dataclass(frozen=True)
class Preprocessor:
    layout: Layout
    encoder: Encoder | None
    focus: Focus | None = None
    """Rows hold actions as they were sent, and a learner sees them as it would have output them."""
    recurrence: Recurrence | None = None
    normalize_observations: bool = setting(
        False, "Standardize observations by running statistics.", shapes_weights=True
    )
    observation_clip: float = setting(
        10.0,
        "The bound of standardized observations.",
        above=0,
        shapes_weights=True,
        idle_if={"normalize_observations": [False]},
    )

    @property
    def actor_size(self) -> int:
        features = self.encoder.features if self.encoder else 0
        return self.layout.stack * self.layout.numbers + features

    @property
    def size(self) -> int:
        """The size of a learner's input: the actor's view, then any privileged critic's."""
        secret = self.layout.stack * self.layout.privileged
        return 2 * self.actor_size + secret if secret else self.actor_size

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers from the public part of a raw, flat observation to the actor's view."""
        layers: list[Layer] = [self.encoder.layer] if self.encoder else []
        if self.normalize_observations and self.layout.numbers:
            layers.append(self._standardize)
        return tuple(layers)

    def init(self, rng: np.random.Generator, learner: Learner) -> PreprocessorState:
        size = self.layout.stack * self.layout.all_numbers
        moments = ObservationStatistics.empty(size) if self.normalize_observations and size else ()
        if recurrence := self.recurrence:
            inputs = self.layout.numbers - recurrence.gru.width
            weights = recurrence.gru.init(rng, inputs, recurrence.readings)
        elif self.encoder:
            weights = self.encoder.layer.init(rng, 0)[0]
        else:
            return PreprocessorState(moments, ())
        return PreprocessorState(moments, value_network(learner).trainable(weights))

    def weights(self, preprocessing: PreprocessorState) -> Weights:
        """Return the weights that `layers` and any GRU read."""
        weights = dict(preprocessing.encoder.weights) if preprocessing.encoder else {}
        if self._standardize in self.layers:
            statistics = self._statistics(preprocessing.moments)
            weights |= self._standardize.weights(*map(self.layout.public, statistics))
        return weights

    def trained_range(self, moments: Tree) -> Weights:
        """Return each public number's range, as far as the network can tell readings apart."""
        if self._standardize not in self.layers or not moments.blocks:
            return {}
        reach = self.observation_clip / np.where(moments.scale, moments.scale, np.inf)
        ends = np.clip(moments.extremes, moments.mean - reach, moments.mean + reach)
        return self.named_range(ends, moments.extremes)

    def named_range(self, ends: np.ndarray, extremes: np.ndarray) -> Weights:
        """Name the range [2, D] and the extremes [2, D] of training as a policy's weights."""
        rows = self.layout.public(np.concatenate([ends, extremes], dtype=np.float32))
        return dict(zip((*TRAINED, *EXTREMES), rows, strict=True))

    def prepared(self, preprocessing: PreprocessorState, rows: Tree) -> Tree:
        """Return rows [T, E, ...] or a batch as the learner sees them, with no augmentation."""
        if not self.encoder:
            return self._viewed(preprocessing, rows, (), ())
        layer = self.encoder.layer

        def encode(pictures: Array) -> Array:
            features = layer.features(preprocessing.encoder.weights, layer.images(pictures))
            return features.reshape((len(pictures), 2, -1))

        # A rollout goes a step at a time, as the activations of all of it would not fit.
        is_block = rows.observation.ndim == 3
        features = jax.lax.map(encode, rows.pictures) if is_block else encode(rows.pictures)
        now, later = features[..., 0, :], features[..., 1, :]
        return self._viewed(preprocessing, rows, (now, now), (later, later))

    def update(
        self,
        learner: Learner,
        state: Tree,
        preprocessing: PreprocessorState,
        batch: Batch,
        key: Array,
        clock: Clock,
    ) -> tuple[tuple[Tree, Array, Metrics], Tree]:
        """Update the learner on a raw batch. Return its results and the encoder's new state."""
        batch = batch._replace(raw_next_observation=batch.next_observation)
        if not preprocessing.encoder:
            return learner.update(state, self.prepared(preprocessing, batch), key, clock), ()
        optimizer = value_network(learner)
        if self.recurrence:
            features, pull_back, view = self._unrolled(self.recurrence, preprocessing, batch)
            rate = optimizer.learning_rate * self.recurrence.recurrent_rate
            optimizer = replace(optimizer, learning_rate=rate)
        else:
            key, *keys = jax.random.split(key, 3)
            features, pull_back, view = self._encoded(preprocessing, batch, keys)

        def loss(name: str, actors: Array, critics: Array) -> tuple[Array, Tree]:
            results = learner.update(state, view(actors, critics), key, clock)
            return results[2][name], results

        critics_view = 2 if self.layout.privileged else 1
        both = features, features
        slope, results = jax.grad(loss, critics_view, has_aux=True)("critic_loss", *both)
        slope = 0 if getattr(learner, "imitates", False) else slope
        # A critic that is told the state has no use for features, and PPO's learns too little.
        if self.layout.privileged or learner.on_policy:
            slope += jax.grad(loss, 1, has_aux=True)("actor_loss", *both)[0]
        (gradient,) = pull_back(slope)
        return results, optimizer.descend(preprocessing.encoder, gradient, clock.progress)

    def _encoded(self, preprocessing: PreprocessorState, batch: Batch, keys: list[Array]) -> Traced:
        assert self.encoder
        layer, weights = self.encoder.layer, preprocessing.encoder.weights
        now, later = (self.encoder.shifted(batch.pictures[:, at], keys[at]) for at in (0, 1))
        features, pull_back = jax.vjp(lambda weights: layer.features(weights, now), weights)
        successors = (layer.features(weights, later),) * 2
        return features, pull_back, lambda *own: self._viewed(preprocessing, batch, own, successors)

    def _unrolled(
        self, recurrence: Recurrence, preprocessing: PreprocessorState, batch: Batch
    ) -> Traced:
        weights, own = self.weights(preprocessing), preprocessing.encoder.weights
        states, pull_back = jax.vjp(lambda own: recurrence.states(weights | own, batch), own)
        later = recurrence.within(
            batch.next_observation, recurrence.successors(weights, batch, states)
        )

        def view(actors: Array, critics: Array) -> Batch:
            rows = (
                batch._replace(
                    observation=recurrence.within(batch.observation, x), next_observation=later
                )
                for x in (actors, critics)
            )
            seen, other = (self.prepared(preprocessing, each) for each in rows)
            parts = seen.observation[:, : self.actor_size], other.observation[:, self.actor_size :]
            return seen._replace(observation=jnp.concatenate(parts, -1))

        return states, pull_back, view

    @cached_property
    def _standardize(self) -> Standardize:
        return Standardize("observation", self.observation_clip)

    def _statistics(self, moments: Tree) -> tuple[Array, Array]:
        """Return the mean and the scale. An action mask stays raw, as learners read it there."""
        layout, mean, scale = self.layout, moments.mean, moments.scale
        if not layout.mask:
            return mean, scale
        is_mask = np.tile(np.isin(range(layout.all_numbers), layout.mask), layout.stack)
        return namespace(mean).where(is_mask, 0, mean), namespace(scale).where(is_mask, 1, scale)

    def _viewed(
        self, preprocessing: PreprocessorState, rows: Tree, features: Tree, successors: Tree
    ) -> Tree:
        """Build the learner's inputs. Any features are a pair: the actor's and the critic's."""

        def view(numbers: Array, features: Tree) -> Array:
            if preprocessing.moments:
                statistics = self._standardize.weights(*self._statistics(preprocessing.moments))
                numbers = self._standardize(statistics, numbers)
            parts = [self.layout.public(numbers), *features[:1]]
            if self.layout.privileged:
                parts += [parts[0], *features[1:], self.layout.secret(numbers)]
            return jnp.concatenate(parts, -1)

        return rows._replace(
            observation=view(rows.observation, features),
            next_observation=view(rows.next_observation, successors),
            action=self.focus.inverse(rows.action) if self.focus else rows.action,
            pictures=(),
        )
