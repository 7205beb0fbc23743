"""Trains seeds in this process: picks the loop, and turns it until they end."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.agent import Agent
from trimtab.core import references
from trimtab.core.errors import Interrupted, RunError, SimulatorError, TrimtabError
from trimtab.envs.checks.endings import EndingCheck
from trimtab.envs.device import DeviceSimulators
from trimtab.envs.pool import Pool
from trimtab.envs.simulators import Description, Simulators
from trimtab.envs.source import Source
from trimtab.nets.kernels.fusing import noting_use
from trimtab.store.folder import LOG, RunFolder
from trimtab.training.advice import Advisor
from trimtab.training.companions import Companions, Watching
from trimtab.training.device_loop import DeviceLoop
from trimtab.training.evaluation import Judge
from trimtab.training.events import Audience
from trimtab.training.host_loop import HostLoop
from trimtab.training.loop import Loop
from trimtab.training.preparation import Setup
from trimtab.training.session import Session


def train_here(
    setup: Setup,
    simulators: tuple[Simulators, Simulators],
    folders: dict[int, RunFolder],
    audience: Audience,
    stack: contextlib.ExitStack,
) -> list[TrimtabError]:
    """Trains a seed in each folder; more than one only in the device loop. Returns the failures."""
    config, (training, evaluation) = setup.config, simulators
    judge = Judge(evaluation, config.run.target(training.description))
    name = references.name_of(config.algorithm)
    about: dict[str, Any] = {"algorithm": name}
    if wrappers := _wrapper_names(setup.source, training.description):
        about["wrappers"] = wrappers
    shown = setup.source.with_env(config.run.eval_env, config.run.eval_env_kwargs)
    sessions = []
    for seed, folder in folders.items():
        companions = Companions(config.build(Watching), shown, folder.path)
        stack.callback(companions.abandon)
        run = config.changed(seed=seed).run
        advisor = Advisor(setup.agent, training.description.interface, config.given)
        sessions.append(
            Session(run, about, folder, setup.agent, judge, audience, companions, advisor)
        )
    failures = []
    # Seeds that were saved at different steps cannot share their counters.
    sessions.sort(key=lambda session: session.start.counters.step)
    for step, together in itertools.groupby(sessions, lambda s: s.start.counters.step):
        group = list(together)
        for session in group:
            session.say(_opening(setup, name, step))
        audience.display.say("Compiling. The first time takes some seconds; then it is cached.")
        with noting_use() as kernels:
            loop = _build_loop(setup, training, group, judge, audience)
        for lane, session in enumerate(group):
            session.loop, session.lane = loop, lane
            session.folder.update_record(kernels=min(kernels, default=None))
            del session.start  # Lets go of the seed's own copy of replay.
            if loop.episodes_cut:
                session.say(
                    f"Could not bring {loop.episodes_cut} running episode(s) back, so they end "
                    "as truncated. The run goes on, but not exactly as it would have."
                )
        failures += _turn(loop, group, audience)
    return failures


def _wrapper_names(source: Source, description: Description) -> list[str]:
    """Those inside the environment, and then those of the setting."""
    named = [Path(references.name_of(each)).name for each in source.wrappers]
    inner = [each for each in description.wrappers if not any(each in name for name in named)]
    return inner + named


def _opening(setup: Setup, algorithm: str, step: int) -> str:
    run = setup.config.run
    budget = f"{run.steps:,} steps" if run.steps else f"{run.episodes:,} episodes"
    text = f"{algorithm} ({run.preset}) on {references.name_of(setup.source.env)} for {budget}"
    text += f", from step {step:,}" if step else ""
    text += f". {' '.join(setup.notices)}"
    agent = setup.agent
    if run.steps and (
        run.steps < agent.block * run.envs or not agent.updates_between(0, run.steps)
    ):
        text += (
            " Warning: the run ends before its first update. Raise steps, or lower warmup or block."
        )
    return text


def _build_loop(
    setup: Setup, training: Simulators, group: Sequence[Session], judge: Judge, audience: Audience
) -> Loop:
    horizon = setup.config.given["horizon"]
    if isinstance(training, DeviceSimulators) and setup.config.given["loop"] == "device":
        assert isinstance(setup.agent, Agent)
        if audience.callback:
            group[0].say(
                "The callback gets no step events in the device loop; loop = host has them."
            )
        return DeviceLoop(
            setup.agent, training.batch, horizon, [session.start for session in group]
        )
    (session,) = group
    pool = Pool(training, session.start.seed)
    on_step = (
        session.listener.on_step if audience.callback and isinstance(setup.agent, Agent) else None
    )
    overlap = setup.config.given.get("overlap", False)
    loop = HostLoop(setup.agent, pool, horizon, session.start, on_step, overlap)
    if not loop.counters.step:
        check = EndingCheck(pool.first_endings, training.description, setup.longest)
        session.check_endings = lambda: session.warn(check())
    if judge.simulators is training:
        judge.give_back = lambda: pool.cut(np.ones(training.count, bool))
        if training.count == 1:
            judge.is_free = lambda: not pool.position[0]
        else:
            session.say(
                "Each evaluation cuts the running episodes short. Give eval_env to avoid it."
            )
    return loop


def _turn(loop: Loop, sessions: Sequence[Session], audience: Audience) -> list[TrimtabError]:
    interruption, failures = audience.interruption, []

    def running() -> list[Session]:
        return [session for session in sessions if session.status == "running"]

    def each(work: Callable[[Session], None]) -> None:
        for session in running():
            try:
                work(session)
            except TrimtabError as error:  # One seed's failure spares the others.
                failures.append(_fail(session, error))

    def interrupted() -> object:
        return interruption.signal or sessions[0].listener.stop_asked

    try:
        each(Session.attend)
        while live := running():
            interruption.check()
            reports = loop.run(min(session.next_stop() for session in live), interrupted)
            each(lambda session: session.absorb(reports[session.lane]))  # noqa: B023
            each(Session.attend)
    except Interrupted:
        for session in running():
            session.save()
            session.close("interrupted")
        raise
    except TrimtabError as error:  # From the host loop, which has one seed.
        if isinstance(error, SimulatorError):
            sessions[0].save()
        failures.append(_fail(sessions[0], error))
    return failures


def _fail(session: Session, error: TrimtabError) -> TrimtabError:
    with contextlib.suppress(OSError, RunError):  # The disk may be what failed.
        session.folder.log("".join(traceback.format_exception(error)))
        session.close("failed", str(error))
    saved = session.saved_at
    kept = f"The run is saved at step {saved:,}." if saved else "No step was saved."
    failure = type(error)(f"{str(error).rstrip('.')}.\n{kept} Details: {session.folder.path / LOG}")
    failure.__cause__ = error
    return failure
