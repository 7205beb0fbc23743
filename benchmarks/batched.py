"""Trains briefly on the real ManiSkill or mjlab, and plays every stored row again on a single copy.

It needs that library and torch, which trimtab does not install. It fails if a row is not true.
Without a GPU, ManiSkill needs a recent lavapipe as its Vulkan driver.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch

import trimtab
from trimtab.envs.batched import IsaacLab

SMALL = {"steps": 160, "hidden": [16], "batch_size": 16, "warmup": 64, "eval_episodes": 1}
RENDERER = {} if torch.cuda.is_available() else {"render_backend": "cpu"}
SEEDS = {}
"""The seed of each first observation that ManiSkill has given."""


class NotingSeeds(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        SEEDS[observation[0].cpu().numpy().tobytes()] = seed
        return observation, info


def rows_of(env, **settings):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        run = trimtab.train("sac", env, out=out, quiet=True, eval_every=0, **SMALL | settings)
        return run.transitions()


def judge(name, rows, after, again):
    """Compare the stored successors and rewards with those that were played `again`."""
    error = abs(np.column_stack([after, rows["reward"]]) - again).max()
    ends = f"{rows['terminated'].sum()} terminated, {rows['truncated'].sum()} truncated"
    print(f"{name}: {len(after)} rows ({ends}), largest difference {error:.1e}", flush=True)
    assert rows["truncated"].any()
    assert error < 1e-3


def maniskill():
    import mani_skill.envs  # noqa: F401
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    make = partial(gymnasium.make, "PushCube-v1", **RENDERER)
    named = {"env_kwargs": {"num_envs": 1}, "wrappers": [NotingSeeds]}
    single = make()
    for name, env, settings in [
        ("by name", "maniskill/PushCube-v1", named),
        ("ManiSkillVectorEnv", lambda: ManiSkillVectorEnv(NotingSeeds(make())), {}),
    ]:
        rows, again, ended = rows_of(env, **settings), [], True
        for n, (seen, action) in enumerate(zip(rows["observation"], rows["action"], strict=True)):
            if ended:
                single.reset(seed=SEEDS[seen.astype(np.float32).tobytes()])
            after, reward, _, truncated, _ = single.step(action)
            assert truncated.item() == rows["truncated"][n] or n == len(rows["reward"]) - 1
            ended = rows["terminated"][n] or rows["truncated"][n]
            again.append([*after[0].tolist(), reward.item()])
        judge(f"ManiSkill, {name}", rows, rows["next_observation"], again)


def mjlab():
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import TerminationTermCfg
    from mjlab.tasks.registry import load_env_cfg

    task, seconds = "Mjlab-Cartpole-Balance", 0.5

    def make(count, **changes):
        config = load_env_cfg(task)
        config.scene.num_envs = count
        vars(config).update(changes)
        return ManagerBasedRlEnv(config, "cpu")

    def uneven():
        """Make a batch whose episodes end at different steps."""
        is_fast = TerminationTermCfg(func=lambda env: env.sim.data.qvel[:, 0].abs() > 0.7)
        endings = load_env_cfg(task).terminations | {"fast": is_fast}
        return make(4, episode_length_s=seconds, terminations=endings)

    single, given = make(1, terminations={}), {"episode_length_s": seconds, "device": "cpu"}
    for name, env, settings in [
        ("by name", f"mjlab/{task}", {"envs": 4, "env_kwargs": given}),
        ("uneven ends", uneven, {}),
        # mjlab steps and resets much as Isaac Lab's manager-based tasks do.
        ("through Isaac Lab's adapter", lambda: IsaacLab(uneven()), {}),
    ]:
        rows, again = rows_of(env, **settings), []
        single.reset()
        for seen, action in zip(rows["observation"]["critic"], rows["action"], strict=True):
            place, cosine, sine, *speeds = seen.tolist()
            single.sim.data.qpos[:] = torch.tensor([[place, np.arctan2(sine, cosine).item()]])
            single.sim.data.qvel[:] = torch.tensor([speeds])
            after, reward, *_ = single.step(torch.tensor(action[None]))
            again.append([*after["critic"][0].tolist(), reward.item()])
        judge(f"mjlab, {name}", rows, rows["next_observation"]["critic"], again)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["maniskill", "mjlab"])
    globals()[parser.parse_args().library]()
