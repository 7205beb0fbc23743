"""Settings that the user gave, and that would have no effect.

Those of a part that is off or absent are refused. Those that one value of another setting leaves
idle get a warning, since a sweep may vary that other setting.
"""

from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.spaces.interface import Interface

_SWITCHES = (
    "priority.kind",
    "hindsight.kind",
    "elite.episodes",
    "demonstrations.load",
    "parameter_noise.distance",
)
"""Each turns on the part that it belongs to."""

_NEVER_WITH = (  # The settings, the one that they depend on, and its values that leave them idle.
    (("noise.scale", "noise.final_scale", "noise.spread"), "noise.kind", ("none",)),
    (("noise.theta", "noise.dt"), "noise.kind", ("none", "gaussian")),
    (("noise.anneal",), "noise.final_scale", (None,)),
    (("noise.spread",), "envs", (1,)),
    (("critic.prediction",), "discount", (0,)),  # Every transition then counts as a last one.
    (("random.cycle",), "random.phase", (0,)),
    (("reward_scale",), "standardize_rewards", (True,)),
    (("observation_clip",), "normalize_observations", (False,)),
    (("priority.epsilon", "priority.beta", "priority.final_beta"), "priority.kind", ("lap",)),
    (("priority.weigh_actor",), "priority.kind", ("lap",)),
    *(
        ((f"{network}.final_rate",), f"{network}.rate_schedule", ("constant",))
        for network in ("actor", "critic", "network")
    ),
)


def warnings_about(asked: Config, resolved: Config) -> list[str]:
    chosen = [] if asked.complete else asked.changed_settings
    return [
        f"{name} has no effect, as {switch} is {str(resolved.given[switch]).lower()}."
        for names, switch, values in _NEVER_WITH
        for name in names
        if name in chosen and resolved.given[switch] in values
    ]


def check_switches(config: Config) -> None:
    changed = config.changed_settings
    for switch in _SWITCHES:
        for name in changed if switch not in changed else ():
            if name.startswith(switch.partition(".")[0] + "."):
                raise UsageError(f"{name} has no effect while {switch} is off. Leave it out.")


def check_observations(config: Config, interface: Interface) -> None:
    """Refuses settings for what the environment does not have."""
    fields = [field for own in interface.each for field in own.fields]
    for key in config.given["privileged"]:
        if not any(field.is_under(key) for field in fields):
            there = interface.each[0].describe_fields()
            raise UsageError(f"privileged names {key}, which is no key of {there}.")
    lacking = {
        ("encoder.", "pixels.size", "pixels.crop", "pixels.grey"): (
            not any(field.camera for field in fields)
            and "the observation has no picture. To learn from what is drawn, set pixels.render"
        ),
        ("team.",): not interface.team and "the environment has one agent",
        ("unity.",): config.given["env"] != "unity" and "env is not unity",
    }
    for prefixes, reason in lacking.items():
        for name in config.changed_settings if reason else ():
            if name.startswith(prefixes):
                raise UsageError(f"{name} has no effect, as {reason}.")
