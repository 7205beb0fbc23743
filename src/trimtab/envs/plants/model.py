"""What a plant's model has to offer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from trimtab.envs.randomizing import Argument


class Model(Protocol):
    inputs: dict[str, tuple[float, float]]
    """With their bounds, which are infinite where it states none."""
    outputs: list[str]
    variables: list[str]
    """All that can be read."""
    arrays: set[str]
    """Those of them that are elements of arrays."""
    arguments: dict[str, Argument]
    """What `env_kwargs` can set."""
    units: dict[str, str]
    step: float | None
    duration: float | None

    def start(self, values: Mapping[str, float], duration: float) -> None:
        """Begins an episode, with these first values of states, parameters and inputs."""

    def set(self, inputs: Mapping[str, float]) -> None: ...

    def advance(self, time: float, until: float) -> bool:
        """Returns whether the model has ended itself. Times count from the episode's start."""

    def read(self, names: Sequence[str]) -> list[float]: ...

    def is_lost(self, largest: Mapping[str, float]) -> bool:
        """Whether it is certain that no inputs up to these sizes can stop it from running away."""

    def close(self) -> None: ...
