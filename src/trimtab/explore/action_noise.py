"""Gaussian or Ornstein-Uhlenbeck noise on the action."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Settings, setting
from trimtab.core.protocols import Explorer
from trimtab.core.types import Array, Clock, Spec, Tree, Weights


@dataclass(frozen=True)
class ActionNoise(Explorer):
    spec: Spec
    block: int
    kind: Literal["gaussian", "ou", "none"] = setting("gaussian", "The noise added to actions.")
    scale: float = setting(0.1, "Its σ, in [-1, 1] units.", least=0, idle_if={"kind": ["none"]})
    final_scale: float | None = setting(
        None, "A σ to move to in a straight line.", least=0, idle_if={"kind": ["none"]}
    )
    anneal: float = setting(
        1.0,
        "The share of the horizon which that takes.",
        above=0,
        most=1,
        idle_if={"final_scale": [None]},
    )
    spread: float = setting(
        0.0,
        "Across environments σ ranges from (1 - spread)·σ to σ.",
        least=0,
        most=1,
        idle_if={"kind": ["none"], "envs": [1]},
    )
    theta: float = setting(
        0.15,
        "How hard OU noise is pulled back to 0.",
        above=0,
        idle_if={"kind": ["none", "gaussian"]},
    )
    dt: float = setting(
        1.0,
        "The time step of OU noise; it forgets in 1/(θ·dt) steps.",
        above=0,
        idle_if={"kind": ["none", "gaussian"]},
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        """Hold no OU noise: it is slow already, and held steps would enlarge it."""
        return {"noise.hold": 1} if settings.requested.get("noise.kind") == "ou" else {}

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if settings["noise.kind"] == "ou" and settings["noise.theta"] * settings["noise.dt"] >= 2:
            yield "noise.theta × noise.dt must be below 2, or the noise grows without bound."

    def plan(self, state: Tree, weights: Weights, key: Array, clock: Clock) -> tuple[Weights, Tree]:
        scale: Array = self.scale
        if self.final_scale is not None:
            scale += (self.final_scale - scale) * jnp.minimum(clock.progress / self.anneal, 1)
        if self.kind == "ou":
            scale *= self.dt**0.5
        by_env = np.linspace(1, 1 - self.spread, self.spec.envs, dtype=np.float32)[:, None]
        shape = (self.block, self.spec.envs, self.spec.actions)
        return weights, scale * by_env * jax.random.normal(key, shape)

    def start(self) -> Tree:
        shape = (self.spec.envs, self.spec.actions)
        return np.zeros(shape, np.float32) if self.kind == "ou" else ()

    def act(
        self, action: Array, carry: Tree, draws: Tree, t: Array, position: Array
    ) -> tuple[Array, Tree]:
        if self.kind == "gaussian":
            return action + draws[t], carry
        noise = carry * (position[:, None] > 0) * (1 - self.theta * self.dt) + draws[t]
        return action + noise, noise
