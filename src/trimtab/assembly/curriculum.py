"""Checks a curriculum before the run has a folder."""

from typing import Any

from trimtab.config.request import Config, SetBy
from trimtab.core.errors import UsageError
from trimtab.envs.remaking import REFUSAL, Remakable
from trimtab.envs.simulators.base import Simulators

MOST_STAGES = 100


def with_final_task(asked: Config) -> Config:
    """Check the curriculum, and put its last stage in `env_kwargs` for every evaluation."""
    stages = asked["curriculum"]
    if not stages:
        if asked["promote_at"] is not None:
            raise UsageError("promote_at needs a curriculum, as in --curriculum gravity=2,6,10")
        return asked
    stages = {k: v.split(",") if isinstance(v, str) else v for k, v in stages.items()}
    asked = asked.changed(asked.set_by["curriculum"], curriculum=stages)
    lengths = {len(values) if isinstance(values, list) else 0 for values in stages.values()}
    if len(lengths) > 1 or not 1 < max(lengths) <= MOST_STAGES:
        raise UsageError(
            f"curriculum needs equally many values for each name, from 2 to {MOST_STAGES}, as in "
            f"gravity=2,6,10, got {stages}."
        )
    final = {name: values[-1] for name, values in stages.items()}
    for name, value in final.items():
        if name in asked["randomize"] or asked["env_kwargs"].get(name, value) != value:
            raise UsageError(
                f"The curriculum ends on {name}={value}, which is the task. "
                f"Leave {name} out of env_kwargs and randomize."
            )
    if asked.given.get("offline"):
        raise UsageError("An offline run plays no episodes, so it has no use for a curriculum.")
    if asked["promote_at"] is not None and (asked["eval_env"] or not asked["eval_every"]):
        raise UsageError("promote_at needs evaluations during training, and on no other eval_env.")
    by = asked.set_by.get("env_kwargs", SetBy.IMPLIED)
    return asked.changed(by, env_kwargs=asked["env_kwargs"] | final)


def stages_of(curriculum: dict[str, Any]) -> list[dict[str, Any]]:
    """List the `env_kwargs` of each stage."""
    rows = zip(*curriculum.values(), strict=True)
    return [dict(zip(curriculum, row, strict=True)) for row in rows]


def check_stages(config: Config, probe: Simulators) -> None:
    if stages := stages_of(config["curriculum"]):
        if not isinstance(probe, Remakable):
            raise UsageError(f"{REFUSAL}.")
        for changes in (*stages, {}):
            probe.remake([0], changes)
