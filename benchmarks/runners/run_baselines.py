"""Stable-Baselines3 and SBX, which share an interface.

No setting removes these differences: SBX's TD3 moves its targets on every update, not every
second one, and its actor's loss runs both critics. PPO's learning rate is constant here.
"""

import importlib
from typing import Any

from workloads import EXPLORATION_NOISE, LEARNING_RATE, REPLAY_CAPACITY

from .protocol import Job, serve, steady_rate

MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}


def measure(job: Job) -> float:
    import gymnasium
    import numpy as np
    import torch
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    if job.library == "sbx":
        # SBX only passes batches through PyTorch, whose idle threads would spin against XLA's.
        torch.set_num_threads(1)

    workload = job.workload
    if workload.hindsight:
        importlib.import_module("gymnasium_robotics")
    env = DummyVecEnv([lambda: gymnasium.make(workload.task.env_id)] * workload.envs)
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

    algorithm = getattr(importlib.import_module(MODULES[job.library]), workload.algorithm.upper())
    model = algorithm(
        "MultiInputPolicy" if workload.hindsight else "MlpPolicy",
        env,
        learning_rate=LEARNING_RATE,
        batch_size=workload.batch_size,
        policy_kwargs={"net_arch": list(workload.hidden)},
        device="cpu",
        seed=0,
        **settings,
    )
    # Without a logger of its own, every call of `learn` creates a log folder.
    model.set_logger(Logger(folder=None, output_formats=[]))
    if workload.hindsight:
        _fill(model.learn(workload.warmup).replay_buffer)
    return steady_rate(lambda: model.learn(workload.chunk, reset_num_timesteps=False), workload)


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
    serve(measure, "stable-baselines3", "sbx-rl", "torch", "jax", "gymnasium")
