"""Uniformly random actions: in the warm-up, in a share of all steps, or in recurring phases."""

import math
from dataclasses import dataclass

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Explorer
from trimtab.core.types import Array, Clock, Spec, Tree, Weights, namespace


@dataclass(frozen=True)
class RandomActions(Explorer):
    spec: Spec
    block: int
    warmup: int
    during_warmup: bool = setting(True, "Warm up with random actions, not with the noisy policy.")
    share: float = setting(
        0.0, "The chance that any one action is random.", least=0, most=1, tunable=True
    )
    phase: float = setting(0.0, "The share of each cycle that is a random phase.", least=0, most=1)
    cycle: int = setting(
        10_000,
        "Transitions in a policy phase and the random phase after it.",
        least=1,
        counts_steps=True,
        idle_if={"phase": [0]},
    )

    def plan(self, state: Tree, weights: Weights, key: Array, clock: Clock) -> tuple[Weights, Tree]:
        envs = self.spec.envs
        uniform = jax.random.uniform(key, (self.block, envs, self.spec.actions + 1))
        chosen = uniform[..., :1] < self.share
        ticks = clock.tick + jnp.arange(self.block)[:, None, None]
        warmup, cycle = math.ceil(self.warmup / envs), math.ceil(self.cycle / envs)
        if self.during_warmup:
            chosen |= ticks < warmup
        if self.phase:
            in_phase = (ticks - warmup) % cycle >= round((1 - self.phase) * cycle)
            chosen |= in_phase & (ticks >= warmup)
        return weights, {"chosen": chosen, "action": 2 * uniform[..., 1:] - 1}

    def act(
        self, action: Array, carry: Tree, draws: Tree, t: Array, position: Array
    ) -> tuple[Array, Tree]:
        return namespace(action).where(draws["chosen"][t], draws["action"][t], action), carry

    def is_random(self, draws: Tree, t: Array) -> Array:
        return draws["chosen"][t, :, 0] != 0
