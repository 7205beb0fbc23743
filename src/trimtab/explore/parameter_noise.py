"""Adaptive noise on the policy's weights (Plappert et al. 2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Settings, setting
from trimtab.core.protocols import Explorer
from trimtab.core.types import Array, Clock, Metrics, Spec, Transition, Tree, Weights


class ParameterNoiseState(NamedTuple):
    scale: Array
    distance: Array
    offsets: Weights
    """[E, ...] for each perturbed weight, held for an episode."""


@dataclass(frozen=True)
class ParameterNoise(Explorer):
    spec: Spec
    block: int
    distance: float | None = setting(
        None,
        "Turns it on: the RMS change of action to aim for, such as 0.2.",
        above=0,
        is_switch=True,
    )
    scale: float = setting(0.05, "The first σ of the noise on the weights.", above=0)
    factor: float = setting(1.01, "σ is multiplied or divided by this at each check.", least=1)
    check_every: int = setting(
        50, "Transitions between checks of the distance.", least=1, counts_steps=True
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        return {"layer_norm": True} if settings.requested.get("parameter_noise.distance") else {}

    def init(self, weights: Weights, rng: np.random.Generator) -> ParameterNoiseState:
        # LayerNorm is left alone: it is what makes one σ suit every layer. So are the weights
        # that a learner brings from another network, whose names have a slash.
        offsets = {
            name: self.scale * rng.standard_normal((self.spec.envs, *array.shape), np.float32)
            for name, array in weights.items()
            if name.endswith((".weight", ".bias")) and "/" not in name
        }
        return ParameterNoiseState(np.float32(self.scale), np.float32(0), offsets)

    def adapt(
        self,
        state: ParameterNoiseState,
        weights: Weights,
        actions: Callable[[Weights], Array],
        block: Transition,
        key: Array,
        clock: Clock,
    ) -> ParameterNoiseState:
        check_key, episode_key = jax.random.split(key)

        def check() -> ParameterNoiseState:
            trial = _normal(check_key, {name: weights[name] for name in state.offsets}, state.scale)
            change = actions(_perturbed(weights, trial)) - actions(weights)
            distance: Array = jnp.sqrt((change**2).mean())
            factor = jnp.where(distance > self.distance, 1 / self.factor, self.factor)
            return ParameterNoiseState(state.scale * factor, distance, state.offsets)

        period = math.ceil(self.check_every / self.spec.envs)
        due = (clock.tick + self.block) // period > clock.tick // period
        checked: ParameterNoiseState = jax.lax.cond(due, check, lambda: state)
        ended = (block.terminated | block.truncated).any(0).reshape((self.spec.envs, -1)).any(1)

        def redraw() -> Weights:
            fresh = _normal(episode_key, checked.offsets, checked.scale)
            return {
                name: jnp.where(ended.reshape((-1,) + (1,) * (old.ndim - 1)), fresh[name], old)
                for name, old in checked.offsets.items()
            }

        return checked._replace(offsets=jax.lax.cond(ended.any(), redraw, lambda: checked.offsets))

    def plan(
        self, state: ParameterNoiseState, weights: Weights, key: Array, clock: Clock
    ) -> tuple[Weights, Tree]:
        return _perturbed(weights, state.offsets), ()

    def gauges(self, state: ParameterNoiseState) -> Metrics:
        return {"parameter_noise_scale": state.scale, "parameter_noise_distance": state.distance}


def _normal(key: Array, like: Weights, scale: Array) -> Weights:
    # One draw for all, as each call of the generator adds to the time to compile.
    sizes = [array.size for array in like.values()]
    parts = jnp.split(scale * jax.random.normal(key, (sum(sizes),)), np.cumsum(sizes)[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def _perturbed(weights: Weights, offsets: Weights) -> Weights:
    return weights | {name: weights[name] + offset for name, offset in offsets.items()}
