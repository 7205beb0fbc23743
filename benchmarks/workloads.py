"""The settings that every library is timed at, and the arithmetic those settings need."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

# The published settings, which trimtab's `paper` preset has and the peers are given.
LEARNING_RATE = 3e-4
REPLAY_CAPACITY = 1_000_000
PICTURE_CAPACITY = 2_000
EXPLORATION_NOISE = 0.1
POLICY_DELAY = 2
TAU = 0.005
MAX_GRADIENT_NORM = 0.5

# Far shorter than published: the random steps are not timed and only have to fill a batch.
WARMUP = 400


@dataclass(frozen=True)
class Task:
    """An environment, and the peers that can train on it."""

    env_id: str
    observation_size: int
    action_size: int
    peers: tuple[str, ...]
    on_device: bool = False


HALF_CHEETAH = Task("HalfCheetah-v5", 17, 6, ("sb3", "sbx", "rltools"))
PENDULUM = Task("Pendulum-v1", 3, 1, ("sb3", "sbx", "rltools"))
FETCH_REACH = Task("FetchReach-v4", 16, 4, ("sb3",))
SCREEN = Task("runners.screen:Screen-v0", 50, 1, ("sb3",))
JAX_PENDULUM = Task("trimtab/Pendulum-v0", 3, 1, ("rejax",), on_device=True)


@dataclass(frozen=True)
class Eyes:
    """An encoder of 3×3 convolutions over three stacked RGB frames, shared by actor and critics."""

    side: int
    channels: int
    strides: tuple[int, ...]
    features: int = 50

    @property
    def flops(self) -> int:
        """Of a forward pass."""
        total, side, channels = 0, self.side, 9
        for stride in self.strides:
            side = (side - 3) // stride + 1
            total, channels = total + side**2 * 9 * channels * self.channels, self.channels
        return 2 * (total + side**2 * channels * self.features)


@dataclass(frozen=True)
class Workload:
    """One training job. TD3 and SAC update once a step; `rollout` and `epochs` are PPO's."""

    algorithm: Literal["td3", "sac", "ppo"]
    task: Task
    hidden: tuple[int, ...]
    batch_size: int
    # Steps between two readings of the clock. It spans whole rollouts, blocks and policy delays,
    # so that every chunk holds the same work.
    chunk: int
    envs: int = 1
    rollout: int = 1
    epochs: int = 1
    hindsight: bool = False
    """Relabels 80% of rows with future goals, in a replay that is full from the start."""
    eyes: Eyes | None = None
    memory: int = 0
    """The units of one recurrent layer that actor and critic share: a GRU, or the peer's LSTM."""

    @property
    def warmup(self) -> int:
        return 0 if self.algorithm == "ppo" else WARMUP

    @property
    def untimed_steps(self) -> int:
        """The warm-up, and the first chunk of learning, in which the update is compiled."""
        return self.warmup + self.chunk

    @property
    def flops_per_step(self) -> float:
        """The matrix products of learning, for one environment step.

        A backward pass costs two forward passes, or one where only the input needs a gradient.
        """
        observation, action = self.task.observation_size, self.task.action_size
        if self.algorithm == "ppo":
            inputs = observation + self.memory
            policy, value = self._forward(inputs, action), self._forward(inputs, 1)
            return self.epochs * 3 * (policy + value + 2 * inputs * 3 * self.memory)
        critic = self._forward(observation + action, 1)
        if self.algorithm == "sac":
            actor = self._forward(observation, 2 * action)
            actor_update = 3.0 * actor + 2 * (2 * critic)
        else:
            actor = self._forward(observation, action)
            actor_update = (3 * actor + 2 * critic) / POLICY_DELAY
        targets, critic_update = actor + 2 * critic, 2 * (3 * critic)
        seeing = 4 * self.eyes.flops if self.eyes else 0
        return self.batch_size * (targets + critic_update + actor_update + seeing)

    def _forward(self, inputs: int, outputs: int) -> int:
        return sum(2 * m * n for m, n in pairwise((inputs, *self.hidden, outputs)))


def _recurrent(task: Task) -> Workload:
    schedule = {"chunk": 1024, "envs": 8, "rollout": 128, "epochs": 4}
    return Workload("ppo", replace(task, peers=("sb3",)), (64, 64), 512, **schedule, memory=128)


WORKLOADS = {
    "standard": Workload("td3", HALF_CHEETAH, (256, 256), batch_size=256, chunk=100),
    "small": Workload("td3", PENDULUM, (64, 64), batch_size=256, chunk=200),
    "sac": Workload("sac", HALF_CHEETAH, (256, 256), batch_size=256, chunk=100),
    "ppo": Workload(
        "ppo", HALF_CHEETAH, (64, 64), batch_size=64, chunk=2048, rollout=2048, epochs=10
    ),
    "recurrent": _recurrent(PENDULUM),
    "recurrent-cheetah": _recurrent(HALF_CHEETAH),
    "hindsight": Workload("td3", FETCH_REACH, (256, 256), 256, chunk=100, hindsight=True),
    "pixels": Workload("td3", SCREEN, (1024, 1024), 256, chunk=2, eyes=Eyes(84, 32, (2, 1, 1, 1))),
    "pixels-fast": Workload("td3", SCREEN, (128, 128), 64, chunk=20, eyes=Eyes(48, 16, (2, 2, 2))),
    "device-td3": Workload("td3", JAX_PENDULUM, (64, 64), batch_size=256, chunk=400),
    "device-ppo": Workload(
        "ppo", JAX_PENDULUM, (64, 64), batch_size=256, chunk=16_384, envs=64, rollout=32, epochs=4
    ),
}
