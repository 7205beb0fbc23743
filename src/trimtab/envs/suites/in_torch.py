"""The tasks of ManiSkill and mjlab, made by name."""

from importlib import import_module
from typing import Any

import gymnasium

from trimtab.core.errors import UsageError
from trimtab.envs.suites.catalog import known_task

ON_A_GPU, ON_A_CPU = 1024, 16
"""How many environments a batch has, unless the user says."""


class PastSuccess(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes on after a success. To end there would cost rewards, and so teach a policy to fail."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if "success" in info:
            terminated = terminated & ~info["success"]
        return observation, reward, terminated, truncated, info


def maniskill(name: str, copies: int | None, /, **options: Any) -> Any:
    tasks = _imported("mani_skill.envs", "mani_skill.utils.registration").REGISTERED_ENVS
    # On a CPU it has no batches.
    usual = {"num_envs": copies or ON_A_GPU} if _has_gpu() else {"render_backend": "cpu"}
    options = {"disable_env_checker": True, **usual, **options}
    return PastSuccess(gymnasium.make(known_task(name, tasks, "maniskill"), **options))


def mjlab(name: str, copies: int | None, /, render_mode: str | None = None, **options: Any) -> Any:
    """Make the task. Each option but `device` and `num_envs` sets a field of its config."""
    registry = _imported("mjlab.tasks", "mjlab.tasks.registry")
    config = registry.load_env_cfg(known_task(name, registry.list_tasks(), "mjlab"))
    device = options.pop("device", "cuda:0" if _has_gpu() else "cpu")
    usual = ON_A_CPU if device == "cpu" else ON_A_GPU
    config.scene.num_envs = options.pop("num_envs", copies or usual)
    for key, value in options.items():
        if not hasattr(config, key):
            raise UsageError(f"The config of mjlab/{name} has no field {key}.")
        setattr(config, key, value)
    return import_module("mjlab.envs").ManagerBasedRlEnv(config, device, render_mode)


def _imported(tasks: str, registry: str) -> Any:
    """Import the module that registers a suite's tasks, and return the one that lists them."""
    try:
        import_module(tasks)
        return import_module(registry)
    except ImportError as error:
        package = tasks.partition(".")[0]
        raise UsageError(f"The task needs {package} ({error}): pip install {package}") from None


def _has_gpu() -> bool:
    return import_module("torch").cuda.is_available()
