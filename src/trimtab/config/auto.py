"""Chooses the learner that `auto` stands for."""

from collections.abc import Iterator
from dataclasses import replace

from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import job_of
from trimtab.config.schema import schema_of
from trimtab.envs.simulators.base import Description
from trimtab.learners import AUTO, LEARNERS, USUAL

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
