"""Starts `train auto` on every stock task, and prints each refusal and warning.

The tasks are all that Gymnasium, Gymnasium-Robotics and DeepMind Control register, and ten of
EnvPool's behind a plain wrapper. Each goes through all that a run does before it compiles, and then
plays random episodes for the checks of how they end. With --train, each is trained for 1,000 steps.
"""

import argparse
import json
import re
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import gymnasium
import numpy as np

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.setup import open_simulators, prepare
from trimtab.config import validate
from trimtab.config.request import Config
from trimtab.envs import making
from trimtab.envs.checks.endings import EndingCheck
from trimtab.envs.checks.faults import UNSEEDED
from trimtab.envs.checks.trials import Trials
from trimtab.envs.episodes import FIRST_ENDINGS
from trimtab.store.folder import RunFolder

POOLED = [
    "HopperHop-v1", "FingerSpin-v1", "HumanoidWalk-v1", "QuadrupedRun-v1", "WalkerWalk-v1",
    "ManipulatorBringBall-v1", "CheetahRun-v1", "Ant-v4", "CartPole-v1", "LunarLander-v2",
]  # fmt: skip
EPISODE_STEPS = 150
"""Longer episodes are not waited for."""


class Pooled(gymnasium.Env):
    """One task of EnvPool as a user would wrap it. It ignores the seed, which a pool takes once."""

    def __init__(self, task: str) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(task, num_envs=1)
        self.observation_space = self.pool.observation_space
        self.action_space = self.pool.action_space

    def reset(self, *, seed=None, options=None):
        return first(self.pool.reset()[0]), {}

    def step(self, action):
        return *map(first, self.pool.step(np.asarray(action)[None])[:4]), {}


def first(batch):
    return {key: first(batch[key]) for key in batch} if isinstance(batch, dict) else batch[0]


def all_tasks() -> list[str]:
    """One task of each family comes first, and the variants follow."""
    from dm_control import suite

    making.register_extras("")
    names = [name for name in gymnasium.registry if not name.startswith("trimtab/")][::-1]
    names += [f"dm_control/{domain}-{task}" for domain, task in suite.ALL_TASKS]
    seen, place = Counter(), {}
    for name in names:
        family = re.split(r"-|Maze|Manipulate|Dense|Sparse", name)[0]
        place[name] = seen[family]
        seen[family] += 1
    return [f"envpool/{task}" for task in POOLED] + sorted(names, key=place.get)


def request(name: str) -> dict:
    suite, _, task = name.partition("/")
    return {"env": Pooled, "env_kwargs": {"task": task}} if suite == "envpool" else {"env": name}


def start(name: str, folder: Path) -> list[str]:
    """The warnings of a run's opening, and of the endings of random episodes."""
    asked = Config.gather(None, {"algorithm": "auto", **request(name)})
    with as_guest(), ExitStack() as stack:
        opened = open_job(asked, RunFolder(folder), None, False, stack)
        opened, setup = prepare(opened, None, stack)
        said = [*validate.warnings_about(asked, opened.config), *setup.warnings]
        training, _ = open_simulators(opened, setup.device, stack)
        trials, endings = Trials(training, np.inf), []
        check = EndingCheck(endings, training.description, opened.longest, opened.has_clock)
        for seed in range(FIRST_ENDINGS):
            episode = trials.play(seed, trials.random(seed), EPISODE_STEPS)
            if not episode.terminated:  # Only terminations and one-step episodes draw a warning.
                break
            endings.append(episode.ending)
            said += map(str, check())
    return said


def train(name: str, folder: Path) -> list[str]:
    short = {"steps": 1_000, "warmup": 500, "eval_episodes": 1, "eval_max_steps": EPISODE_STEPS}
    trimtab.train("auto", out=folder, quiet=True, **short, **request(name))
    return re.findall(r"Warning: (.*?)(?= Warning: |$)", (folder / "log.txt").read_text(), re.M)


def outcome(name: str, trains: bool = False) -> tuple[str, str]:
    """ "ok", "warned", "refused", or "absent" for a task that Gymnasium itself cannot make."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        try:
            said = (train if trains else start)(name, Path(scratch, "run"))
        except Exception as error:
            try:
                if name in gymnasium.registry:
                    gymnasium.make(name).close()
            except Exception as its_own:
                return "absent", f"{type(its_own).__name__}: {its_own}"
            return "refused", f"{type(error).__name__}: {error}"
    if name.startswith("envpool/"):  # The wrapper does ignore its seed.
        said = [text for text in said if text != str(UNSEEDED)]
    return "warned" if said else "ok", " ".join(said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tasks")
    parser.add_argument("--train", action="store_true", help="train each task briefly")
    parser.add_argument(
        "--results", type=Path, help="a file to add to; its passed tasks are skipped"
    )
    arguments = parser.parse_args()
    file, results = arguments.results, {}
    if file and file.exists():
        results = json.loads(file.read_text())
    for name in filter(re.compile(arguments.pattern).search, all_tasks()):
        if results.get(name, [""])[0] not in ("ok", "absent"):
            results[name] = status, text = outcome(name, arguments.train)
            print(f"{status:8} {name} {' '.join(text.split())[:300]}", flush=True)
            if file:
                file.write_text(json.dumps(results, indent=0))
    counts = Counter(status for status, _ in results.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    raise SystemExit(bool(counts["warned"] + counts["refused"]))


if __name__ == "__main__":
    main()
