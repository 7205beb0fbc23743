"""Chooses the learner that `auto` stands for, and what its run may find out for itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import job_of, resolve
from trimtab.config.schema import schema_of
from trimtab.config.settings import Adaptable
from trimtab.core.errors import UsageError
from trimtab.core.types import Job
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.learners import AUTO, LEARNERS, USUAL
from trimtab.spaces.interface import Interface

LEAST_CHEAP_STEPS = 1_000_000
"""With fewer, PPO's policy is as a rule far behind SAC's, and SAC takes only minutes."""
MOST_CENTRALIZED = 8
"""Agents. The cost of centralized critics grows as the square of their number."""


def with_learner(asked: Config, description: Description, device_loop: bool) -> Config:
    """Replace `auto` by the first suitable learner that has every requested setting."""
    if asked.algorithm == AUTO:
        for name in _suitable(asked, description, device_loop):
            asked = as_learner(asked, name)
    return asked


def as_learner(asked: Config, name: object) -> Config:
    """Replace `auto` by the named built-in learner, if that has every requested setting."""
    if asked.algorithm != AUTO or not isinstance(name, str) or name not in LEARNERS:
        return asked
    schema = schema_of(LEARNERS[name])
    if not asked.given.keys() <= schema.entries.keys():
        return asked
    set_by = asked.set_by | {"algorithm": SetBy.IMPLIED}
    return replace(asked, algorithm=name, schema=schema, set_by=set_by)


def with_freedom(asked: Config, job: Job, simulators: Simulators) -> Config:
    """Resolve a new run, with the settings in `adapt` that apply to it and were not given."""
    config, interface = resolve(asked, job), simulators.description.interface
    names = asked.given.get("adapt", get_args(Adaptable) * is_auto(asked))
    if not names:
        return config
    if obstacle := _obstacle(config, simulators):
        if "adapt" in asked.given and not asked.complete:
            raise UsageError(f"adapt does not apply to a run with {obstacle}.")
        return config.changed(adapt=None)
    given = set(asked.given)
    if asked.complete:  # It lists every setting, so the edited ones have to be found.
        others = {k: v for k, v in asked.given.items() if k not in names}
        usual = resolve(replace(asked, given=others, complete=False), job)
        given = {name for name in names if usual[name] != config[name]}
    given |= {"memory", "clock"} if interface.stack > 1 else set()
    given |= {"n_step"} if config["smoothness"] else set()  # It would charge for later noise.
    given |= {"noise.hold"} if config.set_by["noise.hold"] is SetBy.IMPLIED else set()
    by = asked.set_by.get("adapt", SetBy.IMPLIED)
    return config.changed(by, adapt=tuple(name for name in names if name not in given) or None)


def wants_hindsight(asked: Config, config: Config, interface: Interface) -> bool:
    """Tell whether `auto` has a task with goals, and no setting that rules hindsight out."""
    has_goals = {("achieved_goal",), ("desired_goal",)} <= {f.path for f in interface.fields}
    is_open = "hindsight.kind" in config.given and "hindsight.kind" not in asked.given
    others = map(asked.given.get, ("adapt", "demonstrations.load", "elite.load"))
    is_ruled_out = config["action_repeat"] > 1 or any(others)
    return is_auto(asked) and has_goals and is_open and not is_ruled_out


def is_auto(asked: Config) -> bool:
    """Tell whether a new run has left its choices to `auto`, under the preset `fast`."""
    is_open = asked.algorithm == AUTO or asked.set_by.get("algorithm") is SetBy.IMPLIED
    is_new = asked.defaults >= 3 and not asked.complete
    return is_open and is_new and asked["preset"].lower() == "fast"


def _obstacle(config: Config, simulators: Simulators) -> str | None:
    """Name what keeps a fresh agent from standing in for the run's own."""
    interface, schema = simulators.description.interface, config.schema
    kinds = {
        "this algorithm": schema.learner.on_policy or schema.learner.parts,
        "several agents": interface.team,
        "pictures": interface.layout.pictures,
        "a vector environment": not simulators.independent,
        "hindsight": config.given.get("hindsight.kind", "none") != "none",
    }
    names = "offline", "init_from", "curriculum", "residual", "limits"
    kinds |= {
        name: config.given.get(name) for name in (*names, "demonstrations.load", "elite.episodes")
    }
    return next((name for name, applies in kinds.items() if applies), None)


def _suitable(asked: Config, description: Description, device_loop: bool) -> Iterator[str]:
    job, interface = job_of(asked, description, device_loop), description.interface
    is_large = asked["preset"].lower() == "large"
    if job.picture_side:
        yield USUAL if job.has_choices else "td3"
    elif interface.team:
        # Unity's agents may decide at different times, which a centralized critic cannot follow.
        is_joint = asked["env"] != "unity" and not asked["privileged"] and not is_large
        if is_joint and not job.has_choices and 1 < len(interface.team) <= MOST_CENTRALIZED:
            yield "maddpg"
    elif device_loop and job.steps >= LEAST_CHEAP_STEPS:
        yield "ppo"
    yield USUAL
