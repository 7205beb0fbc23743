"""Makes the fixtures of test_import.py with the real library. The tests need none of it.

    pip install stable-baselines3 sb3-contrib && python tests/sb3/make.py

Under Stable-Baselines3 1.6.2 and Gym, it makes the fixtures whose names begin with `old`.
"""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

HERE, IS_OLD = Path(__file__).parent, sb3.__version__ < "2"
sys.path.insert(0, str(HERE.parent))
if IS_OLD:
    import gym

    sys.modules["gymnasium"] = gym
from sb3_tasks import Task  # noqa: E402


class OldTask(Task):
    def reset(self):
        return super().reset()[0]

    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class Own(FlattenExtractor):
    """An extractor without weights, which the state dict does not give away."""


def make(name, algorithm, seen="box", acted="box", norm=None, sde=False, policy=None, **options):
    torch.manual_seed(0)
    env = DummyVecEnv([lambda: Monitor((OldTask if IS_OLD else Task)(seen, acted))])
    env = env if norm is None else VecNormalize(env, **norm)
    if seen.startswith("far"):  # Settle the statistics, as a million steps would.
        task = Task(seen)
        env.obs_rms.update(np.repeat([task.draw() for _ in range(100)], 10_000, 0).astype(float))
    policy = policy or ("MultiInputPolicy" if "dict" in seen else "MlpPolicy")
    is_on_policy = issubclass(algorithm, sb3.common.on_policy_algorithm.OnPolicyAlgorithm)
    own = {"n_steps": 64} if is_on_policy else {"buffer_size": 200, "batch_size": 8}
    own |= {"use_sde": True} if sde else {}
    options = {"net_arch": [6, 5]} | options
    model = algorithm(policy, env, gamma=0.9, policy_kwargs=options, **own).learn(128)
    if not name.startswith("refused"):
        record(name, model, Task(seen, acted), None if norm is None else env)
    model.save(path := HERE / f"{name}.zip")
    with zipfile.ZipFile(path) as saved:
        members = {each: saved.read(each) for each in saved.namelist()}
    data = json.loads(members["data"])
    data |= {key: None for key in ("lr_schedule", "clip_range") if key in data}  # They hold paths.
    members["data"] = json.dumps(data)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for each, content in members.items():  # Leave out what is large, or tells of the machine.
            if "optimizer" not in each and each != "system_info.txt":
                packed.writestr(each, content)
    if norm is not None:
        env.save(HERE / f"{name}.pkl")


@torch.no_grad()
def spread_actions(model, seen):
    """Change the weights so that actions vary and reach their bounds, as after a long training."""
    policy, outputs = model.policy, []
    for key, weight in policy.named_parameters():
        weight += 0.4 * torch.randn_like(weight) * ("log_std" not in key)
    head = policy.action_net if isinstance(model, sb3.PPO) else policy.actor.mu
    head = [each for each in head.modules() if isinstance(each, nn.Linear)][-1]
    with head.register_forward_hook(lambda *call: outputs.append(call[-1])):
        model.predict(seen)
    space, center, gain = model.action_space, 0, 1 / outputs[0].std(0)
    if hasattr(space, "low") and not policy.squash_output:
        center = torch.tensor((space.high + space.low).ravel() / 2)
        gain *= torch.tensor((space.high - space.low).ravel() / 3)
    head.weight *= gain[:, None]
    head.bias.copy_((head.bias - outputs[0].mean(0)) * gain + center)


def record(name, model, task, normalizer):
    task.reset(seed=1)
    rows = [task.draw(spread=1 + 7 * (n % 4 == 0)) for n in range(48)]
    is_dict = isinstance(rows[0], dict)
    raw = {k: np.array([row[k] for row in rows]) for k in rows[0]} if is_dict else np.array(rows)
    seen = normalizer.normalize_obs(raw) if normalizer else raw
    spread_actions(model, seen)
    arrays = {"action": model.predict(seen, deterministic=True)[0]}
    if name in ("ppo", "sac_leaky"):
        draws = [model.predict(seen)[0] for _ in range(2_000)]
        arrays["deviation"] = np.std(draws, 0)
    arrays |= {f"observation.{k}": x for k, x in raw.items()} if is_dict else {"observation": raw}
    np.savez_compressed(HERE / f"{name}.npz", task=task.kinds, **arrays)


if IS_OLD:
    make("old_ppo", sb3.PPO, norm={}, net_arch=[7, {"pi": [5], "vf": [3]}])
    make("old_sac", sb3.SAC, "dict", norm={"norm_obs_keys": ["z", "a"]})
    make("old_ddpg", sb3.DDPG)
    make("old_choice", sb3.PPO, "discrete", "discrete")
else:
    import sb3_contrib

    make("ppo", sb3.PPO, net_arch={"pi": [6, 6], "vf": [6, 6]})
    make("ppo_normalized", sb3.PPO, "far", norm={"clip_obs": 3.0}, activation_fn=nn.SiLU)
    make("ppo_rewards", sb3.PPO, norm={"norm_obs": False}, net_arch=[])
    make("ppo_sde", sb3.PPO, "table", "table", sde=True, activation_fn=nn.ELU)
    make("ppo_squashed", sb3.PPO, sde=True, squash_output=True)
    make("ppo_choice", sb3.PPO, "discrete", "discrete")
    make("ppo_choices", sb3.PPO, "choices", "choices")
    make("ppo_switches", sb3.PPO, "dict", "switches")
    make("sac", sb3.SAC, "dict", norm={"norm_obs_keys": ["z"], "clip_obs": 2.0, "epsilon": 0.1})
    make("sac_leaky", sb3.SAC, activation_fn=nn.LeakyReLU, net_arch={"pi": [5, 4], "qf": [3]})
    make("sac_sde", sb3.SAC, sde=True, clip_mean=0.7)
    make("td3", sb3.TD3, "far64", norm={}, activation_fn=nn.Tanh)
    make("td3_unbounded", sb3.TD3, "far", norm={"clip_obs": np.inf})
    make("td3_partly", sb3.TD3, "dict_far", norm={"norm_obs_keys": ["z"]})
    make("ddpg", sb3.DDPG, norm={})
    make("refused_a2c", sb3.A2C)
    make("refused_tqc", sb3_contrib.TQC)
    make("refused_lstm", sb3_contrib.RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=2)
    make("refused_gelu", sb3.PPO, activation_fn=nn.GELU)
    make("refused_extractor", sb3.PPO, features_extractor_class=Own)
    make("refused_picture", sb3.PPO, "picture")
