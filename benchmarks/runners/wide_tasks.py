"""Tasks of any size for wide.py. They cost little, so that they hide none of trimtab's time."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

TANKS = """
from pythonfmu import Fmi2Causality, Fmi2Slave, Real

class Tanks{count}(Fmi2Slave):
    def __init__(self, **given):
        super().__init__(**given)
        self.names = [f"level{{n}}" for n in range({count})]
        for name in ["flow", *self.names]:
            setattr(self, name, 0.0)
            kind = Fmi2Causality.input if name == "flow" else Fmi2Causality.output
            self.register_variable(Real(name, causality=kind))

    def do_step(self, time, size):
        above = self.flow
        for name in self.names:
            level = getattr(self, name)
            setattr(self, name, above := level + size * (above - level))
        return True
"""


class Lags(gymnasium.Env):
    """First-order lags, driven by `inputs` numbers and by one of `options` fixed pushes."""

    def __init__(self, states=6, inputs=2, options=0, rate=0.1):
        rng, self.rate = np.random.default_rng(0), rate
        self.gains, self.pushes = (
            rng.normal(size=(inputs, states)),
            rng.normal(size=(options, states)),
        )
        self.observation_space = spaces.Box(-np.inf, np.inf, (states,))
        parts = {"push": spaces.Discrete(options)} if options else {}
        parts |= {"drive": spaces.Box(-2, 2, (inputs,))} if inputs else {}
        self.names = list(parts)
        self.action_space = spaces.Dict(parts) if len(parts) > 1 else parts[self.names[0]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.normal(size=self.observation_space.shape), 0
        return np.float32(self.state), {}

    def step(self, action):
        action = action if len(self.names) > 1 else {self.names[0]: action}
        goal = action["drive"] @ self.gains if "drive" in action else 0
        goal = goal + self.pushes[action["push"]] if "push" in action else goal
        self.state += self.rate * (goal - self.state)
        self.time += 1
        return np.float32(self.state), -float(self.state @ self.state), False, self.time >= 200, {}


def tanks(count: int) -> str:
    """Build an FMU of that many tanks in a row, and return its path."""
    Path(f"tanks{count}.py").write_text(TANKS.format(count=count))
    command = [sys.executable, "-m", "pythonfmu", "build", "-f", f"tanks{count}.py"]
    subprocess.run(command, check=True, capture_output=True)
    return f"Tanks{count}.fmu"


def log(rows: int, states: int, inputs: int) -> dict[str, object]:
    """Write a log of random actions on `Lags`, and return the settings that read it."""
    env, table = Lags(states, inputs), []
    env.action_space.seed(0)
    for episode in range(rows // 200):
        state = env.reset(seed=episode)[0]
        for _ in range(200):
            later, reward, *_ = env.step(action := env.action_space.sample())
            table.append([episode, reward, *state, *action])
            state = later
    seen, acted = [f"x{n}" for n in range(states)], [f"u{n}" for n in range(inputs)]
    header = ",".join(["episode", "reward", *seen, *acted])
    np.savetxt(f"log{rows}.csv", table, "%.6g", ",", header=header, comments="")
    columns = {"observation_columns": seen, "action_columns": acted}
    return {
        "load": f"log{rows}.csv",
        "episode_column": "episode",
        "reward_column": "reward",
    } | columns
