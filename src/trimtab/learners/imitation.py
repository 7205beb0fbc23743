"""Keeps an actor near the actions in its batch, in the manner of TD3+BC (Fujimoto and Gu 2021).

TD3+BC weighs imitation against the size of Q, which needs tuning for each dataset. Here it is
weighed against Q's slope and the spread of the logged actions. With `imitation` = c, the actor
settles (1 − c)/√(2c − 1) deviations of that spread from the logged controller, in any units.
"""

from dataclasses import dataclass

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, setting
from trimtab.core.protocols import Learner
from trimtab.core.types import Array, Tree

LEAST_SPREAD, LEAST_SLOPE = 0.05, 1e-4
"""Floors on the logged actions' spread and on Q's slope. Below them, the critic counts for less."""


@dataclass(frozen=True)
class Imitating(Learner):
    imitation: float = setting(
        0.0,
        "How far the actor keeps to the actions in its batch: 1 only clones them.",
        least=0,
        most=1,
        needs=Needs.ONE_AGENT | Needs.CONTINUOUS,
    )
    imitation_fade: float | None = setting(
        None,
        "The share of the horizon at which that reaches 0, falling from half as far.",
        above=0,
        most=1,
        idle_if={"imitation": [0]},
    )

    def anchored(self, unsquashed: Array, logged: Array, progress: Array) -> Array:
        """Return tanh(unsquashed) [B, A], with a gradient that also pulls toward `logged`."""
        if not self.imitation:
            return jnp.tanh(unsquashed)
        left = jnp.clip(2 - 2 * progress / self.imitation_fade, 0, 1) if self.imitation_fade else 1

        def backward(kept: tuple[Array, ...], slope: Array) -> tuple[Array, None, None]:
            action, error, share = kept
            seen = jnp.sqrt((error**2).mean(0))
            spread, gain = jnp.maximum(seen, LEAST_SPREAD), 1 - action**2
            # The loss is a mean over rows, so each row's slope is B times smaller.
            size = jnp.maximum(jnp.sqrt(((slope * seen) ** 2).mean()), LEAST_SLOPE / len(slope))
            # The error pulls even where tanh saturates, so the log's rare switches are learned.
            pull = size * error / spread**2 * jnp.maximum(gain, abs(error))
            return (1 - share) * slope * gain * seen / spread + share * pull, None, None

        def forward(unsquashed: Array, logged: Array, share: Array) -> tuple[Array, Tree]:
            action = jnp.tanh(unsquashed)
            return action, (action, action - logged, share)

        squash = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        squash.defvjp(forward, backward)
        return squash(unsquashed, logged, self.imitation * left)
