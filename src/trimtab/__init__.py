"""Fast, careful deep reinforcement learning for continuous control."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimtab.core.errors import RunError, UsageError
from trimtab.core.protocols import Learner
from trimtab.core.version import __version__
from trimtab.store.policy import Policy, TeamPolicy
from trimtab.store.policy_file import load_policy

if TYPE_CHECKING:
    from trimtab.envs.device import DeviceEnv
    from trimtab.training.evaluation import Evaluation
    from trimtab.training.events import Event
    from trimtab.training.own_loop import Agent
    from trimtab.training.run import Run, resume, train

__all__ = [
    "Agent",
    "DeviceEnv",
    "Evaluation",
    "Event",
    "Learner",
    "Policy",
    "Run",
    "RunError",
    "TeamPolicy",
    "UsageError",
    "__version__",
    "load_policy",
    "resume",
    "train",
]

# Imported on first use, so that a policy loads where only NumPy and safetensors are installed.
_HOMES = {
    "Agent": "training.own_loop",
    "DeviceEnv": "envs.device",
    "Evaluation": "training.evaluation",
    "Event": "training.events",
    "Run": "training.run",
    "resume": "training.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    return getattr(import_module(f"trimtab.{_HOMES[name]}"), name)


with suppress(ImportError):
    import_module("trimtab.envs.tasks").register()
