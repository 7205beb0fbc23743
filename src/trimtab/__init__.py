"""Fast, careful deep reinforcement learning for continuous control."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimtab.core.errors import RunError, UsageError
from trimtab.core.protocols import Learner
from trimtab.core.version import __version__
from trimtab.policy.file import load_policy
from trimtab.policy.loaded import Policy
from trimtab.policy.team import TeamPolicy

if TYPE_CHECKING:
    from trimtab.envs.simulators.device import DeviceEnv
    from trimtab.monitor.callbacks import Event
    from trimtab.monitor.evaluation import Evaluation
    from trimtab.monitor.verdict import Advantage
    from trimtab.sb3.importing import import_sb3
    from trimtab.training.agent_api import Agent
    from trimtab.training.api import Run, resume, train
    from trimtab.training.fitting_api import fit

__all__ = [
    "Advantage",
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
    "fit",
    "import_sb3",
    "load_policy",
    "resume",
    "train",
]

# Imported on first use, so that a policy loads where only NumPy and safetensors are installed.
_HOMES = {
    "Advantage": "monitor.verdict",
    "Agent": "training.agent_api",
    "DeviceEnv": "envs.simulators.device",
    "Evaluation": "monitor.evaluation",
    "Event": "monitor.callbacks",
    "Run": "training.api",
    "fit": "training.fitting_api",
    "import_sb3": "sb3.importing",
    "resume": "training.api",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    return getattr(import_module(f"trimtab.{_HOMES[name]}"), name)


with suppress(ImportError):
    import_module("trimtab.envs.tasks").register()
