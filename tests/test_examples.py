"""Each example and each large preset runs briefly."""

import math

import pytest
from helpers import EXAMPLES, metrics

import trimtab

BRIEF = {"steps": 256, "batch_size": 16, "eval_every": 0, "eval_episodes": 1, "quiet": True}


def assert_learned(run):
    last = metrics(run.path)[-1]
    assert last["updates"] > 0
    assert math.isfinite(last["critic_loss"] + last["eval_return"])


# These two have tests of their own.
CONFIGS = [path for path in sorted(EXAMPLES.glob("*.toml")) if path.stem not in ("unity", "sweep")]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_example(path):
    early = {"block": 8} if path.stem.startswith("ppo") else {"warmup": 128}
    assert_learned(trimtab.train(config=path, max_episode_steps=30, **BRIEF, **early))


@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo"])
def test_large_preset(algorithm):
    scaled_down = {"envs": 8, "hidden": [16], "preset": "large", "mixed_precision": True}
    assert_learned(trimtab.train(algorithm, "trimtab/Pendulum-v0", **BRIEF, **scaled_down))
