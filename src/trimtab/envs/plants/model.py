"""The interface that an FMU and a python-control system both offer to `PlantEnv`."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from trimtab.envs.randomizing import Argument


class Model(Protocol):
    inputs: dict[str, tuple[float, float]]
    """The bounds of each input, which are infinite where the model states none."""
    outputs: list[str]
    variables: list[str]
    """The names that `read` accepts."""
    arrays: set[str]
    """The variables that are elements of arrays."""
    arguments: dict[str, Argument]
    """What `env_kwargs` can set."""
    units: dict[str, str]
    step: float | None
    duration: float | None

    def start(self, values: Mapping[str, float], duration: float) -> None:
        """Begin an episode with these initial values of states, parameters and inputs."""

    def set(self, inputs: Mapping[str, float]) -> None: ...

    def advance(self, time: float, until: float) -> bool:
        """Simulate up to `until`, in episode time. Return whether the model ended the episode."""

    def read(self, names: Sequence[str]) -> list[float]: ...

    def is_lost(self, largest: Mapping[str, float]) -> bool:
        """Return whether the model is sure to run away under any inputs up to these magnitudes."""

    def close(self) -> None: ...
