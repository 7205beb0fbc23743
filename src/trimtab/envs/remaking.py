"""Environments that are made anew between episodes, when a curriculum changes their arguments."""

from typing import Any, Protocol, runtime_checkable

REFUSAL = (
    "To be made anew with other arguments, the environment must be a name, a class or a factory of "
    "single environments that run in Python"
)


@runtime_checkable
class Remakable(Protocol):
    """Simulators whose environments can be replaced."""

    def remake(self, indices: list[int], changes: dict[str, Any]) -> None:
        """Make these environments anew before their reset, unless they have these `env_kwargs`."""
