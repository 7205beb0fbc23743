"""What the presets of the off-policy learners have in common.

A setting that a preset leaves out keeps its field's default, which is the published value.
"""

from typing import Any

OFF_POLICY_PAPER: dict[str, Any] = {"steps": 1_000_000, "eval_every": 5_000}

OFF_POLICY_FAST: dict[str, Any] = {
    "hidden": (64, 64),
    "batch_size": 128,
    "learning_rate": 1e-3,
    "normalize_observations": True,
    "warmup": lambda job: min(5_000, job.steps // 20),
    "block": lambda job: max(1, 20 // job.envs),
}

# After FastTD3 (Seo et al. 2025).
OFF_POLICY_LARGE: dict[str, Any] = {
    "steps": 50_000_000,
    "envs": 1_024,
    "actor.hidden": (512, 256, 128),
    "critic.hidden": (1_024, 512, 256),
    "atoms": 101,
    "value_range": (-250, 250),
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
