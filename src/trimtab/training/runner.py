"""Trains seeds in this process: builds their loop, and runs it until they end."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from trimtab.agent.teaching import Teacher
from trimtab.assembly.agreement import check_new_run
from trimtab.assembly.environment import Opened
from trimtab.assembly.setup import Setup
from trimtab.assembly.variants import Variant, variant
from trimtab.config.request import SetBy
from trimtab.config.settings import Watching
from trimtab.core import references
from trimtab.core.errors import Interrupted, NotFinite, TrimtabError, UsageError
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.source import Source
from trimtab.loops.change_check import replayed
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.monitor.advice import Advisor
from trimtab.monitor.background import BackgroundLoggers
from trimtab.monitor.callbacks import Callbacks
from trimtab.monitor.estimate import Estimator
from trimtab.nets.kernels.calls import noting_use
from trimtab.store.folder import RunFolder
from trimtab.training.arena import Evaluator
from trimtab.training.ending import end
from trimtab.training.loop_builder import LoopBuilder
from trimtab.training.on_plant.coach import plan_of
from trimtab.training.session import Session

FINGERPRINT_STEPS, FINGERPRINT_NUMBERS = 20, 64


def train_here(
    opened: Opened,
    setup: Setup,
    simulators: tuple[Simulators, Simulators],
    folders: dict[int, RunFolder],
    callbacks: Callbacks,
    stack: contextlib.ExitStack,
    commit: Callable[[RunFolder], None],
    accepts_changes: bool,
) -> list[TrimtabError]:
    """Train a seed in each folder (several only in the device loop), and return the failures.

    `commit` is called for a folder once nothing can refuse the run any more.
    """
    config, (training, evaluation) = setup.config, simulators
    shown = opened.source.with_env(config.run.eval_env, config.run.eval_env_kwargs)
    evaluator = Evaluator(evaluation, shown, config.run.target(training.description))
    evaluator.given = [name for name, by in config.set_by.items() if by is SetBy.USER]
    # A vector of copies is no real plant, and an offline run's steps are updates.
    if opened.source.is_instance and training.independent and not config.given.get("offline"):
        evaluator.instance, evaluator.is_borrowed = training.description, evaluation is training
    teaching = getattr(setup.agent, "teaching", None)
    if teaching and evaluation.description.interface.fields == teaching.student.fields:
        evaluator.teacher = partial(Teacher, teaching)
    wrappers = _wrapper_names(opened.source, training.description)
    about = setup.about(training.description, wrappers)
    is_new = not any((folder.path / "checkpoint").exists() for folder in folders.values())
    if is_new and not accepts_changes:
        check_new_run(config.run, wrappers, training.description, evaluation.description)
    if setup.logs and setup.held_out:
        judge, doubt = setup.logs.judge, setup.logs.doubt
        evaluator.estimate = Estimator(training.description.interface, setup.held_out, judge, doubt)
    sessions, is_offline = [], config.given.get("offline", False)
    first = Variant(config, setup.agent, training.description.interface)
    variants = partial(variant, first, training.description)
    for seed, folder in folders.items():
        watching = config.build(Watching)
        watching = watching if callbacks.has_trackers else replace(watching, track=())
        loggers = BackgroundLoggers(watching, shown, folder.path)
        stack.callback(loggers.abandon)
        run = config.changed(seed=seed).run
        advisor = Advisor(setup.agent, training.description.interface, config.given)
        session = Session(run, about, folder, variants, evaluator, callbacks, loggers, advisor)
        sessions.append(session)
    failures = []
    # Seeds that were saved at different steps cannot share their counters.
    sessions.sort(key=lambda session: session.start.counters.step)
    groups = [list(g) for _, g in itertools.groupby(sessions, lambda s: s.start.counters.step)]
    # Calls back to a baseline cannot run in a `vmap`, and seeds that adapt go their own ways.
    is_each_alone = opened.source.residual or config.run.adapt or config.given.get("model_based")
    for group in [[session] for session in sessions] if is_each_alone else groups:
        step = group[0].start.counters.step
        opening = _opening(setup, step)
        for session in group:
            session.show(opening)
        callbacks.display.say("Compiling. The first time takes some seconds; then it is cached.")
        starts, outside = [session.start for session in group], callbacks.interruption.outside
        building = LoopBuilder(opened, setup, training, group, evaluator, callbacks)
        runner, group[0].rebuild = building.runner(starts[0]), building.again
        has_changed = not (is_offline or config.given.get("model_based")) and outside(
            _has_changed, opened, setup, group, runner, training, evaluator
        )
        if has_changed and not accepts_changes:
            raise UsageError(
                f"The simulator no longer behaves as it did in {group[0].folder.path}: the same "
                "seed and actions give other results. It may have been edited, or it keeps a count "
                "that starts again, as a curriculum does. To go on with the old experience all the "
                "same, pass --accept-changed-env. For a new run from this one, use --init-from."
            )
        with noting_use() as arithmetic:
            loop = building.loop(runner, starts)
        for lane, session in enumerate(group):
            commit(session.folder)
            session.folder.update_record(**{"kernels": None} | arithmetic)
            session.folder.log(opening)
            session.begin(loop, lane)
            if has_changed:
                session.folder.note_changes(step, {"simulator": ["as it began", "changed"]})
                session.say("The simulator has changed, and the run goes on as you asked.")
            if loop.episodes_cut:
                session.say(
                    f"Could not bring {loop.episodes_cut} running episode(s) back, so they end "
                    "as truncated. The run goes on, but not exactly as it would have."
                )
        del starts, loop, runner  # A change of agent has to free the old replay.
        failures += _turn(group, callbacks)
    return failures


def _wrapper_names(source: Source, description: Description) -> list[str]:
    """Name the wrappers inside the environment, and then those of the setting `wrappers`."""
    named = [Path(references.name_of(each)).name for each in source.wrappers]
    inner = [each for each in description.wrappers if not any(each in name for name in named)]
    return inner + named


def _opening(setup: Setup, step: int) -> str:
    run, algorithm = setup.config.run, references.name_of(setup.config.algorithm)
    budget = f"{run.steps:,} steps" if run.steps else f"{run.episodes:,} episodes"
    text = f"{algorithm} ({run.preset}) on {references.name_of(setup.config['env'])} for {budget}"
    if setup.config.given.get("offline"):
        unit = "updates" if setup.config.learns_from_rows else "steps in a model"
        text = f"{algorithm} ({run.preset}) offline for {run.steps:,} {unit}"
    text += f", from step {step:,}" if step else ""
    text += f". Device: {setup.device.platform} ({setup.device_reason})."
    text = " ".join([text, *setup.notices, *(f"Warning: {each}" for each in setup.warnings)])
    agent, steps = setup.agent, run.steps
    if setup.config.learns_between_episodes:
        return f"{text} {plan_of(setup.config)}"
    if steps and (steps < agent.block * run.envs or not agent.updates_between(0, steps)):
        text += " Warning: the run ends before its first update."
        text += " Raise steps, or lower warmup or block."
    return text


def _has_changed(
    opened: Opened,
    setup: Setup,
    group: Sequence[Session],
    runner: EpisodeRunner | None,
    training: Simulators,
    evaluator: Evaluator,
) -> bool:
    """Return whether the simulator differs from the one that the checkpoint was made with."""
    if runner is None:
        simulators = evaluator.simulators  # Their programs are compiled in any case.
        if getattr(simulators, "batch", None) is not getattr(training, "batch", ()):
            return False
        size = training.description.interface.bounds.sent_size
        actions = np.random.default_rng(0).uniform(0, 1, (FINGERPRINT_STEPS, size))
        replay = partial(replayed, simulators, 0, list(actions.astype(np.float32)))
        try:
            table = replay()
            if opened.source.residual and not np.array_equal(table, replay()):
                return False  # The baseline is random.
        except NotFinite:  # The run will say where.
            return False
        table = table[:, -FINGERPRINT_NUMBERS:]
        same_device = group[0].folder.record().get("device") == setup.device.platform
        return any([session.sees_a_change(table) for session in group]) and same_device  # noqa: C419
    saved = group[0].start.saved or {}
    runner.change_check.restore({k.removeprefix("pool/"): array for k, array in saved.items()})
    is_fresh = not opened.source.is_instance and opened.source.env != "unity"
    if has_changed := runner.change_check.sees_a_change(training, is_fresh, opened.repeats):
        runner.change_check.forget()
    return has_changed


def _turn(sessions: Sequence[Session], callbacks: Callbacks) -> list[TrimtabError]:
    interruption, failures = callbacks.interruption, []

    def running() -> list[Session]:
        return [session for session in sessions if session.status == "running"]

    def fail(session: Session, error: BaseException) -> None:
        ending = end(session, error, interruption.is_sound)
        if isinstance(ending, TrimtabError):
            failures.append(ending)

    def each(work: Callable[[Session], None]) -> None:
        for session in running():
            interruption.is_sound = False
            try:
                work(session)
            except TrimtabError as error:  # One seed's failure spares the others.
                fail(session, error)

    def interrupted() -> object:
        return interruption.signal or sessions[0].listener.stop_asked

    def rescue(is_final: bool) -> None:
        for session in running():
            if is_final:
                fail(session, Interrupted(interruption.signal or 0))
            else:
                session.save()

    interruption.rescue = rescue
    try:
        each(Session.attend)
        while live := running():
            interruption.check()
            reports = live[0].loop.run(min(session.next_stop() for session in live), interrupted)
            each(lambda session: session.absorb(reports[session.lane]))  # noqa: B023
            each(Session.tell)
            each(Session.attend)
    except BaseException as error:
        interruption.rescue, before = None, len(failures)
        for session in running():
            fail(session, error)
        if len(failures) == before:
            raise
    finally:
        interruption.rescue = None
    return failures
