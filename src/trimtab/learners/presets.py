"""What the presets of several learners have in common.

A setting that a preset leaves out keeps its field's default, which is the published value.
"""

from collections.abc import Mapping
from typing import Any

from trimtab.core.types import Job

FEW_ACTIONS = 4

OFF_POLICY_PAPER: dict[str, Any] = {"steps": 1_000_000, "eval_every": 5_000}

OFF_POLICY_FAST: dict[str, Any] = {
    "hidden": (64, 64),
    "batch_size": 128,
    "learning_rate": 1e-3,
    "normalize_observations": True,
    "warmup": lambda job: min(5_000, job.steps // 20),
    "block": lambda job: max(1, 20 // job.envs),
}


def without_atoms(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn off the atoms of `fast` where they would not fit the values, or the loss."""
    needs_plain_critic = (
        settings["priority.kind"] == "lap"
        or settings["critic.value_range"]
        or not settings["standardize_rewards"]
    )
    is_fast = settings["preset"].lower() == "fast"
    return {"critic.atoms": None} if is_fast and needs_plain_critic else {}


def for_every_learner(preset: str) -> dict[str, Any]:
    return {
        "standardize_rewards": preset in ("fast", "large"),
        # Intervals follow the budget, so that reporting stays a small share of any run.
        "eval_every": lambda job: max(5_000, job.steps // 10),
        "log_every": lambda job: max(1_000, job.steps // 1_000),
        "checkpoint_every": lambda job: max(20_000, job.steps // 20),
    }


def fast_budget(usual: int, given: Mapping[str, Any], on_policy: bool) -> int:
    """Return the default steps. They grow with a batch, so that each copy ends some episodes."""
    if given.get("teacher"):
        usual = 600_000
    elif given.get("recurrent"):
        usual = 2_000_000 if on_policy else 500_000
    return max(usual, 2_000 * given.get("envs", 1))


def _envs(job: Job) -> int:
    """Use up to four environments, as long as each gets through 25 episodes."""
    return min(max(job.steps // (25 * _episode_steps(job)), 1), 4)


def _eval_every(job: Job) -> int:
    """Evaluate often enough to notice a good policy soon, in about a tenth of the time."""
    return max(min(20 * _episode_steps(job), job.steps // 10, 20_000), 2_000)


def _episode_steps(job: Job) -> int:
    return max(job.time_limit or 1_000, 200)


def _hold(job: Job) -> int:
    """Hold noise to find sparse rewards and move slow plants, but not where it does harm.

    Held noise topples a body of many joints, and a held choice keeps a lander from touching down.
    """
    return 1 if job.actions > FEW_ACTIONS or job.has_choices else 8


def _warmup(job: Job) -> int:
    """Warm up less with discrete actions, as random steps soon try every option."""
    return min(1_000 if job.has_choices else 5_000, job.steps // 20)


def _widths(job: Job, most: int) -> tuple[int, int]:
    """Widen the layers with the critic's inputs, and with a budget that is enough to fill them."""
    inputs = job.observations + job.actions
    doublings = (inputs > 12) + (inputs > 48) + (job.steps >= 1_000_000)
    return (min(64 * 2**doublings, most),) * 2


def _pessimism(job: Job) -> str:
    """Trust the lower critic only with many actions, of which replay has tried too few.

    Pessimism keeps a body from falling, but it also keeps a lander from trying to land.
    """
    return "never" if job.actions <= (FEW_ACTIONS if job.has_choices else 2) else "terminations"


# For TD3 and SAC.
OFF_POLICY_TUNED: dict[str, Any] = {
    "overlap": True,
    "envs": _envs,
    # One environment means a short budget, an instance or a robot, so its steps are costly.
    "updates_per_step": lambda job: 1.0 if job.envs == 1 else 0.5,
    "block": lambda job: max(1, 32 // job.envs),
    "warmup": _warmup,
    # Values spread sooner over two steps, but the second adds the noise of all its actions.
    "n_step": lambda job: 2 if job.has_choices or job.actions <= 2 else 1,
    "eval_episodes": 4,
    "eval_every": _eval_every,
    "actor.hidden": lambda job: _widths(job, 128),
    "critic.hidden": lambda job: _widths(job, 256),
    "layer_norm": True,
    "critic.atoms": 63,
    "critic.pessimism": _pessimism,
    "tau": 0.06,
    "replay.recency": 1.5,
    "noise.hold": _hold,
    "bfloat16_kernels": True,
}

# Rewards of 0 or 1 for reaching a goal tell little, so each row is learned from more.
FOR_HINDSIGHT: dict[str, Any] = {
    "discount": lambda job: round(min(max(1 - 2 / (job.time_limit or 200), 0.95), 0.99), 3),
    "hidden": lambda job: (*_widths(job, 128), _widths(job, 128)[0]),
    "batch_size": 256,
    "learning_rate": 1e-3,
    "tau": 0.03,
    "n_step": 3,
    "hindsight.moving": 0.5,
    "replay.recency": 0.0,
    "noise.hold": 1,  # Held noise takes a gripper away from its block.
    "target_entropy": 0.0,
    "overlap": False,  # Updates call the user's code.
}

OFFLINE: dict[str, Any] = {
    **{"envs": 1, "block": 1, "updates_per_step": 1.0, "warmup": 0, "overlap": False},
    "steps": 20_000,
    "n_step": 1,
    "eval_every": lambda job: max(2_000, job.steps // 5),
    "imitation": 0.72,  # With less, a policy often fails where the logs never did.
    "priority.kind": "none",
    "critic.layer_norm": True,  # It bounds values where the data has no actions (Ball et al. 2023).
    "critic.pessimism": "always",
    "rate_schedule": "cosine",
    "final_rate": 0.02,
    # There is nothing to explore, and noisy actions would leave the data.
    "temperature": 1e-3,
    "temperature_rate": 0.0,
}
# Where logged episodes end in failure, straying from the data is riskier, so imitate more closely.
OFFLINE_WITH_TERMINATIONS: dict[str, Any] = {"imitation": 0.8}
_MODELED: dict[str, Any] = {"warmup": 2_000, "updates_per_step": 0.5, "overlap": False}
IN_A_MODEL: dict[str, Any] = {
    **_MODELED,
    "steps": 80_000,
    "warmup": lambda job: min(2_000, job.steps // 10),
    "envs": 4,
    "eval_every": lambda job: max(2_000, job.steps // 4),
}
# Each episode on the plant is a trial, so there is no need of evaluations.
ON_A_PLANT: dict[str, Any] = {**_MODELED, "steps": 3_000, "envs": 1, "block": 32, "eval_every": 0}
ONLINE_AFTER_OFFLINE: dict[str, Any] = {"imitation_fade": 0.3, "demonstrations.share": 0.25}

# After FastTD3 (Seo et al. 2025).
OFF_POLICY_LARGE: dict[str, Any] = {
    "steps": 50_000_000,
    "envs": 1_024,
    "actor.hidden": (512, 256, 128),
    "critic.hidden": (1_024, 512, 256),
    "atoms": 101,
    "batch_size": lambda job: max(256, 32 * job.envs),
    "updates_per_step": lambda job: 2 / job.envs,
    "tau": 0.1,
    "n_step": 3,
    "weight_decay": 0.1,
    "decoupled_decay": True,
    "normalize_observations": True,
    "warmup": lambda job: 10 * job.envs,
    "replay.capacity": lambda job: max(1_000_000, 5_000 * job.envs),
}

# DrQ-v2 (Yarats et al. 2021), but for its replay of 10⁶ rows, which would take 42 GB.
_DRQ: dict[str, Any] = {
    "hidden": (1_024, 1_024),
    "initializer": "orthogonal",
    "learning_rate": 1e-4,
    "batch_size": 256,
    "tau": 0.01,
    "n_step": 3,
    "policy_delay": 1,
    "updates_per_step": 0.5,
    "block": lambda job: max(2 // job.envs, 1),
    "warmup": 2_000,
    "noise.scale": 1.0,
    "noise.final_scale": 0.1,
    "noise.anneal": 0.1,
}
_LEAN: dict[str, Any] = {
    "hidden": (128, 128),
    # Features shift as the encoder learns, which can drive an actor to a bound for good.
    "layer_norm": True,
    "saturation_penalty": 1e-3,
    "batch_size": 64,
    "tau": 0.01,
    "n_step": 3,
    "updates_per_step": 0.5,
    "noise.scale": 0.3,
}


def for_pictures(preset: str, on_policy: bool) -> dict[str, Any]:
    """Return the changes to a preset for an observation with pictures."""
    changes: dict[str, Any] = {"stack": 3, "replay.capacity": 100_000}
    if preset == "paper":
        changes |= {"pixels.size": 84, "action_repeat": 2} | ({} if on_policy else _DRQ)
    else:
        changes |= {"pixels.size": 48, "encoder.strided": 3, "encoder.width": 0.5}
        changes["encoder.depth"] = lambda job: min((job.picture_side + 1).bit_length() - 2, 3)
        changes["encoder.shift"] = lambda job: min(job.picture_side // 16, 2)
        changes |= {} if on_policy or preset == "large" else _LEAN
    if on_policy:  # A shift would move the probability ratio from 1, and a rollout is held whole.
        changes |= {"encoder.shift": 0, "block": lambda job: max(512 // job.envs, 16)}
        changes |= {"batch_size": 64, "epochs": 4, "learning_rate": 3e-4}
    return changes
