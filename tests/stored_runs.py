"""Small runs of every kind, as a release stores them.

A new format gets its fixture from: python tests/stored_runs.py tests/formats/runs-N.zip
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from toys import Toy, box

import trimtab
from trimtab.cli.main import main

_BRIEF = "--steps 70 --hidden 4 --batch-size 8 --eval-episodes 1"
_OFF_POLICY = f"{_BRIEF} --warmup 16 --block 4 --replay.capacity 200"
_PENDULUM = "Pendulum-v1 --max-episode-steps 15"
_PICTURES = "--encoder.width 0.1 --encoder.features 2 --stack 1"
_CONTROL = "--smoothness 1 --rate-limit 2 --limits spill<1 --randomize gain=0.8,1.2"
COMMANDS = {
    **{name: f"{name} {_PENDULUM} {_OFF_POLICY}" for name in ("td3", "ddpg", "sac", "naf")},
    "ppo": f"ppo {_PENDULUM} {_BRIEF} --envs 2 --block 8 --epochs 1",
    "paper": f"td3 {_PENDULUM} {_OFF_POLICY} --preset paper",
    "large": f"sac trimtab/Pendulum-v0 {_OFF_POLICY} --preset large --envs 2",
    "wolpertinger": f"wolpertinger {_PENDULUM} {_OFF_POLICY} --grid 20 --k 3",
    "goals": f"td3 toys:Reach {_OFF_POLICY} --hindsight.kind future",
    "pictures": f"td3 toys:Spot {_OFF_POLICY} {_PICTURES} --privileged secret",
    "table": f"ddpg stored_runs:Table {_OFF_POLICY}",
    "team": f"td3 toy_teams:Shifts {_OFF_POLICY}",
    "maddpg": f"maddpg toy_teams:Chase {_OFF_POLICY} --envs 2",
    "matd3": f"matd3 toy_teams:Chase {_OFF_POLICY} --envs 2",
    "control": f"sac toy_plants:Tank {_OFF_POLICY} --baseline toy_plants:PI --residual {_CONTROL}",
    "offline": f"sac {_PENDULUM} {_BRIEF} --offline --memory --demonstrations.load td3",
    "mixed": f"sac stored_runs:Pump {_OFF_POLICY} --curriculum length=4,8",
    "seeds": f"td3 {_PENDULUM} {_OFF_POLICY} --seeds 2",
}
SWEEP = """
algorithm = "ddpg"
env = "Pendulum-v1"
max_episode_steps = 15
steps = 40
hidden = [4]
batch_size = 8
eval_episodes = 1
seeds = 1

[sweep]
confirm_seeds = 1
grid.tau = [0.01]
"""


class Table(Toy):
    """Format 1 read it as a picture."""

    observation_space = gymnasium.spaces.Box(0, 100, (16, 16))

    def observe(self):
        return np.full((16, 16), 10 * self.t, np.float32)


class Pump(Toy):
    action_space = gymnasium.spaces.Dict({"on": gymnasium.spaces.Discrete(2), "valve": box(1)})

    def observe(self):
        return np.float32([self.t])

    def pay(self, action):
        return float(action["on"] * action["valve"][0])


def drive(agent, steps):
    for step in range(steps):
        action = agent.act([np.sin(step)])
        agent.observe([np.sin(step + 1)], -abs(action[0]), False, step % 10 == 9)
        agent.learn()


def make():
    for name, command in COMMANDS.items():
        assert main(["train", *command.split(), "--out", name, "--quiet"]) == 0
    Path("sweep.toml").write_text(SWEEP)
    assert main(["sweep", "sweep.toml", "--out", "sweep", "--quiet"]) == 0
    Path("sweep/report.html").unlink()
    small = {"hidden": [4], "batch_size": 8, "warmup": 16, "replay": {"capacity": 200}}
    agent = trimtab.Agent("sac", box(1), box(1), **small)
    drive(agent, 30)
    agent.save("agent")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute().with_suffix("")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        config = Path("offline/config.toml")  # It names its data by a path of this machine.
        config.write_text(config.read_text().replace(folder, ""))
        shutil.make_archive(str(target), "zip")
