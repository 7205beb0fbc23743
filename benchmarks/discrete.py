"""Discrete and mixed actions at the defaults: the return, and the time to a target.

    python benchmarks/discrete.py [TASK:LEARNER ...] [--seeds 0 1 2]

sb3 is Stable-Baselines3's PPO at the settings of the RL Baselines3 Zoo. Each run is a process of
its own, and stops when fresh episodes reach the target: trimtab's as `solve_at` says, and sb3's
by the mean of 20. trimtab's return is that of 20 more.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import cache

import gymnasium
import numpy as np
import stored
from gymnasium import spaces

EPISODES = 20
LIMIT = 300
"""The seconds that a run of sb3 may take."""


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


def train(learner: str, task: str, seed: int, target: float | None, out: str) -> float:
    """The seconds that the command takes."""
    words = ["train", learner, TASKS[task][0], "--seed", seed, "--solve-at", target, "--out", out]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "trimtab", *map(str, words), "--quiet"], check=True)
    return time.perf_counter() - began


@cache
def rehearse(learner: str, task: str) -> None:
    """Fills the compilation cache with a run that is solved at once."""
    with tempfile.TemporaryDirectory() as out:
        train(learner, task, 0, -100_000, out)


def ours(learner: str, task: str, seed: int) -> stored.Figures:
    import trimtab

    rehearse(learner, task)
    target = TASKS[task][1]
    with tempfile.TemporaryDirectory() as out:
        seconds, run = train(learner, task, seed, target, out), trimtab.Run(out)
        result = run.evaluate(EPISODES if target else 100)
        return {"seconds": round(seconds, 1), "steps": run.record["steps"], "return": result.mean}


def race_sb3(python: str, task: str, seed: int) -> stored.Figures:
    began, words = time.perf_counter(), [python, __file__, "--sb3", task, str(seed)]
    try:
        figures = json.loads(subprocess.check_output(words, text=True, timeout=LIMIT))
    except subprocess.TimeoutExpired:
        return {"seconds": f"over {LIMIT}"}
    return {"seconds": round(time.perf_counter() - began, 1), **figures}


def theirs(task: str, seed: int) -> stored.Figures:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    envs, steps, settings = ZOO[task]
    stop, every = StopTrainingOnRewardThreshold(TASKS[task][1]), steps // 20 // envs
    judge = EvalCallback(
        make_vec_env(task), stop, n_eval_episodes=EPISODES, eval_freq=every, verbose=0
    )
    model = PPO("MlpPolicy", make_vec_env(task, envs, seed), seed=seed, **settings)
    done = model.learn(steps, judge).num_timesteps
    return {"steps": done, "return": float(judge.last_mean_reward)}


ROWS = [f"{task}:{learner}" for task in TASKS for learner in ("auto", "ppo")]
ROWS += [f"{task}:sb3" for task in ZOO]


def main() -> None:
    parser = stored.parser(__doc__, ROWS, "discrete")
    parser.add_argument("--python", default=sys.executable, help="one that has sb3 and Box2D")
    parser.add_argument("--sb3", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    def measure(row: str, seed: int, _: object) -> stored.Figures:
        task, learner = row.split(":")
        if learner == "sb3":
            return race_sb3(arguments.python, task, seed)
        return ours(learner, task, seed)

    if arguments.sb3:
        print(json.dumps(theirs(arguments.sb3[0], int(arguments.sb3[1]))))
    else:
        stored.measure_each(arguments, measure, {"discrete": ROWS})


if __name__ == "__main__":
    main()
