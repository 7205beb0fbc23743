"""Any set of features trains, resumes exactly after a kill, and exports."""

import itertools
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from controllers import InC, InOnnx
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL, assert_same_agent, learning_metrics
from toys import box

import trimtab
from trimtab.cli.main import main
from trimtab.training.checkpointing import CheckpointManager

LENGTH, STEPS, KILLED_AT = 11, 96, 48
SETTINGS = {
    "residual": {"residual": True},
    "memory": {"memory": True},
    "recurrent": {"recurrent": True, "recurrent_width": 3, "sequence": 4},
    "smoothness": {"smoothness": 1},
    "rate_limit": {"rate_limit": [0.5]},
    "limits": {"limits": ["heat < 0.5"]},
    "stack": {"stack": 2},
    "hindsight": {"hindsight.kind": "future"},
    "pictures": {"encoder.width": 0.1, "encoder.features": 2},
    "baseline": {},
    "masks": {},
}
LOOPS, LEARNERS = ("host", "vector", "device", "agent"), ("td3", "sac", "ppo")
MEANINGLESS = [
    {"masks", "residual"},  # A choice can be neither corrected by a share nor moved slowly.
    {"masks", "rate_limit"},
    {"masks", "td3"},
    {"hindsight", "ppo"},  # It has no replay to relabel.
    *({"recurrent", other} for other in ("pictures", "stack", "hindsight")),  # These are refused.
]


def draw_sets(seed=0):
    """Take the random set that adds the most, until every pair that has a meaning is in one."""
    rng, names = random.Random(seed), [*SETTINGS, *LOOPS, *LEARNERS]
    pairs = [{*pair} for pair in itertools.combinations(names, 2) if {*pair} not in MEANINGLESS]
    missing = [pair for pair in pairs if not (pair <= {*LOOPS} or pair <= {*LEARNERS})]
    drawn = (
        {name for name in SETTINGS if rng.random() < 0.5}
        | {rng.choice(LOOPS), rng.choice(LEARNERS)}
        for _ in range(4_000)
    )
    sets = [own for own in drawn if not any(pair <= own for pair in MEANINGLESS)]
    while missing:
        own = max(sets, key=lambda own: sum(pair <= own for pair in missing))
        assert any(pair <= own for pair in missing)
        missing = [pair for pair in missing if not pair <= own]
        yield sorted(own)


class Rules:
    """A point that slides to its goal, in NumPy or JAX. With masks, its side forbids one gear."""

    def __init__(self, features):
        self.features, parts = features, ("observation", "achieved_goal", "desired_goal")
        eye = {"eye": spaces.Box(0, 255, (16, 16, 3), np.uint8)} if "pictures" in features else {}
        self.observation_space = spaces.Dict({key: box(1, np.inf) for key in parts} | eye)
        geared = spaces.Dict(gear=spaces.Discrete(3), push=box(1))
        self.action_space = geared if "masks" in features else box(1)

    def seen(self, xp, x, goal):
        seen = {"observation": x, "achieved_goal": x, "desired_goal": goal}
        if "pictures" in self.features:
            row = 100 + 100 * xp.sin(x + xp.arange(16))
            seen["eye"] = xp.broadcast_to(row[:, None], (16, 16, 3)).astype(np.uint8)
        mask = xp.concatenate([x > 0, x == x, x <= 0])
        return seen, {"heat": x[0]} | ({"action_mask": mask} if "masks" in self.features else {})

    def moved(self, xp, x, goal, action):
        if "masks" not in self.features:
            return x + 0.25 * action
        is_allowed = self.seen(xp, x, goal)[1]["action_mask"][action["gear"]]
        push = 0.125 * (1 + action["gear"]) * action["push"]
        return xp.where(is_allowed, x + push, np.nan).astype(np.float32)  # A NaN stops the run.

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired).sum(-1)


class OnHost(Rules, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.x, self.goal) = 0, np.float32(self.np_random.uniform(-1, 1, (2, 1)))
        return self.seen(np, self.x, self.goal)

    def step(self, action):
        self.t, self.x = self.t + 1, self.moved(np, self.x, self.goal, action)
        seen, info = self.seen(np, self.x, self.goal)
        return seen, self.compute_reward(self.x, self.goal, info), False, self.t == LENGTH, info


class OnDevice(Rules, trimtab.DeviceEnv):
    max_episode_steps = LENGTH

    def reset(self, key):
        state = tuple(jax.random.uniform(key, (2, 1), minval=-1))
        return state, *self.seen(jnp, *state)

    def step(self, state, action, key):
        state = self.moved(jnp, *state, action), state[1]
        seen, info = self.seen(jnp, *state)
        return state, seen, self.compute_reward(*state, info), False, info


def vector(features):
    return SyncVectorEnv([lambda: OnHost(features)] * 2)


class Integral:
    """A baseline with a state, which a resumed run has to bring back."""

    total = 0.0

    def __call__(self, seen):
        self.total += 0.2 * float(seen["desired_goal"][0] - seen["observation"][0])
        return [self.total]


class Geared(Integral):
    def __call__(self, seen):
        return {"gear": 1, "push": super().__call__(seen)}


def settings_of(features):
    algorithm = next(name for name in features if name in LEARNERS)
    own = SMALL["ppo" if algorithm == "ppo" else "off-policy"] | {"steps": STEPS, "stack": 1}
    own |= {"block": 8, "epochs": 1, "batch_size": 8} if algorithm == "ppo" else {"warmup": 16}
    for name in features:
        own |= SETTINGS.get(name, {})
    if "residual" in features or ("baseline" in features and "agent" not in features):
        own["baseline"] = Geared if "masks" in features else Integral
    return algorithm, own


def train_twice(features):
    """Train `whole`, and go on with `cut`, which holds what a kill in mid-episode would leave."""
    algorithm, own = settings_of(features)
    env = vector if "vector" in features else OnDevice if "device" in features else OnHost
    own |= {"env_kwargs": {"features": features}, "envs": 2, "quiet": True}
    own |= {"log_every": 16, "checkpoint_every": KILLED_AT}
    if env is vector:
        del own["envs"]

    def copy_and_save(manager, state, counters, *rest):
        if counters.step > KILLED_AT and not Path("cut").exists():
            shutil.copytree("whole", "cut")
        save(manager, state, counters, *rest)

    save = CheckpointManager.save
    with patch.object(CheckpointManager, "save", copy_and_save):
        trimtab.train(algorithm, env, out="whole", **own)
    assert trimtab.Run("cut").record["steps"] == KILLED_AT
    if env is vector:  # Its episodes cannot be replayed, so it can only go on alike each time.
        shutil.rmtree("whole")
        shutil.copytree("cut", "whole")
        trimtab.train(algorithm, env, out="whole", **own)
    trimtab.train(algorithm, env, out="cut", **own)
    assert learning_metrics(Path("cut")) == learning_metrics(Path("whole"))


def drive_twice(features):
    algorithm, own = settings_of(features)
    own = {name: value for name, value in own.items() if not name.startswith(("eval", "envs"))}
    env = OnHost(features)
    judges = {"compute_reward": env.compute_reward} if "hindsight" in features else {}
    given = algorithm, env.observation_space, env.action_space
    for name in "whole", "cut":
        agent = trimtab.Agent(*given, action_mask="masks" in features, **judges, **own)
        for step in range(STEPS):
            if not step % LENGTH:
                seen, info = env.reset(seed=step)
            if (name, step) == ("cut", KILLED_AT + 1):
                agent.save("killed")
                agent = trimtab.Agent.load("killed", trust=True, **judges)
            action = agent.act(seen, action_mask=info.get("action_mask"))
            seen, *results, info = env.step(action)
            agent.observe(seen, *results, info=info, action_mask=info.get("action_mask"))
            agent.learn()
        agent.save(name)


def assert_exports_agree(features):
    policy, env, actions = trimtab.load_policy("cut"), OnHost(features), []
    files = ["policy.onnx"] + ["policy.c"] * ("pictures" not in features)
    assert not any(main(["export", "cut", file]) for file in files)
    in_c = InC() if "policy.c" in files else None
    for seed in range(2):
        (seen, info), in_onnx, baseline = env.reset(seed=seed), InOnnx(policy), Integral()
        for each in filter(None, (policy, in_c)):
            each.reset()
        for _ in range(LENGTH):
            theirs, mask = baseline(seen) if policy.is_residual else None, info.get("action_mask")
            action = policy(seen, baseline_action=theirs, action_mask=mask)
            actions.append(policy.interface.bounds.flat(action))
            inputs = [field.find(seen | info) for field in policy.interface.fields]
            beside = [theirs] * policy.is_residual
            np.testing.assert_allclose(in_onnx(*inputs, *beside), actions[-1], atol=2e-5)
            if in_c:
                np.testing.assert_allclose(in_c(np.hstack(inputs), *beside), actions[-1], atol=2e-5)
            seen, *_, info = env.step(action)
    assert np.ptp(actions, axis=0).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("features", list(draw_sets()), ids="+".join)
def test_a_set_of_features_trains_resumes_and_exports(features):
    (drive_twice if "agent" in features else train_twice)(features)
    assert_same_agent(Path("cut"), Path("whole"))
    assert_exports_agree(features)
