"""What a stage of a policy must do. The stages themselves are in `policy/stages`."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeAlias

from trimtab.core.types import Array

State: TypeAlias = dict[str, Array]
"""What a policy's stages share, as float32 arrays [..., n] that begin an episode as zeros.

Beside the stages' own arrays it has `started`, which is 1 once the episode has had an action. A
deployed policy's has `tracking` too, which is 1 while another controller is in charge, and −1 once
the policy has been told that its own action was applied.
"""

FROM_ACTIONS = -1
"""In `Stage.sources`, marks a feature that is made of actions."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One pure step between the plant and the network. Each hook does nothing unless overridden.

    Hooks take any leading axes, and run on NumPy and JAX arrays alike. Actions are in [-1, 1]
    units. A subclass's fields are its settings and constants, and the policy file holds them.
    """

    signals: int = field(default=0, repr=False)
    """How many numbers `observe` gets: the public readings, and the features of earlier stages."""
    bounds: Any = field(default=None, repr=False)
    """The action space."""

    switch: ClassVar[str] = ""
    """The setting that turns the stage on."""
    takes_baseline: ClassVar[bool] = False
    """Whether readings must bring the baseline's action, which the state then has as `baseline`."""
    flags: ClassVar[tuple[str, ...]] = ()
    """Whole numbers [..., 1] that `observe` adds to the state, and that the caller is told."""

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each array that the stage keeps in the state."""
        return {}

    @property
    def sources(self) -> tuple[int, ...]:
        """For each feature that `observe` appends, the signal that it is made of."""
        return ()

    def check(self) -> None:
        """Raise a UsageError if the fields are impossible, or do not suit the actions."""

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        """Return the signals with the stage's features appended, and the arrays that change."""
        return signals, {}

    def note(self, state: State, action: Array) -> State:
        """Return the arrays that change once the action [..., A] on its way to `act` is known."""
        return {}

    def act(self, state: State, action: Array) -> Array:
        """Return the action [..., A] as it goes on toward the plant."""
        return action

    def undo(self, state: State, applied: Array) -> Array:
        """Return an action [..., A] that `act` would turn into this one."""
        return applied

    def track(self, state: State, applied: Array) -> State:
        """Return the arrays that change once this action [..., A] has reached the plant."""
        return {}

    def as_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {"type": type(self).__name__, **own}
