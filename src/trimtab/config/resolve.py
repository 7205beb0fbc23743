"""Gives every setting of a run its value. Help and the docs go through here too.

From weakest to strongest, a value comes from its field's default, the preset, the preset's changes
for pictures, the `implied` hook of some part (see `core.fields.Settings`), or the request.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from trimtab.config.request import Config, SetBy
from trimtab.config.schema import Schema
from trimtab.core.errors import UsageError
from trimtab.core.fields import Settings
from trimtab.core.protocols import Tuned
from trimtab.core.types import Job
from trimtab.envs.simulators.base import Description
from trimtab.learners.presets import (
    FOR_HINDSIGHT,
    IN_A_MODEL,
    OFFLINE,
    ON_A_PLANT,
    fast_budget,
    for_every_learner,
    for_pictures,
)
from trimtab.store.upgrades import earlier_defaults

EXAMPLE_JOB = "the preset's own budget, on a Python simulator of 17 observations and 1,000 steps"
_EXAMPLE = Job(17, 6, 0, 1, False, time_limit=1_000)


def job_of(
    asked: Config, description: Description, device_loop: bool, steps: int | None = None
) -> Job:
    """Collect the facts that presets depend on. `steps` replaces the request's own budget."""
    interface = description.interface
    pictures = [shape for member in interface.each for shape in member.layout.pictures]
    side = min((min(shape[:2]) for shape in pictures), default=0)
    is_plain = not (side or interface.team or asked.given.get("hindsight.kind", "none") != "none")
    sizes = interface.fields_size * interface.stack, interface.action_size
    job = Job(*sizes, steps or 0, 1, device_loop, side, description.limit, is_plain)
    return _sized(asked, replace(job, has_choices=any(each.choices for each in interface.each)))


def provisional(asked: Config) -> Config:
    """Add what a request implies by itself, to open the environment before the job is known."""
    if asked.complete:
        return asked
    return asked.under(SetBy.IMPLIED, _implied(asked, asked, _sized(asked, _EXAMPLE)))


def resolve(asked: Config, job: Job) -> Config:
    """Return the config with a value and an origin for every setting, or refuse the request."""
    schema = asked.schema
    config = replace(asked, given={}, complete=True).changed(SetBy.DEFAULT, **schema.defaults())
    pictures = for_pictures(asked["preset"].lower(), schema.learner.on_policy)
    pictures = _known(asked, pictures) if job.picture_side else {}
    for by, layer in (SetBy.PRESET, _preset(asked, job)), (SetBy.PICTURES, pictures):
        config = config.changed(by, **schema.read(_evaluated(layer, job)))
    config = config.changed(**_implied(asked, config, job) | {"horizon": job.steps})
    config = config.changed(loop="device" if job.device_loop else "host")
    # A setting that a stored run lacks is newer than the run, which behaved as its default does.
    given = (schema.defaults() if asked.complete else {}) | asked.given
    if asked.complete and asked["episodes"]:
        given["steps"] = asked.given.get("steps")
    given |= {"horizon": given.get("horizon") or job.steps, "loop": config["loop"]}
    for name, value in given.items():
        by = asked.set_by.get(name, SetBy.STORED)
        if by is not SetBy.STORED or value != config[name]:
            config = config.changed(by, **{name: value})
    for hook in schema.hooks("refusals"):
        for message in hook(_settings(asked, config, job)):
            raise UsageError(message)
    return config


@cache
def example(schema: Schema, preset: str) -> tuple[Config, set[str]]:
    """Return the settings for `EXAMPLE_JOB`, and the names of those that another job may change."""
    asked = Config(schema.learner, schema, {}).changed(preset=preset)
    job = _sized(asked, _EXAMPLE)
    varying = {"horizon", "loop"}
    for name, value in _preset(asked, job).items():
        varying |= set(asked.schema.shorthands.get(name, [name]) if callable(value) else ())
    return resolve(asked, job), varying


def _preset(asked: Config, job: Job) -> dict[str, Any]:
    presets, name = asked.schema.presets, asked["preset"].lower()
    if name not in presets:
        raise UsageError(f"preset should be {' or '.join(presets)}, got {name!r}.")
    preset = presets[name]
    if isinstance(preset, Tuned) and asked.defaults < 3 and not job.is_plain:
        preset = preset.base
    elif isinstance(preset, Tuned) and asked.given.get("hindsight.kind", "none") != "none":
        preset = _over(asked, preset, _known(asked, FOR_HINDSIGHT))
    earlier = earlier_defaults(asked.defaults, asked.schema.learner, name, job, asked.given)
    offline = (
        OFFLINE if asked.learns_from_rows else IN_A_MODEL if asked.given.get("offline") else {}
    )
    own = ON_A_PLANT if asked.learns_between_episodes else offline
    layers = {**for_every_learner(name), **preset, **earlier, **_known(asked, own)}
    if name == "fast" and asked.defaults >= 3 and not own:
        layers["steps"] = fast_budget(
            layers.get("steps", 100_000), asked.given, asked.schema.learner.on_policy
        )
    return layers


def _over(asked: Config, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Join two layers. A shorthand in the upper one beats the full names in the lower one."""
    beaten = {full for name in upper for full in asked.schema.shorthands.get(name, ())}
    return {name: value for name, value in lower.items() if name not in beaten} | dict(upper)


def _implied(asked: Config, config: Config, job: Job) -> dict[str, Any]:
    """Call each part's `implied` on the request over `config`, and on what earlier parts imply."""
    implied: dict[str, Any] = {}
    for hook in asked.schema.hooks("implied"):
        so_far = config.changed(**implied | asked.given)
        implied |= asked.schema.read(_known(asked, hook(_settings(asked, so_far, job))))
    if asked.defaults < 2:  # Sweeps of format 1 did not have this rule.
        implied.pop("eval_every", None)
    return implied


def _settings(asked: Config, config: Config, job: Job) -> Settings:
    typed = {name for name in asked.given if asked.set_by.get(name) is SetBy.USER}
    settings = Settings(job, asked.given, typed, asked.schema.learner.on_policy, asked.defaults)
    settings.update(asked.schema.defaults() | config.given)
    return settings


def _known(asked: Config, layer: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in layer.items() if name in asked.schema.names}


def _sized(asked: Config, job: Job) -> Job:
    """Fill in the job's budget and environments, which the rest of a preset may depend on."""
    preset, given = _preset(asked, job), asked.given
    from_episodes = (given.get("episodes") or 0) * (job.time_limit or 0)
    steps = job.steps or given.get("steps") or from_episodes or preset.get("steps", 100_000)
    job = replace(job, steps=steps)
    return replace(job, **_evaluated({"envs": given.get("envs", preset.get("envs", 1))}, job))


def _evaluated(layer: Mapping[str, Any], job: Job) -> dict[str, Any]:
    return {name: value(job) if callable(value) else value for name, value in layer.items()}
