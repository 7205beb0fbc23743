"""Ways to make a plant from its settings and to step it, with no learner."""

import numpy as np

from trimtab.config.request import Config
from trimtab.envs.source import Source


def source_of(env, **settings):
    return Config.gather(None, {"algorithm": "td3", "env": env, **settings}).build(Source)


def respond(env, actions, seed=0):
    """Observations from the first on, rewards, and whether the episode terminated."""
    observations, rewards, terminated = [env.reset(seed=seed)[0]], [], False
    for action in actions:
        observation, reward, terminated, _, _ = env.step(np.atleast_1d(np.float64(action)))
        observations.append(observation)
        rewards.append(reward)
        if terminated:
            break
    return np.array(observations), np.array(rewards), terminated
