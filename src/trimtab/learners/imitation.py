"""Holds an actor near the actions in its batch, in the manner of TD3+BC (Fujimoto and Gu 2021).

Their weight is relative to the size of Q, and has to be tuned for each dataset. Here it is relative
to Q's slope and to the spread of the logged actions. At an imitation of c, the actor settles
(1 − c)/√(2c − 1) deviations of that spread from the logged controller, in any units.
"""

from dataclasses import dataclass

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, setting
from trimtab.core.protocols import Learner
from trimtab.core.types import Array

LEAST_SPREAD, LEAST_SLOPE = 1e-3, 1e-4


@dataclass(frozen=True)
class Imitating(Learner):
    imitation: float = setting(
        0.0,
        "How far the actor keeps to the actions in its batch: 1 only clones them.",
        least=0,
        most=1,
        needs=Needs.ONE_AGENT,
    )
    imitation_fade: float | None = setting(
        None,
        "The share of the horizon over which that falls to 0.",
        above=0,
        most=1,
        idle_if={"imitation": [0]},
    )

    def anchored(self, action: Array, logged: Array, progress: Array) -> Array:
        """The action [B, A] as it is. A gradient through it gains a pull to the logged one."""
        if not self.imitation:
            return action
        left = jnp.maximum(1 - progress / self.imitation_fade, 0) if self.imitation_fade else 1.0

        def backward(kept: tuple[Array, Array], slope: Array) -> tuple[Array, None, None]:
            error, share = kept
            spread = jnp.maximum(jnp.sqrt((error**2).mean(0)), LEAST_SPREAD)
            # The loss is a mean over rows, so each row's slope is B times smaller.
            size = jnp.maximum(jnp.sqrt(((slope * spread) ** 2).mean()), LEAST_SLOPE / len(slope))
            return (1 - share) * slope + share * size * error / spread**2, None, None

        identity = jax.custom_vjp(lambda action, logged, share: action)
        identity.defvjp(lambda action, logged, share: (action, (action - logged, share)), backward)
        return identity(action, logged, self.imitation * left)
