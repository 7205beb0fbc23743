"""The Python interface: `train`, `resume` and the run that they return."""

import gc
import math
import os
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.assembly.agreement import require_fit
from trimtab.assembly.control import require_signals
from trimtab.assembly.from_policy import aims_in, task_settings
from trimtab.assembly.machine.host_state import as_guest, use_compilation_cache
from trimtab.config.request import Config
from trimtab.config.schema import settings_of
from trimtab.config.settings import RunSettings
from trimtab.config.trust import code_in, remember, require_trusted, trusted_config
from trimtab.core import references
from trimtab.core.errors import Interrupted, TrimtabError, UsageError
from trimtab.core.fields import Reference
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.shell import quoted
from trimtab.envs.checks.faults import UNSEEDED
from trimtab.envs.checks.sharing import repeats
from trimtab.envs.control_task import WATCHED
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import widened
from trimtab.envs.source import Source
from trimtab.envs.spaces import ActionTable
from trimtab.monitor import evaluation
from trimtab.monitor.callbacks import Callback, Callbacks
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.margins import Margins, find_margins
from trimtab.monitor.probing import Probe
from trimtab.monitor.progress import choose_display
from trimtab.monitor.references import evaluate_baseline, for_baseline, no_correction
from trimtab.monitor.responses import StepResponse, step_responses
from trimtab.policy.file import BEST, LATEST, load_policy, needs_candidates, stored_table
from trimtab.policy.loaded import Policy
from trimtab.policy.team import AnyPolicy
from trimtab.store.checkpoint import stored_reading
from trimtab.store.folder import CONFIG, ENDED, RunFolder
from trimtab.store.secrets import scrubbed
from trimtab.training.insides import StoredCritic, transitions
from trimtab.training.launch import launch

PathLike = str | os.PathLike[str]


class Run:
    """A run folder, or one policy file."""

    def __init__(self, path: PathLike, *, trust: bool = False) -> None:
        """Open it. With `trust`, code that the folder names may run even if you never named it."""
        self._trust = trust
        self.path = Path(path).expanduser().absolute()
        self._file = self.path if self.path.is_file() else None
        if self._file and (home := _run_of(self._file)):
            self.path = home
        self._folder = RunFolder(self.path)
        if self.path.is_file():
            policy = load_policy(self.path)
            self._settings = {"seed": 0, **task_settings(policy.interface, policy.about)}
            self._settings |= aims_in(self.path)
        else:
            self._settings = self._folder.config()
        self._critic: tuple[Any, StoredCritic] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def record(self) -> dict[str, Any]:
        """What run.json holds: status, steps, eval_return, solved, seconds, versions, git."""
        return self._folder.true_record()

    @property
    def seeds(self) -> list["Run"]:
        """The run of each seed, or just this one if it was trained without `seeds`."""
        if "seeds" not in self._settings:
            return [self]
        run = settings_of(RunSettings, self._settings)
        folders = [self.path / f"seed-{run.seed + n}" for n in range(run.seeds or 1)]
        if not all((folder / CONFIG).exists() for folder in folders):
            raise UsageError(self._unfinished())
        return [Run(each, trust=self._trust)._with_objects(self._settings) for each in folders]

    def policy(self, *, best: bool = False, agent: str | int | None = None) -> AnyPolicy:
        if best and self._file:
            raise UsageError(f"best chooses within a run folder, but {self._file} is one policy.")
        source = self._file or self.path
        candidates = self._settings.get("candidates") if needs_candidates(source, best) else None
        require_trusted(self.path, {"candidates": candidates}, self._trust)
        function = references.load(candidates)
        policy = load_policy(source, best=best, agent=agent, candidates=function)
        if not (isinstance(policy, Policy) and policy.is_residual):
            return policy
        if "baseline" not in self._settings:
            raise UsageError("This policy corrects your controller. Name that in --baseline.")
        require_trusted(self.path, {"baseline": self._settings["baseline"]}, self._trust)
        return policy.correcting(references.load(self._settings["baseline"]))

    def evaluate(
        self,
        episodes: int = 20,
        *,
        seed: int = 0,
        best: bool = False,
        env: Reference | None = None,
        env_kwargs: dict[str, Any] | None = None,
        trace: bool = False,
        accept_changed_env: bool = False,
    ) -> Evaluation:
        """Play fresh noise-free episodes, which no training or choice of `best` has seen.

        With several seeds, each plays that many, and the result holds them all. With `trace`
        it has every step. `accept_changed_env` allows other wrappers, names, units or period.
        """
        if "seeds" in self._settings:
            options: dict[str, Any] = {"seed": seed, "best": best, "env": env, "trace": trace}
            options |= {"env_kwargs": env_kwargs, "accept_changed_env": accept_changed_env}
            return Evaluation.joined([run.evaluate(episodes, **options) for run in self._trained()])
        policy = self.policy(best=best)
        run, source = evaluation_job(self, episodes, seed, env, env_kwargs)
        with as_guest(), closing(source.open(1)) as opened:
            _require_playable(policy, source, opened, env, env_kwargs, accept_changed_env)
            require_signals(opened)
            simulators = widened(opened, 1 if trace else run.eval_episodes)
            if simulators is not opened:
                use_compilation_cache()
            seeds = evaluation.episode_seeds(run.seed, Stream.TEST_EPISODES, run.eval_episodes)
            result = evaluation.evaluate(
                policy, simulators, seeds, run.eval_max_steps, record=trace
            )
            if simulators is opened and source.env != "unity" and not repeats(opened):
                warnings.warn(str(UNSEEDED), stacklevel=2)
            return result.scrubbed(self._settings | {"env_kwargs": source.env_kwargs})

    def evaluate_baseline(
        self,
        episodes: int = 20,
        *,
        baseline: Reference | None = None,
        seed: int = 0,
        env: Reference | None = None,
        env_kwargs: dict[str, Any] | None = None,
        trace: bool = False,
    ) -> Evaluation:
        """Play the run's baseline, or another, on the episodes that `evaluate` plays."""
        run, source = self._baseline_job(episodes, baseline, seed, env, env_kwargs)
        seeds = evaluation.episode_seeds(run.seed, Stream.TEST_EPISODES, run.eval_episodes)
        with as_guest():
            result = evaluate_baseline(source, seeds, run.eval_max_steps, record=trace)
        return result.scrubbed(self._settings | {"env_kwargs": source.env_kwargs})

    def margins(self, *, baseline: Reference | bool = False, **options: Any) -> Margins:
        """Find the gains and the added delay up to which the policy holds the plant.

        `baseline` is True for the run's baseline in its place, or another controller. `options`
        are `seed`, `best`, `env`, `env_kwargs` and `accept_changed_env`, as for `evaluate`.
        """
        with self._probe(baseline, math.inf, **options) as probe:
            return find_margins(probe)

    def step_responses(
        self, *, baseline: Reference | bool = False, **options: Any
    ) -> dict[str, StepResponse]:
        """Find the response of each signal of `follow`. The arguments are those of `margins`."""
        own = like = self.evaluate(trace=True, **options).traces
        if baseline is not False:
            shared = {k: v for k, v in options.items() if k in ("seed", "env", "env_kwargs")}
            other = None if baseline is True else baseline
            own = self.evaluate_baseline(baseline=other, trace=True, **shared).traces
        with self._probe(baseline, math.inf, **options) as probe:
            return step_responses(own, probe, like)

    @contextmanager
    def _probe(
        self,
        baseline: Reference | bool,
        seconds: float,
        *,
        seed: int = 0,
        best: bool = False,
        env: Reference | None = None,
        env_kwargs: dict[str, Any] | None = None,
        accept_changed_env: bool = False,
    ) -> Iterator[Probe]:
        policy = None
        if baseline is not False:
            other = None if baseline is True else baseline
            run, source = self._baseline_job(1, other, seed, env, env_kwargs)
            source, cap = for_baseline(source), run.eval_max_steps * source.action_repeat
        elif "seeds" in self._settings:
            raise UsageError("Each seed has a policy of its own. Ask one of run.seeds.")
        else:
            run, source = evaluation_job(self, 1, seed, env, env_kwargs)
            policy, cap = self.policy(best=best), run.eval_max_steps
        with as_guest(), closing(source.open(1)) as opened:
            if policy:
                _require_playable(policy, source, opened, env, env_kwargs, accept_changed_env)
            yield Probe(policy or no_correction(opened), opened, source, run.seed, cap, seconds)

    def _baseline_job(
        self, episodes: int, baseline: Reference | None, *options: Any
    ) -> tuple[RunSettings, Source]:
        first = self.seeds[0]._with_objects(self._settings)
        run, source = evaluation_job(first, episodes, *options)
        if baseline is None:
            require_trusted(self.path, {"baseline": source.baseline}, self._trust)
        return run, source if baseline is None else replace(source, baseline=baseline)

    def value(self, observation: Any, action: Any = None) -> Any:
        """The discounted return that the last critic expects, in the rewards' own units.

        It takes raw inputs, one or a batch. With no action it rates the policy's.
        """
        saved = self._folder.record().get("steps")
        if self._critic is None or self._critic[0] != saved:  # The run may have been continued.
            self._critic = saved, StoredCritic(self.path, self.policy(), self._trust)
        return self._critic[1](observation, action)

    def transitions(self) -> dict[str, Any]:
        """Return replay as raw arrays: one environment's steps in order, then the next one's."""
        return transitions(self.path)

    def _trained(self) -> list["Run"]:
        """Return `seeds` if each has a policy, with a warning for any that are unfinished."""
        runs = self.seeds
        if runs != [self] and (text := self._unfinished()):
            if not all((run.path / LATEST).exists() for run in runs):
                raise UsageError(text)
            warnings.warn(f"{text} Until then, their latest policies count.", stacklevel=3)
        return runs

    def _unfinished(self) -> str:
        run, states = settings_of(RunSettings, self._settings), []
        for seed in range(run.seed, run.seed + (run.seeds or 1)):
            record = RunFolder(self.path / f"seed-{seed}").true_record()
            status = record.get("status", "not started")
            states += [] if status in ENDED else [f"seed-{seed} ({status})"]
        way = f"To finish them: trimtab resume {quoted(self.path)}"
        return f"These seeds are unfinished: {', '.join(states)}. {way}." * bool(states)

    def _with_objects(self, settings: dict[str, Any]) -> "Run":
        """Keep the settings that the folder cannot name, or that an evaluation is to watch."""
        names = ("env", "eval_env", "wrappers", "candidates", "baseline", *WATCHED)
        self._settings |= {name: settings[name] for name in names if name in settings}
        return self


def _require_playable(
    policy: AnyPolicy,
    source: Source,
    opened: Simulators,
    env: Reference | None,
    env_kwargs: dict[str, Any] | None,
    accepts_changes: bool,
) -> None:
    theirs = opened.description.interface.public.staged_like(policy.interface)
    policy.interface.require_same_spaces(theirs, "The policy", "the environment")
    # Other arguments for the run's own environment are a change that the user means.
    if not (accepts_changes or (env_kwargs and env is None)):
        require_fit(policy.about, source, opened.description, is_another=env is not None)


def _run_of(file: Path) -> Path | None:
    """Find the run folder that keeps this policy file, as that knows its environment."""
    folder = file.parent.parent if file.parent.name == "policies" else file.parent
    is_kept = file.name in (LATEST, BEST) or folder != file.parent
    return folder if is_kept and (folder / CONFIG).is_file() else None


def evaluation_job(
    of: Run, episodes: int, seed: int, env: Reference | None, env_kwargs: dict[str, Any] | None
) -> tuple[RunSettings, Source]:
    """Return the checked settings of an evaluation, and its environment."""
    run = settings_of(RunSettings, of._settings | {"eval_episodes": episodes, "seed": seed})
    source = settings_of(Source, of._settings).with_env(run.eval_env, run.eval_env_kwargs)
    if env is None and source.env is None:
        maker = "it is a bare policy" if of.path.is_file() else "an Agent or logs made it"
        raise UsageError(f"{of.path} names no environment, as {maker}. Pass --env.")
    code = {"env": None if env else source.env, "wrappers": source.wrappers}
    code["baseline"] = source.baseline if source.residual else None
    if (env or source.env) == "unity":
        code |= {"unity.python": source.unity.python, "unity.player": source.unity.player}
    require_trusted(of.path, code, of._trust)
    rows = stored_table(of.path)
    return run, replace(
        source.with_env(env, env_kwargs).usual(),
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
    accept_changed_env: bool = False,
    **settings: Any,
) -> Run:
    """Train a policy, or continue the run in `out` if it has the same settings.

    `env` is a name, a class, a factory or an instance. `settings` override the TOML file `config`;
    a group is given as a dict, as in `noise={"kind": "ou"}`.
    """
    named = {"algorithm": algorithm, "env": env, "out": out}
    keywords = {name: value for name, value in named.items() if value is not None} | settings
    with _as_a_call():
        asked = Config.gather(Path(config) if config else None, keywords)
        return execute(asked, callback, quiet, False, accept_changed_env)


def resume(
    path: PathLike,
    *,
    callback: Callback | None = None,
    quiet: bool = False,
    trust: bool = False,
    accept_changed_env: bool = False,
    **settings: Any,
) -> Run:
    """Continue a run. `steps` or `episodes` gives the new total."""
    with _as_a_call():
        config = stored_config(Path(path), settings, trust)
        return execute(config, callback, quiet, True, accept_changed_env)


def stored_config(path: Path, settings: dict[str, Any], trust: bool = False) -> Config:
    path = path.expanduser()
    if "out" in settings:
        raise UsageError("A run is continued in its own folder. To branch off, use init_from.")
    return trusted_config(path, {**settings, "out": path}, trust)


def execute(
    config: Config,
    callback: Callback | None,
    quiet: bool,
    resuming: bool,
    accepts_changes: bool = False,
) -> Run:
    began = time.perf_counter()
    if not resuming:
        remember(code_in(config))
    with closing(choose_display(quiet)) as display:
        callbacks = Callbacks(display, callback, Interruption(), began)
        try:
            folder, config = launch(config, callbacks, resuming, accepts_changes)
        except TrimtabError as error:  # It may end up in a scheduler's log.
            error.args = (scrubbed(str(error), config.given),)
            raise
        display.say(f"The run is in {folder.path}.")
    return Run(folder.path)._with_objects(config.given)


@contextmanager
def _as_a_call() -> Iterator[None]:
    """Run as a guest. Ctrl-C stays a KeyboardInterrupt, and other signals end the program."""
    try:
        with as_guest():
            yield
    except Interrupted as interrupted:
        if interrupted.signal == signal.SIGINT:
            raise
        raise SystemExit(128 + interrupted.signal) from None
    finally:
        gc.collect()  # Replay hangs in cycles, whose size Python's collector cannot see.
