"""Recomputes a GRU's states along the sequences of a batch, so that a loss can train it.

Replay holds each state as it was when acting. A sequence starts from that, as in R2D2.
"""

from dataclasses import dataclass
from typing import Any

from trimtab.core.backend import jnp
from trimtab.core.fields import Settings, setting
from trimtab.core.types import Array, Batch, Weights
from trimtab.nets.gru import GRU


@dataclass(frozen=True)
class Recurrence:
    gru: GRU
    first: int
    """The column of a frame at which the GRU's inputs begin. Its state ends the frame."""
    readings: int
    """How many of those inputs come from the plant."""
    sequence: int = setting(
        16,
        "The steps of a sequence, through which the GRU's gradient flows.",
        least=2,
        most=4_096,
        idle_if={"recurrent": [False]},
    )
    recurrent_rate: float = setting(
        0.1,
        "The GRU's learning rate, as a share of the critic's.",
        least=0,
        tunable=True,
        idle_if={"recurrent": [False]},
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        if not settings["recurrent"]:
            return {}
        job = settings.job
        if not settings.on_policy:
            # While the GRU is untrained, a body falls early, and would learn to move as it lies.
            is_long = (job.time_limit or 0) >= 500 and not job.has_choices
            is_cut = settings.is_fast and is_long and not job.device_loop
            return {"n_step": 1} | ({"short_episodes": 100} if is_cut else {})
        # A memory has to be learned from faint signs, which later rewards' noise would drown.
        own: dict[str, Any] = {"epochs": 4, "gae_lambda": 0.6}
        # A large batch of environments still has to give many rollouts.
        own["block"] = next((n for n in (128, 64, 32) if 8 * n * job.envs <= job.steps), 16)
        own["batch_size"] = max(512, 4 * job.envs)
        return (own if settings.is_fast else {}) | {"sequence": 64, "recurrent_rate": 0.05}

    def states(self, weights: Weights, batch: Batch) -> Array:
        """Return the GRU's states [B, H] for a raw batch."""
        rows = batch.observation.reshape((*batch.links.shape, -1))
        parts = rows[..., self.first : -self.gru.width], rows[..., -self.gru.width :]
        return self.gru.unrolled(weights, *parts, batch.links).reshape((-1, self.gru.width))

    def successors(self, weights: Weights, batch: Batch, states: Array) -> Array:
        """Return the states [B, H] after the next observations."""
        return self.gru(weights, batch.next_observation[:, self.first : -self.gru.width], states)

    def within(self, observations: Array, states: Array) -> Array:
        return jnp.concatenate([observations[:, : -self.gru.width], states], -1)
