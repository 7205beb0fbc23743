"""Records what a release's policies do, in a file that later releases are compared with."""

import json
import lzma
import pkgutil
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
from helpers import replay

import trimtab

MOST_STEPS = 12


def save(path, values):
    def described(array):
        return {"dtype": array.dtype.name, "text": array.astype(str).tolist()}

    path.write_bytes(lzma.compress(json.dumps(values, default=described).encode()))


def load(path):
    def restored(value):
        if value.keys() != {"dtype", "text"}:
            return value
        text = np.array(value["text"])
        return text == "True" if value["dtype"] == "bool" else text.astype(value["dtype"])

    return json.loads(lzma.decompress(path.read_bytes()), object_hook=restored)


def policy_files():
    found = (file for name in ("policy", "best") for file in Path().rglob(f"{name}.safet*"))
    return sorted(file for file in found if "larger" not in file.parts)


def rows(folder):
    """Return the rows of replay by field. PPO and offline runs have none."""
    return replay(folder) if any(folder.glob("checkpoint/replay-*")) else {}


def _setting(file, name):
    return tomllib.loads(Path(file).with_name("config.toml").read_text()).get(name)


def policy_in(file):
    """Load a policy, with its run's baseline if it is a residual."""
    if not _setting(file, "residual"):
        return trimtab.load_policy(file)
    return trimtab.load_policy(file, baseline=pkgutil.resolve_name(_setting(file, "baseline"))())


def play(file, default_env):
    """Return two episodes of (observation, action, any mask), and the actions' widest range."""
    name, policy, episodes = _setting(file, "env"), policy_in(file), []
    if not name:
        env = default_env()
    else:
        env = pkgutil.resolve_name(name)() if ":" in name else gymnasium.make(name)
    if isinstance(env, trimtab.DeviceEnv):
        env = _Stepped(env)
    is_team = hasattr(env, "possible_agents")
    for seed in range(2):
        policy.reset()
        (observation, info), steps, is_over = env.reset(seed=seed), [], False
        while not is_over and len(steps) < MOST_STEPS:
            if is_team:
                observation = {agent: observation[agent] for agent in env.agents}
            mask = {"action_mask": info["action_mask"]} if policy.interface.mask_is_beside else {}
            steps.append((observation, policy(observation, **mask), *mask.values()))
            observation, _, terminated, truncated, info = env.step(steps[-1][1])
            is_over = not env.agents if is_team else terminated or truncated
        episodes.append(steps)
    spaces = map(env.action_space, env.possible_agents) if is_team else [env.action_space]
    boxes = map(gymnasium.spaces.flatten_space, spaces)
    return {"episodes": episodes, "range": max(float((b.high - b.low).max()) for b in boxes)}


class _Stepped:
    """Gives a `DeviceEnv` the methods of Gymnasium."""

    def __init__(self, env):
        self.env, self.action_space = env, env.action_space

    def reset(self, seed):
        import jax

        self.key = jax.random.key(seed)
        self.state, observation = self.env.reset(self.key)
        return np.asarray(observation), {}

    def step(self, action):
        self.state, observation, reward, ends, info = self.env.step(self.state, action, self.key)
        return np.asarray(observation), reward, ends, False, info
