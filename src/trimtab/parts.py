"""What your own algorithm or network is built from. See docs/extending.md."""

from trimtab.core.fields import setting
from trimtab.core.protocols import forward
from trimtab.learners.ppo import PPO
from trimtab.learners.sac import SAC
from trimtab.learners.td3 import TD3
from trimtab.nets.critic import Critic
from trimtab.nets.layers import Activation, Dense, LayerNorm, Residual, init_layers
from trimtab.nets.losses import td_loss, td_target
from trimtab.nets.network import Network, soft_update

__all__ = [
    "PPO",
    "SAC",
    "TD3",
    "Activation",
    "Critic",
    "Dense",
    "LayerNorm",
    "Network",
    "Residual",
    "forward",
    "init_layers",
    "setting",
    "soft_update",
    "td_loss",
    "td_target",
]
