"""The settings of a run as a whole, and of how it is watched."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trimtab.core.errors import UsageError, require_extra
from trimtab.core.fields import Needs, Reference, Settings, setting
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.store.trackers import TRACKERS

CRITIC_STEPS = 3_000
"""Steps that fresh critics get to themselves, as they would lead a trained actor astray."""

Adaptable = Literal[
    "discount",
    "n_step",
    "decide_every",
    "noise.hold",
    "block",
    "memory",
    "clock",
    "focus.scale",
    "focus.on",
    "terminal_floor",
    "smoothness",
]

_BUDGET: dict[str, Any] = {"least": 1, "most": 10**13, "adjustable": True, "counts_steps": True}
_EPISODE_COUNT: dict[str, Any] = {"least": 1, "most": 100_000, "adjustable": True}


@dataclass(frozen=True)
class RunSettings:
    needs = Needs.SIMULATOR

    preset: str = setting(
        "fast",
        "fast: the soonest good policy. paper: as published. large: for a GPU's worth of envs.",
        common=True,
        needs=Needs.NOTHING,
    )
    steps: int | None = setting(
        100_000, "Transitions to train for.", common=True, needs=Needs.NOTHING, **_BUDGET
    )
    episodes: int | None = setting(None, "Episodes to train for.", **_BUDGET)
    horizon: int | None = setting(
        None,
        "Transitions that schedules span; at first, the budget.",
        needs=Needs.NOTHING,
        **_BUDGET,
    )
    seed: int = setting(
        0,
        "Every random number comes from this.",
        least=0,
        most=2**62,
        adjustable=False,
        common=True,
        needs=Needs.NOTHING,
        is_bookkeeping=True,
    )
    seeds: int | None = setting(
        None,
        "Train this many seeds from `seed` on, in OUT/seed-N.",
        least=1,
        most=1_000,
        common=True,
        is_bookkeeping=True,
    )
    envs: int = setting(
        1, "Environments for each seed.", least=1, most=2**18, common=True, counts_steps=True
    )
    device: Literal["auto", "cpu", "gpu"] = setting(
        "auto", "Where to learn.", common=True, needs=Needs.NOTHING, is_bookkeeping=True
    )
    init_from: str | None = setting(
        None,
        "A run folder or a policy file whose weights and statistics to start from.",
        needs=Needs.NOTHING,
        is_path=True,
    )
    adapt: tuple[Adaptable, ...] | None = setting(
        None,
        "The settings that the run may change as it learns. With auto, all that are not given.",
    )
    curriculum: dict[str, Any] = setting(
        {}, "The env_kwargs of each stage, as in gravity=2,6,10. Evaluation is on the last."
    )
    promote_at: float | None = setting(
        None, "The return that ends a stage. With none, stages follow the steps.", tunable=True
    )
    eval_every: int = setting(
        10_000,
        "Transitions between evaluations; 0: only at the end.",
        least=0,
        common=True,
        is_bookkeeping=True,
    )
    eval_episodes: int = setting(10, "Episodes in an evaluation.", **_EPISODE_COUNT)
    eval_env: Reference | None = setting(
        None, "Another environment to evaluate on.", defines_task=True
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {}, "Keyword arguments for evaluation's environment.", defines_task=True
    )
    eval_max_steps: int = setting(
        10_000, "Where evaluation cuts an episode that has no time limit.", least=1, adjustable=True
    )
    solve_at: float | Literal["env"] | None = setting(
        None,
        "Stop at this return; env takes the environment's own threshold.",
        adjustable=True,
        common=True,
    )
    solve_window: int = setting(
        10, "Training episodes whose mean calls for a confirmation.", **_EPISODE_COUNT
    )
    solve_episodes: int = setting(20, "Fresh episodes that must confirm it.", **_EPISODE_COUNT)
    log_every: int = setting(
        1_000, "Transitions between rows of metrics.", least=1, is_bookkeeping=True
    )
    checkpoint_every: int = setting(
        20_000, "Transitions between checkpoints; 0: only at the end.", least=0, is_bookkeeping=True
    )
    keep_every: int = setting(
        0, "Transitions between numbered policies in OUT/policies.", least=0, is_bookkeeping=True
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        implied: dict[str, Any] = {"steps": None} if settings["episodes"] else {}
        if settings["curriculum"]:
            implied["loop"] = "host"
        if settings["solve_at"] is not None and settings.is_fast:  # An evaluation may end the run.
            implied["eval_every"] = settings["eval_every"] // 2
        if start := settings["init_from"]:
            implied["random.during_warmup"] = False
        if start and Path(start).is_file():
            delay = (settings["warmup"] or 0) + CRITIC_STEPS
            share = delay / (settings["horizon"] or settings.job.steps)
            implied["actor.rate_delay"] = round(min(max(share, 0.03), 0.4), 3)
        return implied

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if not (settings["steps"] or settings["episodes"]):
            yield "A run needs a budget: set steps or episodes."

    def target(self, description: Description) -> float | None:
        """Give the return at which the run stops, if any."""
        if self.solve_at != "env":
            return self.solve_at
        if description.reward_threshold is None:
            raise UsageError(
                "solve_at is env, but the environment has no threshold. Give a number."
            )
        return float(description.reward_threshold)


@dataclass(frozen=True)
class Watching:
    needs = Needs.SIMULATOR

    track: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = setting(
        (), "Mirror metrics.csv to tensorboard, wandb or mlflow.", is_bookkeeping=True
    )
    project: str = setting("trimtab", "The W&B project or MLflow experiment.", is_bookkeeping=True)
    histograms: bool = setting(
        False, "Track the policy's weights too, at each evaluation.", is_bookkeeping=True
    )
    video: Literal["none", "mp4", "gif"] = setting(
        "none", "Record an episode at each evaluation, in OUT/videos.", is_bookkeeping=True
    )
    watch_from: int | None = setting(
        None, "From this step on, a window shows the newest policy.", least=0, is_bookkeeping=True
    )

    def check(self, source: Source) -> None:
        """Refuse, before the run starts, a way of watching that is sure to fail."""
        for name in self.track:
            if importlib.util.find_spec(TRACKERS[name].module) is None:
                require_extra(TRACKERS[name].module, name, f"track = {name}")
        if self.histograms and not self.track:
            raise UsageError("histograms has no effect unless track is set.")
        if self.video != "none" or self.watch_from is not None:
            if importlib.util.find_spec("imageio_ffmpeg") is None:
                require_extra("imageio_ffmpeg", "render", "Watching a run")
            if source.is_instance or source.env == "unity":
                raise UsageError(
                    "video and watch_from draw an environment of their own, which an instance or "
                    "Unity cannot give. Pass a class or a factory, as env or as eval_env."
                )
