"""Settings that the user gave, and that another setting leaves without effect.

These get a warning and not an error, since a sweep may vary the other setting.
"""

from trimtab.training.config import Config

_NEVER_WITH = (  # The settings, the one that they depend on, and its values that leave them idle.
    (("noise.scale", "noise.final_scale", "noise.spread"), "noise.kind", ("none",)),
    (("noise.theta", "noise.dt"), "noise.kind", ("none", "gaussian")),
    (("noise.anneal",), "noise.final_scale", (None,)),
    (("noise.spread",), "envs", (1,)),
    (("random.cycle",), "random.phase", (0,)),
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
