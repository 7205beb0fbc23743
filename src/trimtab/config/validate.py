"""Finds settings that the user gave, and that would have no effect.

A setting of a part that is off or absent is refused. One that another setting's value leaves idle
only gets a warning, since a sweep may vary that other setting.
"""

from trimtab.config.request import Config, SetBy
from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs
from trimtab.spaces.interface import Interface


def warnings_about(asked: Config, config: Config) -> list[str]:
    warnings = []
    for name in () if asked.complete else asked.changed_settings:
        for other, values in config.schema.entries[name].rules.idle_if.items():
            beside = f"{name.partition('.')[0]}.{other}"
            other = beside if beside in config.given else other
            if config[other] in values:
                warnings += [f"{name} has no effect, as {other} is {str(config[other]).lower()}."]
    return warnings


def check_switches(config: Config) -> None:
    changed = config.changed_settings
    for switch, entry in config.schema.entries.items():
        for name in changed if entry.rules.is_switch and switch not in changed else ():
            if config.schema.entries[name].owner is entry.owner:
                raise UsageError(f"{name} has no effect while {switch} is off. Leave it out.")


def check_needs(config: Config, interface: Interface) -> None:
    """Refuse settings for what the environment does not have."""
    fields = [field for member in interface.each for field in member.fields]
    for key in config["privileged"] or ():
        if not any(field.is_under(key) for field in fields):
            there = interface.each[0].describe_fields()
            raise UsageError(f"privileged names {key}, which is no key of {there}.")
    lacking = {
        Needs.PICTURES: not any(field.camera for field in fields)
        and "has no effect, as the observation has no picture. To learn from what is drawn, set "
        "pixels.render",
        Needs.TEAM: not interface.team and "has no effect, as the environment has one agent",
        Needs.ONE_AGENT: interface.team and "does not apply to an environment with several agents",
        Needs.CONTINUOUS: any(member.choices for member in interface.each)
        and "does not apply to discrete actions",
        Needs.UNITY: config["env"] != "unity" and "has no effect, as env is not unity",
    }
    # Blame what the user typed before what follows from it.
    for name in sorted(config.changed_settings, key=lambda k: config.set_by[k] is not SetBy.USER):
        for need in config.schema.entries[name].needs:
            if reason := lacking.get(need):
                raise UsageError(f"{name} {reason}.")
