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
from trimtab.envs.simulators.base import Description
from trimtab.fitting.fit import obstacle
from trimtab.learners import AUTO, LEARNERS, USUAL
from trimtab.spaces.interface import Interface

LEAST_CHEAP_STEPS = 1_000_000
"""With fewer, PPO's policy is as a rule far behind SAC's, and SAC takes only minutes."""
LEAST_BATCH = 256
"""So many environments are a batched simulator, whose steps are cheap."""
LEAST_RECURRENT_STEPS = 200_000
"""With a GRU and discrete actions, PPO passes SAC at about this many, and is far quicker."""
MOST_MODELED_STEPS = 5_000
NOT_WITH_A_MODEL = (
    *("episodes", "solve_at", "curriculum", "elite.episodes", "elite.load", "recurrent", "teacher"),
)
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


def with_freedom(asked: Config, job: Job, description: Description, is_single: bool) -> Config:
    """Resolve a new run, with the settings in `adapt` that apply to it and were not given."""
    config = resolve(asked, job)
    if not (names := free_settings(asked, config, job, description.interface)):
        return config.changed(adapt=None) if config["adapt"] else config
    if obstacle := _obstacle(config, description.interface, is_single):
        if "adapt" in asked.given and not asked.complete:
            raise UsageError(f"adapt does not apply to a run with {obstacle}.")
        return config.changed(adapt=None)
    return config.changed(asked.set_by.get("adapt", SetBy.IMPLIED), adapt=names)


def free_settings(asked: Config, config: Config, job: Job, interface: Interface) -> tuple[str, ...]:
    """Return the settings that a run may choose: those in `adapt` that were not given."""
    names = asked.given.get("adapt", get_args(Adaptable) * is_auto(asked)) or ()
    given = set(asked.given)
    if asked.complete and names:  # It lists every setting, so the edited ones have to be found.
        others = {k: v for k, v in asked.given.items() if k not in names}
        usual = resolve(replace(asked, given=others, complete=False), job)
        given = {name for name in names if usual[name] != config[name]}
    given |= {"memory", "clock"} if interface.stack > 1 else set()
    given |= {"n_step"} if config["smoothness"] else set()  # It would charge for later noise.
    given |= {"noise.hold"} if config.set_by.get("noise.hold") is SetBy.IMPLIED else set()
    return tuple(name for name in names if name not in given)


def wants_a_model(asked: Config, interface: Interface) -> bool:
    """Tell whether `auto` has few steps of a plant, and a task that a model can hold."""
    is_open = "model_based" in asked.schema.entries and "model_based" not in asked.given
    is_short = 0 < (asked.given.get("steps") or 0) <= MOST_MODELED_STEPS
    is_plain = not obstacle(interface) and not any(map(asked.given.get, NOT_WITH_A_MODEL))
    return is_auto(asked) and is_open and is_short and is_plain and not has_goals(interface)


def has_goals(interface: Interface) -> bool:
    return {("achieved_goal",), ("desired_goal",)} <= {field.path for field in interface.fields}


def wants_hindsight(asked: Config, config: Config, interface: Interface) -> bool:
    """Tell whether `auto` has a task with goals, and is free to choose hindsight."""
    is_open = "hindsight.kind" in config.given and "hindsight.kind" not in asked.given
    return is_auto(asked) and has_goals(interface) and is_open and not asked.given.get("adapt")


def against_hindsight(config: Config) -> str | None:
    """Name a setting that rules hindsight out."""
    names = "model_based", "demonstrations.load", "elite.load", "recurrent"
    if config["action_repeat"] > 1:
        return "action_repeat"
    return next(filter(config.given.get, names), None)


def is_auto(asked: Config) -> bool:
    """Tell whether a new run has left its choices to `auto`, under the preset `fast`."""
    is_open = asked.algorithm == AUTO or asked.set_by.get("algorithm") is SetBy.IMPLIED
    is_new = asked.defaults >= 3 and not asked.complete
    return is_open and is_new and asked["preset"].lower() == "fast"


def _obstacle(config: Config, interface: Interface, is_single: bool) -> str | None:
    """Name what keeps a fresh agent from standing in for the run's own."""
    if config.learns_between_episodes:  # Each of its rounds has a fresh agent.
        return None
    schema = config.schema
    kinds = {
        "this algorithm": schema.learner.on_policy or schema.learner.parts,
        "several agents": interface.team,
        "pictures": interface.layout.pictures,
        "a vector environment": not is_single,
        "hindsight": config.given.get("hindsight.kind", "none") != "none",
    }
    names = "offline", "init_from", "curriculum", "residual", "limits", "recurrent"
    kinds |= {
        name: config.given.get(name) for name in (*names, "demonstrations.load", "elite.episodes")
    }
    return next((name for name, applies in kinds.items() if applies), None)


def _suitable(asked: Config, description: Description, device_loop: bool) -> Iterator[str]:
    job, interface = job_of(asked, description, device_loop), description.interface
    is_large = asked["preset"].lower() == "large"
    is_short = 0 < (asked.given.get("steps") or 0) < LEAST_RECURRENT_STEPS
    if asked["teacher"] or (asked["recurrent"] and job.has_choices and not is_short):
        lacking = asked.given.keys() - schema_of(LEARNERS["ppo"]).entries.keys()
        if asked["teacher"] and lacking:
            raise UsageError(f"A student learns by ppo, which has no setting {min(lacking)}.")
        yield "ppo"
    elif job.picture_side:
        yield USUAL if job.has_choices else "td3"
    elif interface.team:
        # Unity's agents may decide at different times, which a centralized critic cannot follow.
        is_joint = asked["env"] != "unity" and not asked["privileged"] and not is_large
        if is_joint and not job.has_choices and 1 < len(interface.team) <= MOST_CENTRALIZED:
            yield "maddpg"
    elif (device_loop or job.envs >= LEAST_BATCH) and job.steps >= LEAST_CHEAP_STEPS:
        yield "ppo"
    yield USUAL
