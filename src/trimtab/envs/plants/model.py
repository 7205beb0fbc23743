"""What a plant's model has to offer."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Model(Protocol):
    inputs: dict[str, tuple[float, float]]
    """With their bounds, which are infinite where it states none."""
    outputs: list[str]
    variables: list[str]
    """All that can be read."""
    units: dict[str, str]
    step: float | None
    duration: float | None

    def start(self, values: Mapping[str, float]) -> None:
        """Begins at time 0, with these first values of states, parameters and inputs."""

    def set(self, inputs: Mapping[str, float]) -> None: ...

    def advance(self, time: float, step: float) -> None: ...

    def read(self, names: Sequence[str]) -> list[float]: ...

    def close(self) -> None: ...
