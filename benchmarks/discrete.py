"""Discrete and mixed actions at the defaults: the return, and the time to a target.

    python benchmarks/discrete.py [TASK ...] [--learners auto ppo sb3] [--seeds 0 1 2]

sb3 is Stable-Baselines3's PPO at the settings of the RL Baselines3 Zoo. Each run is a process of
its own, and stops when 20 fresh episodes reach the target.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODES = 20


class Pumps(gymnasium.Env):
    """Each pump needs its own valve setting. The most paying one is also the least forgiving.

    The best policy returns 10, and random actions about -21.
    """

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict({"pump": spaces.Discrete(3), "valve": spaces.Box(0, 100, (1,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.demand = self.np_random.uniform(-1, 1)
        return np.float32([self.demand])

    def step(self, action):
        pump, valve = action["pump"], action["valve"][0] / 50 - 1
        wanted = (0.0, 0.4 + 0.4 * self.demand, -0.4 + 0.4 * self.demand)[pump]
        pay = (0.3, float(self.demand > 0), float(self.demand <= 0))[pump]
        self.time += 1
        return (
            self.draw(),
            pay - (1, 6, 6)[pump] * (valve - wanted) ** 2,
            False,
            self.time >= 10,
            {},
        )


TASKS = {
    "CartPole-v1": ("CartPole-v1", 475),
    "LunarLander-v3": ("LunarLander-v3", 200),
    "pumps": (f"{__file__}:Pumps", None),
}
ZOO = {
    "CartPole-v1": (
        8,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
        },
    ),
    "LunarLander-v3": (
        16,
        1_000_000,
        {
            "n_steps": 1_024,
            "batch_size": 64,
            "gae_lambda": 0.98,
            "gamma": 0.999,
            "n_epochs": 4,
            "ent_coef": 0.01,
        },
    ),
}


def ours(learner: str, task: str, seed: int) -> str:
    import trimtab

    env, target = TASKS[task]
    with tempfile.TemporaryDirectory() as out:
        run = trimtab.train(learner, env, seed=seed, solve_at=target, out=out, quiet=True)
        result = run.evaluate(EPISODES if target else 100)
        return f"{run.record['steps']:,} steps, return {result.mean:.1f}"


def theirs(task: str, seed: int) -> str:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    envs, steps, settings = ZOO[task]
    stop, every = StopTrainingOnRewardThreshold(TASKS[task][1]), steps // 20 // envs
    judge = EvalCallback(
        make_vec_env(task), stop, n_eval_episodes=EPISODES, eval_freq=every, verbose=0
    )
    model = PPO("MlpPolicy", make_vec_env(task, envs, seed), seed=seed, **settings)
    return f"{model.learn(steps, judge).num_timesteps:,} steps, return {judge.last_mean_reward:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--learners", nargs="+", default=["auto", "ppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        learner, task, seed = arguments.one
        return print(
            theirs(task, int(seed)) if learner == "sb3" else ours(learner, task, int(seed))
        )
    for task in arguments.tasks:
        for seed in arguments.seeds:
            for learner in (each for each in arguments.learners if each != "sb3" or task in ZOO):
                began, command = (
                    time.perf_counter(),
                    [sys.executable, __file__, "--one", learner, task, str(seed)],
                )
                text = subprocess.check_output(command, text=True).strip()
                seconds = time.perf_counter() - began
                print(f"{task}, {learner}, seed {seed}: {text}, {seconds:.1f} s", flush=True)
    return None


if __name__ == "__main__":
    main()
