"""The settings of a control task: its baseline, memory, limits, names and uncertain parameters."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, Reference, Settings, setting
from trimtab.envs import masks
from trimtab.envs.simulators.base import Description
from trimtab.policy.stages import STAGES, with_stages
from trimtab.policy.stages.last_action import LastAction
from trimtab.spaces.interface import Interface
from trimtab.spaces.signals import Signals, action_names, number_in, without_unit
from trimtab.spaces.stage import Stage
from trimtab.spaces.stated import Stated

WATCHED = ("limits", "follow", "log_info", "observation_names", "action_names")
"""Settings that an evaluation may give anew."""
INTEGRAL_TIME = 30.0


@dataclass(frozen=True, kw_only=True)
class ControlTask:
    baseline: Reference | None = setting(
        None,
        "Your controller, to compare with: a class, a factory or a function.",
        needs=Needs.NOTHING,
    )
    stages: tuple[Stage, ...] = STAGES
    """Every stage, on or off. Their settings count as this class's own."""
    smoothness: float = setting(
        0.0,
        "The cost of moving an action: 1 to 5 is sensible. With a baseline, it follows from that.",
        least=0,
        most=100,
        needs=Needs.NOTHING,
    )
    anticipate: bool = setting(
        False, "With memory, a residual or smoothness: also learn to expect a setpoint's steps."
    )
    limits: tuple[str, ...] = setting(
        (),
        "Bounds to keep on the observation or on `info`, as in 'kelvin < 333'.",
        needs=Needs.NOTHING,
    )
    randomize: dict[str, Any] = setting(
        {},
        "Ranges of env_kwargs to draw for each episode, as in mass=0.8,1.2.",
        defines_task=True,
    )
    randomize_whole: tuple[str, ...] | None = setting(
        (),
        "Those to draw as whole numbers, beside any annotated as int. With none, those whose usual "
        "value is an int.",
        defines_task=True,
        idle_if={"randomize": [{}]},
    )
    follow: dict[str, Any] = setting(
        {},
        "Which signal should follow which, or a number, as in temperature=setpoint.",
        needs=Needs.NOTHING,
    )
    integral_time: float | None = setting(
        None,
        "With follow: the steps in which integral action removes most of an offset.",
        least=1,
        most=1e6,
        adjustable=True,
        idle_if={"follow": [{}]},
        needs=Needs.NOTHING,
    )
    observation_names: tuple[str, ...] = setting(
        (),
        "A name for each number of the observation, with any unit in brackets.",
        is_bookkeeping=True,
        needs=Needs.NOTHING,
    )
    action_names: tuple[str, ...] = setting(
        (), "The same for the action.", is_bookkeeping=True, needs=Needs.NOTHING
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if settings["baseline"] is not None:  # Fewer could hardly tell the policy from it.
            implied["eval_episodes"] = max(settings["eval_episodes"], 8)
        if settings["follow"] and settings.defaults >= 3:
            implied["integral_time"] = INTEGRAL_TIME
        if (settings["limits"] or settings["residual"]) and settings["action_repeat"] > 1:
            implied["action_repeat"] = 1
        if is_quieted := _needs_quieting(settings):
            implied["smoothness"] = 1.0  # The baseline's own moves may call for more.
        if not (settings["residual"] or settings["smoothness"] or is_quieted):
            # Rewards tell more than the value of a partly hidden state.
            return implied | ({"n_step": 3} if settings["memory"] and settings.is_fast else {})
        # Both charge for actions, and more steps would charge for later exploration too.
        if settings.is_fast and settings["n_step"]:
            implied["n_step"] = 1 if settings.job.is_plain else settings["n_step"]
        rates = (name for name in settings if name.endswith(".final_rate"))
        # Small last steps leave less jitter.
        return implied | {name: 0.05 for name in rates if settings[name] > 0.05}

    @property
    def control_settings(self) -> list[str]:
        """The settings in use that give a policy stages."""
        return [stage.switch for stage in self._stages_on] + ["smoothness"] * bool(self.smoothness)

    @property
    def residual(self) -> bool:
        return any(stage.takes_baseline for stage in self._stages_on)

    def staged(self, interface: Interface) -> Interface:
        """Return the interface with the stages that the settings turn on."""
        if self.residual and self.baseline is None:
            raise UsageError("residual needs a baseline to correct: --baseline file.py:name")
        stages = [LastAction(), *self._stages_on]
        return with_stages(interface, stages) if self.control_settings else interface

    @property
    def _stages_on(self) -> list[Stage]:
        return [stage for stage in self.stages if getattr(stage, stage.switch, None)]

    def with_signals(self, description: Description, env: Any) -> Description:
        """Add the names, limits and `follow` to a description. `env.metadata` may give names."""
        stated = Stated.of_env(env, description.interface.action_repeat)
        observed = self.observation_names or stated.observation_names
        acted = self.action_names or stated.action_names
        description = replace(description, stated=stated)
        if not (observed or acted or self.limits or self.follow):
            return description
        action_names(description.interface, acted)
        true_values = (getattr(env, "metadata", None) or {}).get("true_values", {})
        if description.wrappers:  # They may have moved the numbers, which leaves only their names.
            places = {s: n for n, name in enumerate(observed) for s in (without_unit(name), name)}
            true_values = {places[key]: key for key in true_values.values() if key in places}
        is_in_info = partial(_is_in_info, env, description.interface)
        known = observed, description.info_keys, true_values, is_in_info
        signals = Signals(description.interface, *known)
        limits = tuple(limit for text in self.limits for limit in signals.limits(text))
        follows = tuple(
            (signals.find(name), signals.find(str(to)) if (n := number_in(to)) is None else n)
            for name, to in self.follow.items()
        )
        named = replace(description, observation_names=observed, action_names=acted)
        return replace(named, info_keys=tuple(signals.info_keys), limits=limits, follows=follows)


def _needs_quieting(settings: Settings) -> bool:
    """Tell whether a new policy is to replace a controller, and nobody has said how smoothly."""
    is_open = "smoothness" not in settings.requested and settings.defaults >= 3
    # A model chooses for itself, a search among actions has no stages, and old networks are fixed.
    is_ruled_out = settings["model_based"] or settings["init_from"] or "candidates" in settings
    return settings["baseline"] is not None and is_open and settings.is_fast and not is_ruled_out


def _is_in_info(env: Any, interface: Interface, key: str) -> bool:
    """Take a step to see if `info` has the key. If that fails, say yes: a later check decides."""
    if env is None:
        return False
    try:
        return key in env.step(masks.middle_action(env, interface, *env.reset(seed=0)))[4]
    except Exception:
        return True
