"""Small runs of every kind, as a release stores them.

A new format gets its fixture from: python tests/stored_runs.py tests/formats/runs-N.zip
That also writes golden-N.json.xz, which holds what the same release did with those runs.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import golden
import gymnasium
import numpy as np
import toy_process
from toys import Spot, Toy, box

import trimtab
from trimtab.adapt.remedies import Remedy
from trimtab.cli.main import main
from trimtab.training.adapting import Adapter
from trimtab.training.on_plant import coach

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

# These stop in the middle of an episode, and of a block where their loop can.
_SHORT = "--steps 38 --hidden 4 --batch-size 8 --eval-episodes 1"
_MIDWAY = f"{_SHORT} --warmup 16 --block 4 --replay.capacity 64"
_TEN = "--max-episode-steps 10"
_SLIDE = f"toys:Slide {_TEN} {_MIDWAY}"
_LOG = "--offline --demonstrations.load log.csv --action-low -1 --action-high 1"
_ROLLOUT = "--envs 2 --block 8 --epochs 2 --learning-rate 0.01"
_PPO = f"ppo toys:Slide {_TEN} {_SHORT} {_ROLLOUT}"
_GRU = "--recurrent --recurrent-width 3 --sequence 4"
MIDWAY = {
    "stack": f"td3 {_SLIDE} --stack 3",
    "stack-device": f"ddpg trimtab/Pendulum-v0 --max-episode-steps 15 {_MIDWAY} --stack 2",
    "stack-pictures": f"ddpg stored_runs:Film {_MIDWAY} {_PICTURES.replace('stack 1', 'stack 2')}",
    "memory-device": f"ddpg stored_runs:Drift {_MIDWAY} --memory",
    "memory-ppo": f"{_PPO} --memory --rate-limit 0.5",
    "memory-mixed": f"sac stored_runs:Pump {_MIDWAY} --memory",
    "memory-elite": f"ddpg stored_runs:Wave {_TEN} {_MIDWAY} --memory --elite.episodes 2",
    "memory-privileged": f"ddpg stored_runs:Hinted {_MIDWAY} --memory --privileged secret",
    "memory-log": f"td3 {_SHORT} {_LOG} --memory --learning-rate 0.05",
    "mask-observed": f"sac stored_runs:ObservedMask {_MIDWAY}",  # Format 2 ignored masks.
    "mask-info": f"sac stored_runs:InfoMask {_MIDWAY}",
    "weigh-actor": f"ddpg {_SLIDE} --priority.kind per --priority.weigh-actor",
    "action-embedding": f"ddpg {_SLIDE} --action-embedding 3",
    # From format 3 on.
    "gru": f"sac {_SLIDE} {_GRU}",
    "student": f"ppo stored_runs:Hinted {_SHORT} {_ROLLOUT} {_GRU} --teacher memory-privileged",
    "paced": f"sac {_SLIDE} --clock --decide-every 2 --focus.scale 0.1 --terminal-floor 0",
    "follow": f"sac toy_plants:Tank {_MIDWAY} --follow level=target --limits level<9",
}
_TINY = {"hidden": [4], "batch_size": 8, "warmup": 32, "quiet": True}
CONTINUED = ["control", "stack-agent", *MIDWAY, "preset-version"]
"""The last is only in format 2, which had that setting."""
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


class Wave(Toy):
    """Its one number follows the actions, from a random start."""

    def observe(self):
        if not self.t:
            self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.x])

    def pay(self, action):
        self.x += 0.25 * float(action[0])
        return -abs(self.x)


class Hinted(Wave):
    observation_space = gymnasium.spaces.Dict({"seen": box(1, np.inf), "secret": box(1, 99)})

    def observe(self):
        return {"seen": super().observe(), "secret": np.float32([self.t])}


class Film(Spot):
    def __init__(self):
        super().__init__(length=8)


class Drift(trimtab.DeviceEnv):
    """`Wave` in JAX. Its products are exact, so an episode replays alike on every machine."""

    observation_space, action_space, max_episode_steps = box(1, np.inf), box(1), 8

    def reset(self, key):
        import jax

        x = jax.random.uniform(key, (1,)) - 0.5
        return x, x

    def step(self, x, action, key):
        x = x + 0.25 * action
        return x, x, -abs(x[0]), False, {}


class InfoMask(Wave):
    """Forbids two of its three actions at each step, but takes any."""

    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def pay(self, action):
        return super().pay([action - 1])

    def mask(self):
        return np.eye(3, dtype=np.int8)[self.t % 3]

    def info(self):
        return {"action_mask": self.mask()}


class ObservedMask(InfoMask):
    observation_space = gymnasium.spaces.Dict(
        {"observation": box(1, np.inf), "action_mask": gymnasium.spaces.MultiBinary(3)}
    )

    def observe(self):
        return {"observation": super().observe(), "action_mask": self.mask()}

    def info(self):
        return {}


def drive(agent, steps):
    """Go on from the agent's last step, in episodes of ten. Return its actions."""
    actions = []
    for step in range(agent.steps, agent.steps + steps):
        actions.append(agent.act([np.sin(step)]))
        agent.observe([np.sin(step + 1)], -abs(actions[-1][0]), False, step % 10 == 9)
        agent.learn()
    return np.array(actions)


def resume(name):
    """Continue a run, with its log where that was unpacked. Return the exit status."""
    config, log = Path(name, "config.toml"), json.dumps(os.path.abspath("log.csv"))
    config.write_text(config.read_text().replace('"/log.csv"', log))
    return main(["resume", name, "--steps", "92" if name == "control" else "48", "--trust"])


def go_on(name):
    """Continue a stored run past the end of its episode. Return what it did, by name."""
    folder, did = Path(name), {}
    before = golden.rows(folder)
    if name == "stack-agent":
        agent = trimtab.Agent.load(folder)
        did["driven"] = drive(agent, 10)
        agent.save(folder)
    else:
        assert resume(name) == 0
    for field, rows in golden.rows(folder).items():
        did[field] = rows[len(before[field]) :]
    return did


def write_log():
    env, rng, lines = Wave(), np.random.default_rng(0), ["episode,obs_0,action,reward"]
    for episode in range(4):
        x = env.reset(seed=episode)[0][0]
        for action in rng.uniform(-1, 1, 8):
            (after,), reward, *_ = env.step([action])
            lines.append(f"{episode},{x:.3f},{action:.3f},{reward:.3f}")
            x = after
    Path("log.csv").write_text("\n".join(lines) + "\n")


def train(commands):
    for name, command in commands.items():
        assert main(["train", *command.split(), "--out", name, "--quiet"]) == 0
        without_this_folder(name)


def without_this_folder(run):
    """A run names its data by a path of this machine."""
    for file in Path(run, "config.toml"), Path(run, "log.txt"):
        file.write_text(file.read_text().replace(os.getcwd(), ""))


def save_agent(name, steps, **settings):
    small = {"hidden": [4], "batch_size": 8, "warmup": 16, "replay": {"capacity": 200}}
    agent = trimtab.Agent("sac", box(1), box(1), **small, **settings)
    drive(agent, steps)
    agent.save(name)


def brief_rounds():
    return patch.multiple(coach, EARLY_STEPS=64, LATE_STEPS=64)


def make_with_models():
    """Store a plant's model, a run in one, and a run that is in mid-trial on its plant."""
    data = toy_process.write_log(rows=600)
    trimtab.fit(out="plant.safetensors", demonstrations=data, quiet=True, **toy_process.BOUNDS)
    offline = {"offline": True, "model_based": True, "demonstrations": data, **toy_process.BOUNDS}
    trimtab.train("auto", out="in-model", steps=128, eval_episodes=1, **offline, **_TINY)
    without_this_folder("in-model")

    def stop(event):
        if event.kind == "step" and event.step == 130:
            event.stop()

    real = {"model_based": True, "baseline": "toy_process:PI", "steps": 200, "callback": stop}
    with brief_rounds():
        trimtab.train("auto", "toy_process:Process", out="on-plant", **real, **_TINY)


def make_in_mid_trial():
    remedies = iter([[Remedy("memory", "A test asks for it", {"memory": True})]])

    def called_for(adapter, real=Adapter._called_for):
        list(real(adapter))  # It notes the warm-up's level.
        return next(remedies, [])

    budget = {"steps": 3_000, "horizon": 6_400, "updates_per_step": 0.1}
    with patch.object(Adapter, "_called_for", called_for):
        trimtab.train("auto", "stored_runs:Wave", out="mid-trial", **budget, **_TINY)


def make():
    Path("larger").mkdir()
    with contextlib.chdir("larger"):
        make_with_models()
        make_in_mid_trial()
    write_log()
    train(COMMANDS | MIDWAY)
    Path("sweep.toml").write_text(SWEEP)
    assert main(["sweep", "sweep.toml", "--out", "sweep", "--quiet"]) == 0
    Path("sweep/report.html").unlink()
    save_agent("agent", 30)
    save_agent("stack-agent", 25, stack=2)


def record(path):
    """Write how the policies here act, and how the runs go on. That changes the runs."""
    files = [file.as_posix() for file in golden.policy_files()]
    policies, runs = {file: golden.play(file, Wave) for file in files}, {}
    for name in filter(os.path.exists, CONTINUED):
        did = go_on(name)
        runs[name] = {"did": did, "played": golden.play(f"{name}/policy.safetensors", Wave)}
    golden.save(path, {"policies": policies, "runs": runs})


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute().with_suffix("")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        shutil.make_archive(str(target), "zip")
        record(target.with_name(target.name.replace("runs", "golden") + ".json.xz"))
