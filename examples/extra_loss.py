"""TD3 with one more loss: trimtab train examples/extra_loss.py:SteadyTD3 Pendulum-v1"""

from dataclasses import dataclass

from trimtab.parts import TD3, forward, setting


@dataclass(frozen=True)
class SteadyTD3(TD3):
    steadiness: float = setting(0.1, "The cost of acting differently a step later.", least=0)

    def actor_loss(self, weights, state, batch, clock):
        now = forward(self.policy, weights, batch.observation)
        later = forward(self.policy, weights, batch.next_observation)
        extra = ((now - later) ** 2).mean()
        return super().actor_loss(weights, state, batch, clock) + self.steadiness * extra
