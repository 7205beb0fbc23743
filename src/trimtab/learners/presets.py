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
