"""The settings of an environment, and how its spaces and limits are read under them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gymnasium.vector import VectorEnv

from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, Reference, setting
from trimtab.envs import masks
from trimtab.envs.batched import Batched
from trimtab.envs.control_task import ControlTask
from trimtab.envs.multi_agent.adapter import TeamAdapter, adapted, is_team
from trimtab.envs.multi_agent.team import Teamwork
from trimtab.envs.multi_agent.unity import Unity
from trimtab.envs.pixels import Pixels
from trimtab.envs.plants.plant import Plant
from trimtab.envs.simulators.base import Description, Meter
from trimtab.envs.simulators.device import DeviceEnv, Hosted
from trimtab.envs.spaces import ActionTable, action_set, is_unbounded, observation_fields
from trimtab.envs.wrappers import changing_wrappers, time_limit
from trimtab.spaces.interface import MOST_OBSERVED, Interface
from trimtab.spaces.observations import ABSENT


@dataclass(frozen=True)
class EnvSettings(ControlTask):
    needs = Needs.SIMULATOR

    env: Reference | None = setting(
        None,
        "A Gymnasium or PettingZoo id, file.py:name, module:name, an FMU, unity, or a suite's "
        "task, as in playground/NAME or maniskill/NAME.",
        defines_task=True,
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for the environment.", common=True, defines_task=True
    )
    wrappers: tuple[Reference, ...] = setting(
        (), "Your own wrappers, innermost first.", defines_task=True
    )
    max_episode_steps: int | None = setting(
        None,
        "A time limit, in the environment's own steps; replaces a registered one.",
        least=1,
        common=True,
        needs=Needs.NOTHING,
        defines_task=True,
    )
    action_repeat: int = setting(
        1,
        "Environment steps that each action is held for.",
        least=1,
        most=100_000,
        needs=Needs.NOTHING,
    )
    stack: int = setting(
        1,
        "How many of the latest observations the policy sees.",
        least=1,
        most=1_000,
        needs=Needs.NOTHING,
        shapes_weights=True,
    )
    privileged: tuple[str, ...] | None = setting(
        (),
        "Keys of the observation that only critics see, beside a simulator's own group for them. "
        "Give none for a policy that sees that too.",
        needs=Needs.NOTHING,
        shapes_weights=True,
    )
    pixels: Pixels = Pixels()
    action_low: tuple[float, ...] | None = setting(
        None, "Lower bounds: one, or one an action.", needs=Needs.NOTHING
    )
    action_high: tuple[float, ...] | None = setting(
        None, "Upper bounds: one, or one an action.", needs=Needs.NOTHING
    )
    log_info: tuple[str, ...] = setting((), "Keys of numbers in `info` to log.")
    workers: int | None = setting(
        None,
        "Processes that step the environments at once; 0 or unset steps them in turn.",
        least=0,
        most=512,
        adjustable=True,
        common=True,
        is_bookkeeping=True,
    )
    worker_timeout: float = setting(
        300.0,
        "Seconds after which a silent worker counts as hung.",
        above=0,
        most=1e6,
        adjustable=True,
        is_bookkeeping=True,
    )
    loop: Literal["auto", "host", "device"] = setting(
        "auto", "Step the environment from Python, or inside the compiled loop if it is in JAX."
    )
    plant: Plant = Plant()
    team: Teamwork = Teamwork()
    unity: Unity = Unity()
    action_table: ActionTable | None = None
    lockstep: str | None = None
    reading: Interface | None = None
    """An interface whose fields settle the pictures, the origins of numbers and any mask."""
    meter: Meter = field(default_factory=Meter, compare=False, repr=False)
    refuses_masks: bool = False
    """Whether a mask that is not obeyed is an error. A stored run goes on as it began."""
    resets_for_masks: bool = False
    """Whether `describe` resets the environment, to see if its `info` has an action mask."""

    def describe(self, env: Any) -> Description:
        description = self._describe(env)
        refuses = self.refuses_masks and masks.is_maskable(description.interface)
        return replace(description, refuses_masks=refuses and not description.interface.mask)

    def _gives_mask(self, env: Any, agent: str | int | None, info: Mapping[Any, Any]) -> bool:
        """Return whether a mask comes beside the observation, judging by a first `info`."""
        if masks.has_method(env):
            return True
        if agent is None:
            return masks.in_info(info) is not ABSENT
        found = masks.by_agent(env, info)
        # An agent that joins later is taken to be like those that are there.
        own = [found[agent]] if agent in found else found.values()
        return any(mask is not ABSENT for mask in own)

    def _describe(self, env: Any) -> Description:
        if is_team(env):
            for name in self.control_settings:
                raise UsageError(f"{name} does not apply to several agents.")
            names = "baseline", "limits", "follow", "observation_names"
            self._refuse("several agents", *names, fix="")
            return replace(self._describe_team(adapted(env)), wrappers=changing_wrappers(env))
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        for name in ("observation_space", "action_space"):
            if getattr(env, prefix + name, None) is None:
                raise UsageError(f"The environment has no {prefix}{name}. Set it in __init__.")
        if isinstance(env, DeviceEnv | VectorEnv) and self.pixels.render != "none":
            raise UsageError("pixels.render needs single environments that run in Python.")
        observed, acted = self.observation_spaces(env)[None], getattr(env, f"{prefix}action_space")
        own = replace(self, **self.implied_by(env))
        interface = own.interface(observed, acted, env=env, info=self._first_info(env))
        if isinstance(env, DeviceEnv):
            limit, threshold = self.max_episode_steps or env.max_episode_steps, env.reward_threshold
        else:
            spec = getattr(env, "spec", None)
            limits = (self.max_episode_steps, getattr(spec, "max_episode_steps", None))
            limit = min(filter(None, limits), default=None) or time_limit(env)
            threshold = getattr(spec, "reward_threshold", None)
        decisions = limit and math.ceil(limit / self.action_repeat)
        wrappers = changing_wrappers(env)
        if self.limits and self.action_repeat > 1:
            raise UsageError("limits needs action_repeat = 1, or a breach could pass unseen.")
        plain = Description(interface, decisions, threshold, self.log_info, wrappers=wrappers)
        return self.with_signals(replace(plain, observation_space=observed), env)

    def implied_by(self, env: Any) -> dict[str, Any]:
        """Return the settings that follow from a simulator's own conventions."""
        implied: dict[str, Any] = {}
        if self.privileged is not None and (groups := getattr(env, "_critic_groups", ())):
            implied["privileged"] = (*self.privileged, *groups)
        if isinstance(env, Batched) and is_unbounded(env.single_action_space):
            usual = {"action_low": (-1.0,), "action_high": (1.0,)}
            implied |= {name: end for name, end in usual.items() if getattr(self, name) is None}
        return implied

    def observation_spaces(self, env: Any) -> dict[Any, Any]:
        """Return the observation spaces by agent, or under None for the only one."""
        if is_team(env):
            return {name: pair[0] for name, pair in adapted(env).spaces.items()}
        is_vector = isinstance(env, VectorEnv)
        return {None: env.single_observation_space if is_vector else self.pixels.space(env)}

    def _describe_team(self, adapter: TeamAdapter) -> Description:
        if self.pixels.render != "none":
            raise UsageError("pixels.render does not apply to several agents, who would see alike.")
        each, env = {}, getattr(adapter, "env", None)
        info = self._first_info(env)
        for name, spaces in adapter.spaces.items():
            try:
                each[name] = self.interface(*spaces, agent=name, env=env, info=info)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        limit = self.max_episode_steps and math.ceil(self.max_episode_steps / self.action_repeat)
        return Description(self.team.interface(each), limit, None, self.log_info, self.lockstep)

    def interface(
        self,
        observed: Any,
        acted: Any,
        agent: str | int | None = None,
        env: Any = None,
        info: Mapping[Any, Any] = {},
    ) -> Interface:
        """Return one agent's interface. `env` and its first `info` may show an action mask."""
        team = self.reading.team if self.reading else ()
        members = {member.name: member.interface for member in team}
        like = self.reading if agent is None else members.get(agent)
        known = like.fields if like else ()
        fields = observation_fields(observed, self.pixels, self.privileged or (), known)
        actions = action_set(acted, self.action_table, self.action_low, self.action_high)
        interface = Interface(fields, actions, self.stack, self.action_repeat)
        # A picture is judged once the preset has shrunk it.
        if self.stack * interface.layout.all_numbers > MOST_OBSERVED:
            raise UsageError(f"The stacked observations are limited to {MOST_OBSERVED:,} numbers.")
        is_new = self.refuses_masks or (interface.choices and not like)
        if (is_new and masks.is_maskable(interface)) or (like and like.mask):
            is_beside = bool(like and like.mask_is_beside) or self._gives_mask(env, agent, info)
            interface = masks.with_mask(interface, is_beside)
        return self.staged(interface)

    def _first_info(self, env: Any) -> Any:
        if not self.resets_for_masks:
            return {}
        return masks.first_info(Hosted(env) if isinstance(env, DeviceEnv) else env)

    def _refuse(self, kind: str, *names: str, fix: str = " Build it into the environment.") -> None:
        for name in names:
            if (value := getattr(self, name)) and value != getattr(EnvSettings(), name):
                raise UsageError(f"{name} does not apply to {kind}.{fix}")
