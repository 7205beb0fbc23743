"""Distributions over actions [..., A]. The methods that acting needs also run on NumPy arrays."""

import math
from dataclasses import dataclass

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, namespace
from trimtab.nets.kernels import shortcuts

LOG_STD_RANGE = (-20.0, 2.0)
"""The range of a log standard deviation that a network outputs."""


@shortcuts.shortcut(shortcuts.apart)
def apart(x: Array) -> Array:
    """Return x. On a CPU, this keeps XLA from fusing what comes before with what comes after.

    Fused into a loop over a short last axis, such as an action's, exp and log are six times slower.
    """
    return x


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw as `jax.random.normal` does."""
    return apart(jax.random.normal(key, (math.prod(shape),))).reshape(shape)


@dataclass(frozen=True)
class Gaussian:
    mean: Array
    log_std: Array

    def sample(self, noise: Array) -> Array:
        """Turn standard normal noise into a sample through which gradients can pass."""
        return self.mean + namespace(noise).exp(self.log_std) * noise

    def log_density(self, action: Array) -> Array:
        return self.log_density_of_noise((action - self.mean) * jnp.exp(-self.log_std))

    def log_density_of_noise(self, noise: Array) -> Array:
        """Return `log_density(sample(noise))`."""
        return (-0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Array:
        return -self.log_density_of_noise(1.0)  # E[z²] is 1.


@dataclass(frozen=True)
class Squashed:
    """The tanh of a Gaussian, which lies within [-1, 1]."""

    inner: Gaussian

    def sample(self, noise: Array) -> Array:
        return namespace(noise).tanh(self.inner.sample(noise))

    def sample_and_log_density(self, noise: Array) -> tuple[Array, Array]:
        mean, log_std = self.inner.mean, self.inner.log_std
        deviation = apart(jnp.exp(apart(log_std.ravel()))).reshape(log_std.shape)
        shape = (u := mean + deviation * noise).shape
        u = apart(u.ravel())
        # log(1 - tanh²u), in a form that stays finite where tanh rounds to 1.
        log_slope = -2 * (abs(u) + jnp.log((1 + jnp.exp(-2 * abs(u))) / 2))
        action, log_slope = (apart(each).reshape(shape) for each in (jnp.tanh(u), log_slope))
        return action, self.inner.log_density_of_noise(noise) - log_slope.sum(-1)
