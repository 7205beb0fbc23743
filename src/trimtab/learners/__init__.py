"""The algorithms, one to a file."""

from trimtab.core.protocols import Learner
from trimtab.learners.maddpg import MADDPG, MATD3
from trimtab.learners.naf import NAF
from trimtab.learners.ppo import PPO
from trimtab.learners.sac import SAC
from trimtab.learners.td3 import DDPG, TD3
from trimtab.learners.wolpertinger import Wolpertinger

LEARNERS: dict[str, type[Learner]] = {
    "td3": TD3,
    "ddpg": DDPG,
    "sac": SAC,
    "naf": NAF,
    "ppo": PPO,
    "wolpertinger": Wolpertinger,
    "maddpg": MADDPG,
    "matd3": MATD3,
}
AUTO = "auto"
"""Stands for the learner that suits the job, until the environment has been seen."""
USUAL = "sac"
"""What `auto` is as a rule, and whose settings it takes."""
NAMES = (AUTO, *LEARNERS)
FOR_CHOICES = "auto, sac or ppo, or for a very large Discrete space wolpertinger"
FOR_OFFLINE = "auto, sac or td3"
"""What a refusal recommends."""
