"""The Python interface: `train`, `resume` and the run that they return."""

import os
import signal
import time
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core import references
from trimtab.core.errors import Interrupted, UsageError
from trimtab.core.fields import Reference
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs.checks.faults import UNSEEDED
from trimtab.envs.checks.sharing import repeats
from trimtab.envs.source import Source
from trimtab.envs.spaces import ActionTable
from trimtab.store.folder import CONFIG, RunFolder
from trimtab.store.policy import AnyPolicy
from trimtab.store.policy_file import load_policy, stored_table
from trimtab.training import evaluation, hardware
from trimtab.training.archive import stored_reading
from trimtab.training.config import Config
from trimtab.training.display import choose_display
from trimtab.training.evaluation import Evaluation
from trimtab.training.events import Audience, Callback, Interruption
from trimtab.training.launch import launch
from trimtab.training.schema import settings_of
from trimtab.training.settings import RunSettings

PathLike = str | os.PathLike[str]


class Run:
    """A run folder."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._folder = RunFolder(self.path)
        self._settings = self._folder.config()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def record(self) -> dict[str, Any]:
        """What run.json holds: status, steps, eval_return, solved, seconds, versions, git."""
        return self._folder.record()

    @property
    def seeds(self) -> list["Run"]:
        """The run of each seed, or just this one if it was trained without `seeds`."""
        if "seeds" not in self._settings:
            return [self]
        first = self._settings["seed"]
        runs = [Run(self.path / f"seed-{first + n}") for n in range(self._settings["seeds"])]
        return [run._with_objects(self._settings) for run in runs]

    def policy(self, *, best: bool = False, agent: str | int | None = None) -> AnyPolicy:
        candidates = references.load(self._settings.get("candidates"))
        return load_policy(self.path, best=best, agent=agent, candidates=candidates)

    def evaluate(
        self,
        episodes: int = 20,
        *,
        seed: int = 0,
        best: bool = False,
        env: Reference | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> Evaluation:
        """Plays fresh noise-free episodes, which no training or choice of `best` has seen.

        With several seeds, each plays that many, and the result holds them all.
        """
        if "seeds" in self._settings:
            options: dict[str, Any] = {
                "seed": seed,
                "best": best,
                "env": env,
                "env_kwargs": env_kwargs,
            }
            return Evaluation.joined([run.evaluate(episodes, **options) for run in self.seeds])
        policy = self.policy(best=best)
        run, source = evaluation_job(self, episodes, seed, env, env_kwargs)
        with closing(source.open(1)) as opened:
            theirs = opened.description.interface.public
            policy.interface.require_same_spaces(theirs, "The policy", "the environment")
            simulators = evaluation.widened(opened, run.eval_episodes)
            if simulators is not opened:
                hardware.use_compilation_cache()
            seeds = evaluation.episode_seeds(run.seed, Stream.TEST_EPISODES, run.eval_episodes)
            result = evaluation.evaluate(policy, simulators, seeds, run.eval_max_steps)
            if simulators is opened and source.env != "unity" and not repeats(opened):
                warnings.warn(str(UNSEEDED), stacklevel=2)
            return result

    def _with_objects(self, settings: dict[str, Any]) -> "Run":
        """Remembers what was passed as objects, which the folder cannot name."""
        names = ("env", "eval_env", "wrappers", "candidates")
        self._settings |= {name: settings[name] for name in names if name in settings}
        return self


def evaluation_job(
    of: Run, episodes: int, seed: int, env: Reference | None, env_kwargs: dict[str, Any] | None
) -> tuple[RunSettings, Source]:
    """The checked settings of an evaluation, and its environment."""
    run = settings_of(RunSettings, of._settings | {"eval_episodes": episodes, "seed": seed})
    source = settings_of(Source, of._settings).with_env(run.eval_env, run.eval_env_kwargs)
    if env is None and source.env is None:
        raise UsageError(f"{of.path} was saved by an Agent, and names no environment. Pass --env.")
    rows = stored_table(of.path)
    return run, replace(
        source.with_env(env, env_kwargs),
        workers=0,
        loop="host",
        reading=stored_reading(of.path),
        action_table=None if rows is None else ActionTable(rows, "The policy's table of actions"),
        seed=episode_seed(run.seed, Stream.TEST_EPISODES, 0),
    )


def train(
    algorithm: Reference | None = None,
    env: Reference | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains a policy, or continues the run in `out` if it has the same settings.

    `env` is a name, a class, a factory or an instance. `settings` override the TOML file `config`;
    a group is given as a dict, as in `noise={"kind": "ou"}`.
    """
    named = {"algorithm": algorithm, "env": env, "out": out}
    keywords = {name: value for name, value in named.items() if value is not None} | settings
    return _exit_on_signal(
        Config.gather(Path(config) if config else None, keywords), callback, quiet, False
    )


def resume(
    path: PathLike, *, callback: Callback | None = None, quiet: bool = False, **settings: Any
) -> Run:
    """Continues a run. `steps` or `episodes` gives the new total."""
    return _exit_on_signal(stored_config(Path(path), settings), callback, quiet, True)


def stored_config(path: Path, settings: dict[str, Any]) -> Config:
    path = path.expanduser()
    RunFolder(path).config()
    if "out" in settings:
        raise UsageError("A run is continued in its own folder. To branch off, use init_from.")
    return Config.gather(path / CONFIG, {**settings, "out": path})


def execute(
    config: Config, callback: Callback | None, quiet: bool, resuming: bool, began: float
) -> Run:
    with closing(choose_display(quiet)) as display:
        audience = Audience(display, callback, Interruption(), began)
        folder, config = launch(config, audience, resuming)
        display.say(f"The run is in {folder.path}.")
    return Run(folder.path)._with_objects(config.given)


def _exit_on_signal(config: Config, callback: Callback | None, quiet: bool, resuming: bool) -> Run:
    """Ctrl-C stays a KeyboardInterrupt; any other signal ends the program, as it would have."""
    try:
        return execute(config, callback, quiet, resuming, time.perf_counter())
    except Interrupted as interrupted:
        if interrupted.signal == signal.SIGINT:
            raise
        raise SystemExit(128 + interrupted.signal) from None
