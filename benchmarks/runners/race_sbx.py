"""SBX's TD3 until it reaches a target, at the published settings or the nearest to trimtab's.

It is looked at often, and is excused the time of every evaluation but the last, so that its figure
does not depend on a schedule that it did not choose. It has no priorities, no prediction in its
critics, no saturation penalty, and no simulating while it learns.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sbx import TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from workloads import EXPLORATION_NOISE

FRESH_SEEDS = 10**6
TIME_LIMITS_BETWEEN_LOOKS = 5


def published(env: Any, seed: int) -> TD3:
    """The defaults are the paper's, but for its noise and its two lengths of warm-up."""
    zeros = np.zeros(env.action_space.shape)
    warmup = 1_000 if env.observation_space.shape[0] < 8 else 10_000
    noise = NormalActionNoise(zeros, zeros + EXPLORATION_NOISE)
    return TD3("MlpPolicy", env, learning_starts=warmup, action_noise=noise, seed=seed)


def nearest(env: Any, seed: int, ours: dict[str, Any]) -> TD3:
    def of(network: str, name: str) -> Any:
        return ours.get(network, {}).get(name, ours.get(name))

    zeros, count = np.zeros(env.action_space.shape), env.num_envs
    noise = VectorizedActionNoise(NormalActionNoise(zeros, zeros), count)
    scales = ours["noise"]["scale"] * np.linspace(1, 1 - ours["noise"]["spread"], count)
    noise.noises = [NormalActionNoise(zeros, zeros + scale) for scale in scales]
    widths = {"pi": of("actor", "hidden"), "qf": of("critic", "hidden")}
    return TD3(
        "MlpPolicy",
        VecNormalize(env, norm_reward=False),
        learning_rate=of("actor", "learning_rate"),
        qf_learning_rate=of("critic", "learning_rate"),
        learning_starts=ours["warmup"],
        batch_size=ours["batch_size"],
        tau=ours["tau"] / ours["policy_delay"],  # It moves its targets on every update.
        gamma=ours["discount"],
        n_steps=ours["n_step"],
        train_freq=ours["block"],
        gradient_steps=round(ours["block"] * count * ours["updates_per_step"]),
        target_policy_noise=ours["target_noise"],
        action_noise=noise,
        policy_kwargs={"net_arch": widths, "layer_norm": of("critic", "layer_norm")},
        seed=seed,
    )


def race(order: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)  # Its idle threads would spin against XLA's.
    ours, seed = order["settings"], order["seed"]
    env = make_vec_env(order["env"], ours.get("envs", 1), seed)
    model = nearest(env, seed, ours) if ours else published(env, seed)
    model.set_logger(Logger(folder=None, output_formats=[]))
    evaluator = make_vec_env(order["env"], 1, FRESH_SEEDS + seed)
    evaluator = VecNormalize(evaluator, training=False, norm_reward=False) if ours else evaluator
    period = TIME_LIMITS_BETWEEN_LOOKS * gymnasium.spec(order["env"]).max_episode_steps

    def passes(episodes: int) -> bool:
        return bool(evaluate_policy(model, evaluator, episodes)[0] >= order["score"])

    excused, solved = 0.0, False
    while not solved and model.num_timesteps < order["steps"]:
        model.learn(period, reset_num_timesteps=False)
        began = time.perf_counter()
        if ours:
            sync_envs_normalization(model.get_env(), evaluator)
        solved = passes(order["episodes"] // 10) and passes(order["episodes"])
        excused += 0 if solved else time.perf_counter() - began
    return {"solved": solved, "steps": model.num_timesteps, "excused_seconds": excused}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(race(json.loads(sys.argv[1]))))
