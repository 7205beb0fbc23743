"""Stable-Baselines3 and SBX, which share an interface.

No setting removes these differences: SBX's TD3 moves its targets on every update, not every
second one, and its actor's loss runs both critics. PPO's learning rate is constant here.
"""

import importlib
from typing import Any

from workloads import EXPLORATION_NOISE, LEARNING_RATE, PICTURE_CAPACITY, REPLAY_CAPACITY, Eyes

from .protocol import Job, serve, steady_rate

MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}


def measure(job: Job) -> float:
    import gymnasium
    import numpy as np
    import torch
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    if job.library == "sbx":
        # SBX only passes batches through PyTorch, whose idle threads would spin against XLA's.
        torch.set_num_threads(1)

    workload = job.workload
    if workload.hindsight:
        importlib.import_module("gymnasium_robotics")
    options = {"side": workload.eyes.side} if workload.eyes else {}
    env = DummyVecEnv([lambda: gymnasium.make(workload.task.env_id, **options)] * workload.envs)
    networks: dict[str, object] = {"net_arch": list(workload.hidden)}
    # What is not set here has the published value by default in both libraries.
    settings: dict[str, object]
    if workload.algorithm == "ppo":
        env = VecNormalize(env)
        settings = {"n_steps": workload.rollout, "n_epochs": workload.epochs}
    else:
        settings = {"learning_starts": workload.warmup, "buffer_size": REPLAY_CAPACITY}
    if workload.algorithm == "td3":
        zeros = np.zeros(workload.task.action_size)
        settings["action_noise"] = NormalActionNoise(zeros, zeros + EXPLORATION_NOISE)
    if workload.hindsight:  # By default it relabels 80% of rows with future goals.
        settings["replay_buffer_class"] = HerReplayBuffer
    if (
        workload.eyes
    ):  # One shared encoder is the nearest that it has to trimtab's, and its fastest.
        env, settings["buffer_size"] = VecFrameStack(env, 3), PICTURE_CAPACITY
        networks |= {
            "features_extractor_class": _encoder(workload.eyes),
            "share_features_extractor": True,
        }

    algorithm = getattr(importlib.import_module(MODULES[job.library]), workload.algorithm.upper())
    policy = "MultiInput" if workload.hindsight else "Cnn" if workload.eyes else "Mlp"
    if workload.memory:
        algorithm, policy = importlib.import_module("sb3_contrib").RecurrentPPO, "MlpLstm"
        networks |= {"lstm_hidden_size": workload.memory}
        networks |= {"shared_lstm": True, "enable_critic_lstm": False}
    model = algorithm(
        f"{policy}Policy",
        env,
        learning_rate=LEARNING_RATE,
        batch_size=workload.batch_size,
        policy_kwargs=networks,
        device="cpu",
        seed=0,
        **settings,
    )
    # Without a logger of its own, every call of `learn` creates a log folder.
    model.set_logger(Logger(folder=None, output_formats=[]))
    if workload.hindsight:
        _fill(model.learn(workload.warmup).replay_buffer)
    return steady_rate(lambda: model.learn(workload.chunk, reset_num_timesteps=False), workload)


def _encoder(eyes: Eyes) -> type:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, eyes.features)
            self.layers, channels, side = nn.Sequential(), space.shape[0], eyes.side
            for stride in eyes.strides:
                self.layers.extend([nn.Conv2d(channels, eyes.channels, 3, stride), nn.ReLU()])
                channels, side = eyes.channels, (side - 3) // stride + 1
            trunk = nn.Linear(channels * side**2, eyes.features), nn.LayerNorm(eyes.features)
            self.layers.extend([nn.Flatten(), *trunk, nn.Tanh()])

        def forward(self, pictures: Any) -> Any:
            return self.layers(pictures - 0.5)

    return Encoder


def _fill(buffer: Any) -> None:
    """Repeats the whole episodes that a hindsight buffer has until it is full."""
    import numpy as np

    real, places = buffer.pos, np.arange(buffer.buffer_size)
    arrays = [*buffer.observations.values(), *buffer.next_observations.values(), buffer.actions]
    arrays += [buffer.rewards, buffer.dones, buffer.timeouts, buffer.ep_length, buffer.ep_start]
    for array in arrays:
        array[:] = array[places % real]
    buffer.ep_start += (places - places % real)[:, None]
    buffer.full = True


if __name__ == "__main__":
    serve(measure, "stable-baselines3", "sb3-contrib", "sbx-rl", "torch", "jax", "gymnasium")
