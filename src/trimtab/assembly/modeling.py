"""What it takes to learn in a fitted model: settings that suit it, and simulators that run it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from trimtab.config.auto import NOT_WITH_A_MODEL
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.plants.model_env import ModelEnv
from trimtab.envs.simulators.base import Description, Meter
from trimtab.envs.simulators.device import DeviceBatch
from trimtab.envs.source import Source
from trimtab.fitting.fit import Fit, obstacle
from trimtab.spaces.interface import Interface

DOUBT = 0.1
"""Training varies each action's gain and offset, so that a policy does not lean on the model."""
NEAREST = 33
"""The shortest horizon, in steps."""


def suited_to(
    fit: Fit, model: PlantModel, free: Collection[str], is_regulator: bool
) -> dict[str, Any]:
    """Return what this plant calls for, of the settings that are `free`.

    A regulator is to replace a controller with a state, such as a PID.
    """
    chosen: dict[str, Any] = {"memory": True} if fit.needs_memory or is_regulator else {}
    # It would otherwise wear the actuator out for the last percent of its return.
    chosen |= {"smoothness": 1.0} if is_regulator and not fit.prices_moves else {}
    slowness = model.about["response_steps"]
    # A regulator needs to look only a few responses ahead, and learns more precisely for that.
    if is_regulator or 3 * slowness > 100:
        chosen["discount"] = round(1 - 1 / max(3 * slowness, NEAREST), 4)
    return {name: value for name, value in chosen.items() if name in free}


def check_for_model(config: Config, interface: Interface, is_single: bool = True) -> None:
    """Refuse `model_based` where it cannot work."""
    if not config.learns_between_episodes:
        return
    others = {name: config.given.get(name) for name in NOT_WITH_A_MODEL}
    others |= {"a vector environment": not is_single, "envs over 1": config["envs"] > 1}
    others["hindsight"] = config["hindsight.kind"] != "none"
    if found := obstacle(interface) or next(filter(others.get, others), None):
        raise UsageError(f"model_based does not apply to a task with {found}.")


def batch_of(
    model: PlantModel,
    description: Description,
    source: Source,
    doubt: float = DOUBT,
    is_wary: bool = False,
) -> DeviceBatch:
    """Return the model as the task that `description` tells of, with its stages and limits."""
    # Without a state, no policy could adapt to what is in doubt.
    env = ModelEnv(model, doubt * description.interface.has_state, is_wary)
    baselines = source.baselines_for(description) if source.residual else None
    task = replace(description, limit=env.max_episode_steps, meter=Meter())
    return DeviceBatch(env, task, task.limit, baselines)
