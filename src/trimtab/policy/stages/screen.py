"""Flags readings that training never saw, and keeps impossible ones out of the state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trimtab.core.types import Array, namespace
from trimtab.policy.ranges import TrainedRanges
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import Stage, State

BELIEVED_AT = 5
"""A baseline, or an agent that learns, is shown an impossible reading once it lasts this long."""


@dataclass(frozen=True)
class Screen(Stage):
    """The first stage. Each flag is 0, or 1 + the index of the first input that it applies to.

    `outside` marks a reading far outside the range of training or near a limit, or else readings
    that training never saw together. `rejected` marks an impossible one, in whose place the last
    good reading was used, or at an episode's start a typical one.
    """

    ranges: TrainedRanges
    holds: bool
    """Whether there is a state to protect. A policy without one acts on any finite reading."""

    flags = ("outside", "rejected")

    @property
    def sizes(self) -> dict[str, int]:
        return {"held": self.signals} if self.holds else {}

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp, ranges = namespace(signals), self.ranges
        outside = self._outside(state, signals)
        if not self.holds:
            return signals, {"outside": outside, "rejected": 0 * outside}
        if type(signals) is np.ndarray and not np.count_nonzero(outside):  # The usual step.
            return signals, {"outside": outside, "rejected": outside, "held": signals.copy()}
        rejected = self._first(_is_within(signals, ranges.possible), ranges.owners)
        stand_ins = xp.where(state["started"] > 0, state["held"], ranges.typical)
        signals = xp.where(_is_within(signals, ranges.possible), signals, stand_ins)
        return signals, {"outside": outside, "rejected": rejected, "held": signals}

    def _outside(self, state: State, signals: Array) -> Array:
        xp, ranges = namespace(signals), self.ranges
        is_within = _is_within(signals, ranges.ordinary)
        if self.holds and ranges.is_limited.any():
            # Looking two moves ahead would flag a policy that brakes hard and in time.
            ahead = signals + state["started"] * (signals - state["held"])
            is_within = is_within & (_is_within(ahead, ranges.limits) | ~ranges.is_limited.any(0))
        outside = self._first(is_within, ranges.owners)
        if not ranges.mixes:
            return outside
        weight, ends = ranges.mixes
        together = self._first(_is_within((signals - ranges.typical) @ weight, ends), self._leads)
        return xp.where(outside > 0, outside, together)

    @cached_property
    def _leads(self) -> np.ndarray:
        """For each mix [K], the flag of the input that can move it most."""
        widths = self.ranges.usual[1] - self.ranges.usual[0]
        return self.ranges.owners[abs(self.ranges.mixes[0] * widths[:, None]).argmax(0)]

    def _first(self, is_within: Array, owners: np.ndarray) -> Array:
        """Return the lowest flag [..., 1] among the `owners` [N] of failed tests [..., N], or 0."""
        xp, none = namespace(is_within), self.signals + 1
        if type(is_within) is np.ndarray and np.count_nonzero(is_within) == is_within.size:
            return np.zeros((*is_within.shape[:-1], 1), np.float32)
        first = xp.where(is_within, none, owners).min(axis=-1, keepdims=True)
        return xp.where(first < none, first, 0)


def with_stand_ins(interface: Interface, observation: Any, frame: np.ndarray) -> Any:
    """Return the observation in the user's form, with the numbers of its screened frame.

    A baseline gets this, since an impossible reading would wind up its integral too.
    """
    for field, span in interface.spans:
        if not (field.camera or np.array_equal(field.encode(observation, (), ""), frame[span])):
            observation = _replaced(observation, field.path, field.decode(frame[span]))
    return observation


def _replaced(whole: Any, path: tuple[Any, ...], part: Any) -> Any:
    if not path:
        return part
    inner = _replaced(whole[path[0]], path[1:], part)
    if isinstance(whole, Mapping):
        return {**whole, path[0]: inner}
    return (*whole[: path[0]], inner, *whole[path[0] + 1 :])


def _is_within(signals: Array, ends: np.ndarray) -> Array:
    return (signals >= ends[0]) & (signals <= ends[1])  # NaN is not.
