"""Environments that are made anew between episodes, when a curriculum changes their arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from trimtab.core.errors import UsageError

REFUSAL = (
    "To be made anew with other arguments, the environment must be a name, a class or a factory of "
    "single environments that run in Python"
)


@runtime_checkable
class Remakable(Protocol):
    """Simulators whose environments can be replaced."""

    def remake(self, indices: list[int], changes: dict[str, Any]) -> None:
        """Make these environments anew before their reset, unless they have these `env_kwargs`."""


@dataclass
class Remaker:
    make: Callable[[dict[str, Any]], Any] | None = None
    _made_with: dict[int, dict[str, Any]] = field(default_factory=dict)

    def __call__(self, envs: list[Any], indices: list[int], changes: dict[str, Any]) -> None:
        if self.make is None:
            raise UsageError(REFUSAL)
        for index in indices:
            if self._made_with.get(index, {}) != changes:
                if hasattr(envs[index], "close"):
                    envs[index].close()
                envs[index], self._made_with[index] = self.make(changes), dict(changes)
