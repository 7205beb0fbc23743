"""A policy over C continuous numbers and discrete choices with N options in all.

Each option has a score, and its own share of the continuous means. So the policy can keep a good
continuous action ready for an option that it seldom takes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Spec, Weights, namespace
from trimtab.nets.distributions import Gaussian, Squashed, apart
from trimtab.spaces.groups import Groups


@dataclass(frozen=True)
class Choose:
    """The layer that ends such a policy: [..., N + N·C] -> [..., C + N], with the best scores."""

    numbers: int
    counts: tuple[int, ...]
    squashes: bool
    """Whether the continuous numbers pass through a tanh."""

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.counts)

    @property
    def inputs(self) -> int:
        return self.groups.size * (1 + self.numbers)

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return {}, self.numbers + self.groups.size

    def __call__(self, weights: Weights, x: Array, mask: Array = None) -> Array:
        xp, chosen = namespace(x), self.groups.hardened(self.scores(x), mask)
        if not self.numbers:
            return chosen
        means = self.means(x, chosen)
        return xp.concatenate([xp.tanh(means) if self.squashes else means, chosen], axis=-1)

    def scores(self, x: Array) -> Array:
        return x[..., : self.groups.size]

    def shares(self, x: Array) -> Array:
        return x[..., self.groups.size :].reshape((*x.shape[:-1], self.groups.size, self.numbers))

    def means(self, x: Array, chosen: Array) -> Array:
        """Return the mean [..., C] of the shares of the `chosen` options [..., N]."""
        return (chosen[..., None] * self.shares(x)).sum(-2) / len(self.counts)


def with_gumbel(noise: Array, spec: Spec) -> Array:
    """Turn the entries for options in standard normal noise [..., A] into Gumbel noise."""
    if not spec.choices:
        return noise
    numbers, options = jnp.split(noise, [spec.numbers], axis=-1)
    gumbel = apart(-jnp.log(-jax.scipy.special.log_ndtr(apart(options.ravel()))))
    return jnp.concatenate([numbers, gumbel.reshape(options.shape)], axis=-1)


@dataclass(frozen=True)
class Hybrid:
    """Independent categorical choices, and a Gaussian whose mean depends on them."""

    layer: Choose
    outputs: Array
    """[..., N + N·C] the network's outputs, before `layer`."""
    log_std: Array
    """[..., C], or longer."""
    mask: Array = None
    """[..., N] the action mask, if any. A forbidden option has a chance of exactly 0."""

    def sample(self, noise: Array) -> Array:
        """Turn the noise [..., A] of `with_gumbel` into an action, in NumPy or in JAX."""
        chosen = self._chosen(noise)
        if not self.layer.numbers:
            return chosen
        gaussian = self._gaussian(chosen)
        continuous = Squashed(gaussian) if self.layer.squashes else gaussian
        numbers = continuous.sample(noise[..., : self.layer.numbers])
        return namespace(noise).concatenate([numbers, chosen], axis=-1)

    def sample_and_log_density(self, noise: Array) -> tuple[Array, Array]:
        """Return an action, and the log densities [..., 2] of its numbers and its choices."""
        continuous = Squashed(self._gaussian(chosen := self._chosen(noise)))
        numbers, log_density = continuous.sample_and_log_density(noise[..., : self.layer.numbers])
        log_chance = jax.lax.stop_gradient((chosen * self.log_chances).sum(-1))
        return jnp.concatenate([numbers, chosen], -1), jnp.stack([log_density, log_chance], -1)

    def each_option(self, noise: Array) -> tuple[Array, Array, Array]:
        """Force each option in turn into one sample of the choices.

        Return that sample [B, N], the numbers [N, B, C] that then go with it, and the log
        densities [N, B, 2].
        """
        layer, chosen = self.layer, self._chosen(noise)
        members = np.eye(len(layer.counts), dtype=np.float32)[layer.groups.group]

        def forced(x: Array) -> Array:
            """Sum x [B, N, K] over the options that are taken, giving [N, B, K]."""
            others = jnp.einsum("bm,bmk,mg->gbk", chosen, x, 1 - members, precision="highest")
            return x.swapaxes(0, 1) + jnp.tensordot(members, others, 1, precision="highest")

        means = forced(layer.shares(self.outputs)) / len(layer.counts)
        continuous = Squashed(Gaussian(means, self.log_std[..., : layer.numbers]))
        numbers, log_density = continuous.sample_and_log_density(noise[..., : layer.numbers])
        log_chance = forced(jax.lax.stop_gradient(self.log_chances)[..., None])[..., 0]
        return chosen, numbers, jnp.stack([log_density, log_chance], -1)

    def expected(self, losses: Array) -> Array:
        """Return the expectation [B] of the losses [N, B] of `each_option`.

        The gradient trains the numbers of all allowed options alike, or a rare one would stay poor.
        """
        groups, chances = self.layer.groups, jnp.exp(self.log_chances)
        by_chance = (chances * jax.lax.stop_gradient(losses.T)).sum(-1)
        if self.mask is None:
            alike = losses.T @ (1 / np.array(groups.counts, np.float32))[groups.group]
        else:
            alike = (losses.T * even_chances(groups, self.mask)).sum(-1)
        loss = by_chance + alike / len(groups.counts)
        return loss + jax.lax.stop_gradient(by_chance / len(groups.counts) - loss)

    def log_density(self, action: Array) -> Array:
        """Return the log density of an action whose continuous part is not squashed."""
        numbers, chosen = jnp.split(action, [self.layer.numbers], axis=-1)
        return self._gaussian(chosen).log_density(numbers) + (chosen * self.log_chances).sum(-1)

    def entropy(self) -> Array:
        """Return the mean entropy of the rows, which must share one deviation."""
        return self._gaussian(jnp.exp(self.log_chances)).entropy() + self.entropy_of_choices()

    def entropy_of_choices(self) -> Array:
        return -(jnp.exp(self.log_chances) * self.log_chances).sum(-1).mean()

    @cached_property
    def log_chances(self) -> Array:
        """The log probability [..., N] of each option within its choice."""
        groups = self.layer.groups
        scores = groups.masked(self.layer.scores(self.outputs), self.mask)
        is_own = np.arange(groups.places.shape[1]) < np.array(groups.counts)[:, None]
        # No place is read twice, or the gradient would be a scatter that a GPU runs serially.
        beyond = groups.size + np.arange(is_own.size).reshape(is_own.shape)
        table = _gathered(scores, np.where(is_own, groups.places, beyond))
        table -= jax.nn.logsumexp(table, -1, keepdims=True)
        return _gathered(table.reshape((*scores.shape[:-1], -1)), np.flatnonzero(is_own))

    def _chosen(self, noise: Array) -> Array:
        scores = self.layer.scores(self.outputs) + noise[..., self.layer.numbers :]
        return self.layer.groups.hardened(scores, self.mask)

    def _gaussian(self, chosen: Array) -> Gaussian:
        log_std = self.log_std[..., : self.layer.numbers]
        return Gaussian(self.layer.means(self.outputs, chosen), log_std)


def even_chances(groups: Groups, mask: Array) -> Array:
    """Return each option's chance [..., N] if a choice is drawn evenly from its allowed ones."""
    allowed = groups.allowed(mask).astype(np.float32)
    members = np.eye(len(groups.counts), dtype=np.float32)[groups.group]
    return allowed / (allowed @ members)[..., groups.group]


def _gathered(x: Array, places: np.ndarray) -> Array:
    """Return `x[..., places]` for distinct places. Those past the end give minus infinity."""
    return jnp.asarray(x).at[..., places].get(mode="fill", fill_value=-np.inf, unique_indices=True)
