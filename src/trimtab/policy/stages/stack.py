"""Shows the network the latest frames side by side."""

from dataclasses import dataclass

from trimtab.core.types import Array, namespace
from trimtab.spaces.stage import Stage, State


@dataclass(frozen=True)
class Stack(Stage):
    """The last stage, which takes whole frames. The first frame stands in for those before it."""

    depth: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"frames": self.signals * self.depth}

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp = namespace(signals)
        repeated = xp.concatenate([signals] * (self.depth - 1), axis=-1)
        earlier = xp.where(state["started"] > 0, state["frames"][..., self.signals :], repeated)
        frames = xp.concatenate([earlier, signals], axis=-1)
        return frames, {"frames": frames}
