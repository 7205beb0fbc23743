"""The one way from a request to every setting of a run. Help and the docs take it too."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from trimtab.config.request import BUDGETS, Config, SetBy
from trimtab.config.schema import Schema
from trimtab.core.errors import UsageError
from trimtab.core.protocols import Tuned
from trimtab.core.types import Job
from trimtab.envs.simulators.base import Description
from trimtab.learners.presets import OFFLINE, for_every_learner, for_pictures
from trimtab.store.upgrades import earlier_defaults

EXAMPLE_JOB = "the preset's own budget, on a Python simulator of 17 observations and 1,000 steps"

CRITIC_STEPS = 3_000


def job_of(
    asked: Config, description: Description, device_loop: bool, steps: int | None = None
) -> Job:
    """`steps` is the budget that presets go by, if it is not the request's own."""
    interface = description.interface
    pictures = [shape for member in interface.each for shape in member.layout.pictures]
    side = min((min(shape[:2]) for shape in pictures), default=0)
    is_plain = not (side or interface.team or asked.given.get("hindsight.kind", "none") != "none")
    sizes = interface.fields_size * interface.stack, interface.action_size
    job = Job(*sizes, steps or 0, 1, device_loop, side, description.limit, is_plain)
    return _sized(asked, replace(job, has_choices=any(each.choices for each in interface.each)))


def resolve(asked: Config, job: Job) -> Config:
    """With every setting present, and known by where it came from."""
    blank = replace(asked, given={}, complete=True)
    config = blank.changed(SetBy.DEFAULT, **asked.schema.defaults())
    for by, layer in _layers(asked, job):
        config = config.changed(by, **asked.schema.read(_evaluated(layer, job)))
    # What a stored run lacks did not exist then, and its field's default is how things were.
    given = (asked.schema.defaults() if asked.complete else {}) | asked.given
    if asked.complete and asked["episodes"]:
        given["steps"] = asked.given.get("steps")
    given |= {"horizon": given.get("horizon") or job.steps, "loop": _loop(job)}
    for name, value in given.items():
        by = asked.set_by.get(name, SetBy.STORED)
        if by is not SetBy.STORED or value != config[name]:
            config = config.changed(by, **{name: value})
    if not any(config[name] for name in BUDGETS):
        raise UsageError("A run needs a budget: set steps or episodes.")
    return config


@cache
def example(schema: Schema, preset: str) -> tuple[Config, set[str]]:
    """The settings for `EXAMPLE_JOB`, and the names of those that another job may change."""
    asked = Config(schema.learner, schema, {}).changed(preset=preset)
    job = _sized(asked, Job(17, 6, 0, 1, False, time_limit=1_000))
    varying = {"horizon", "loop"}
    for name, value in _preset(asked, job).items():
        varying |= set(asked.schema.shorthands.get(name, [name]) if callable(value) else ())
    return resolve(asked, job), varying


def _layers(asked: Config, job: Job) -> Iterator[tuple[SetBy, Mapping[str, Any]]]:
    """Later ones win. A value may be a function of the job."""
    schema = asked.schema
    yield SetBy.PRESET, (chosen := _preset(asked, job))
    if job.picture_side:
        changes = for_pictures(asked["preset"].lower(), schema.learner.on_policy).items()
        yield SetBy.PICTURES, (pictures := {k: v for k, v in changes if k in schema.names})
        chosen = chosen | pictures
    yield SetBy.IMPLIED, _implied(asked, schema.defaults() | chosen | asked.given)
    yield SetBy.IMPLIED, {"horizon": job.steps, "loop": _loop(job)}


def _preset(asked: Config, job: Job) -> dict[str, Any]:
    presets, name = asked.schema.presets, asked["preset"].lower()
    if name not in presets:
        raise UsageError(f"preset should be {' or '.join(presets)}, got {name!r}.")
    preset = presets[name]
    if isinstance(preset, Tuned) and not job.is_plain:
        preset = preset.base
    version = asked["preset_version"]
    earlier = earlier_defaults(version, asked.schema.learner, name, job) if version else {}
    offline = OFFLINE if asked.given.get("offline") else {}
    offline = {
        setting: value for setting, value in offline.items() if setting in asked.schema.names
    }
    return {**for_every_learner(name), **preset, **earlier, **offline}


def _implied(asked: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults that follow from other settings."""
    learner = asked.schema.learner
    implied = dict(learner.implied(settings))
    if settings["episodes"]:
        implied["steps"] = None
    if settings["init_from"] and not learner.on_policy:
        implied["random.during_warmup"] = False
    if (
        settings["init_from"]
        and Path(settings["init_from"]).is_file()
        and "actor.rate_delay" in settings
    ):
        implied["actor.rate_delay"] = partial(_until_critics_are_fit, settings)
    is_fast = settings["preset"].lower() == "fast" and not settings.get("offline")
    # Rewards tell more than the value of a partly hidden state. But a charge on actions would
    # then count the exploration of later steps.
    is_charged = settings["residual"] or settings["smoothness"]
    if is_fast and "n_step" in settings and is_charged:
        implied["n_step"] = partial(_one_step_from_states, settings["n_step"])
    elif is_fast and "n_step" in settings and settings["memory"]:
        implied["n_step"] = 3
    if settings["baseline"] is not None:  # Fewer could hardly tell the two apart.
        implied["eval_episodes"] = max(settings["eval_episodes"], 8)
    if settings["solve_at"] is not None and is_fast and settings["preset_version"] != 1:
        implied["eval_every"] = partial(_twice_as_often, settings["eval_every"])
    if settings["residual"] and "actor.output_scale" in settings:
        implied["actor.output_scale"] = 0.0  # It starts as the baseline.
    if is_charged and settings.get("final_rate", 0) > 0.05:
        implied["final_rate"] = 0.05  # Small last steps leave less jitter.
    if asked.given.get("parameter_noise.distance"):
        implied |= dict.fromkeys(asked.schema.shorthands.get("layer_norm", ()), True)
    if settings.get("critic.prediction") and asked.given.get("normalize_observations") is False:
        implied["critic.prediction"] = 0.0  # In raw units it could drown the values' loss.
    if asked.given.get("noise.kind") == "ou":
        implied["noise.hold"] = 1  # It is slow already, and held steps would enlarge it.
    for name, value in asked.given.items():  # Off-policy, a schedule that the user names ends at 0.
        is_named = asked.set_by.get(name) is SetBy.USER and value != "constant"
        if name.endswith(".rate_schedule") and is_named and not learner.on_policy:
            implied[name.replace("rate_schedule", "final_rate")] = 0.0
    if asked.given.get("critic.atoms") and settings["priority.kind"] == "lap":
        implied["priority.kind"] = "none"  # LAP needs the loss that atoms replace.
    if {**settings, **implied, **asked.given}.get("priority.kind") == "lap":
        implied["priority.alpha"] = 0.4
    return implied


def _one_step_from_states(n_step: Any, job: Job) -> int:
    steps: int = 1 if job.is_plain else _evaluated({"n_step": n_step}, job)["n_step"]
    return steps


def _twice_as_often(eval_every: Any, job: Job) -> int:
    """An evaluation may end a run that has a target, so it repays more of its time."""
    period: int = _evaluated({"eval_every": eval_every}, job)["eval_every"]
    return period // 2


def _until_critics_are_fit(settings: Mapping[str, Any], job: Job) -> float:
    """Fresh critics would lead a trained actor astray."""
    warmup = _evaluated({"warmup": settings.get("warmup", 0)}, job)["warmup"]
    horizon = settings["horizon"] or job.steps
    return round(min(max((warmup + CRITIC_STEPS) / horizon, 0.03), 0.4), 3)


def _sized(asked: Config, job: Job) -> Job:
    """With its budget and its environments, which the rest of a preset may depend on."""
    preset, given = _preset(asked, job), asked.given
    from_episodes = (given.get("episodes") or 0) * (job.time_limit or 0)
    steps = job.steps or given.get("steps") or from_episodes or preset.get("steps", 100_000)
    job = replace(job, steps=steps)
    return replace(job, **_evaluated({"envs": given.get("envs", preset.get("envs", 1))}, job))


def _loop(job: Job) -> str:
    return "device" if job.device_loop else "host"


def _evaluated(layer: Mapping[str, Any], job: Job) -> dict[str, Any]:
    return {name: value(job) if callable(value) else value for name, value in layer.items()}
