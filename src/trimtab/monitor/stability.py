"""Tells whether a small upset dies out, from twin episodes that differ in nothing else.

A gain or a delay acts on the twin's distance from the plain episode. So noise, disturbances and
setpoints cancel, and the operating point is wherever the plain episode is at each step.
"""

from dataclasses import dataclass, replace

import numpy as np

from trimtab.envs.simulators.tampered import Actuator, Tampering
from trimtab.monitor.linear import LinearLoop, Modes
from trimtab.monitor.probing import ROUNDING, Episode, Probe

KICKS = 0.01, 0.2
"""Upsets of one step, in [-1, 1] units. The larger gets past a dead band or a coarse sensor."""
SHORTEST, USUAL, LONGEST_WAIT = 20, 400, 200
"""In steps: the least that can be judged, what a quick loop is given, and the wait for the kick."""
NEAR_BOUND, ESCAPE, LINEAR = 0.98, 30, 0.01
"""Where an action saturates, the growth that ends a twin, and the misfit of a linear loop."""


@dataclass(frozen=True)
class Twin:
    probe: Probe
    number: int
    plain: Episode
    start: int
    stop: int
    """The step of the kick, and the end of the time in which it should die out."""
    kick: float = KICKS[0]
    size: float = 1.0
    """The kick, or the unaltered controller's answer to it if that is larger."""

    @classmethod
    def unsaturated(cls, probe: Probe, number: int, plain: Episode) -> "Twin":
        """Take the longest time in which no action is at a bound, but for any that mostly is."""
        is_bound = abs(plain.commands) > NEAR_BOUND
        is_open = is_bound[:, is_bound.mean(0) < 0.5].any(1) | is_bound.all(1)
        edges = np.r_[-1, np.flatnonzero(is_open), len(is_open)]
        place = np.diff(edges).argmax()
        return cls(probe, number, plain, int(edges[place]) + 1, int(edges[place + 1]))

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def longest(self) -> int:
        """The longest delay that leaves time for more than one swing."""
        return self.length // 6

    def as_linear(self) -> LinearLoop | None:
        """Return a model of the loop, if a later and opposite kick gets the opposite answer."""
        if self.length < SHORTEST:
            return None
        kicks = self._kicks
        first = self._answer(kicks)
        later = replace(self, start=self.start + self.length // 4)._answer(-kicks)
        if first is None or later is None or abs(later).max() < 100 * ROUNDING:
            return None
        later = later[: len(first)]
        if abs(first[: len(later)] + later).max() > LINEAR * abs(later).max():
            return None
        each = [self._answer(kick) for kick in np.diag(kicks)] if kicks[1:].size else [first]
        whole = [answer for answer in each if answer is not None and len(answer) == len(first)]
        return LinearLoop.of(np.stack(whole, 2) / kicks) if len(whole) == len(each) else None

    def timed(self, kick: float) -> "Twin | None":
        """Choose when to kick and how long to watch. None if no kick gets an answer in time."""
        if self.length < SHORTEST:
            return None
        # A late kick meets a plant that has arrived, but a slow loop needs the whole episode.
        for wait in min(2 * self.length // 5, LONGEST_WAIT), 0:
            twin, lasts = replace(self, start=self.start + wait, kick=kick), self.length
            if (answer := twin._answer(twin._kicks)) is not None:
                if (peaks := abs(answer).max(0)).max() < 10 * ROUNDING:
                    continue
                energy = np.square(answer / np.maximum(peaks, 0.01 * peaks.max())).cumsum(0)
                lasts = int((energy < 0.95 * energy[-1]).sum(0).max())
            if 5 * lasts < twin.length or not wait:
                size = kick if answer is None else max(kick, float(abs(answer[:USUAL]).max()))
                stop = min(self.stop, twin.start + max(USUAL, 15 * lasts))
                return replace(twin, stop=stop, size=size)
        return None

    def holds(self, gain: float = 1.0, delay: float = 0.0) -> bool:
        answer = self._answer(self._kicks, gain, delay)
        return answer is not None and dies_out(answer[int(delay) :], self.size)

    @property
    def _kicks(self) -> np.ndarray:
        """[A] unequal kicks, so that neither the sum of two actions nor their difference is 0."""
        now = self.plain.commands[self.start]
        return np.where(now > 0, -self.kick, self.kick) / (1 + np.arange(len(now)) % 3 / 1.3)

    def _answer(self, kicks: np.ndarray, gain: float = 1, delay: float = 0) -> np.ndarray | None:
        """Return the change in the commands [T, A] after the kick. None if the plant was lost."""
        plain = self.plain.commands

        def escapes(step: int, command: np.ndarray) -> bool:
            return not step % 8 and abs(command - plain[step]).max() > ESCAPE * self.size

        actuator = Actuator(plain, gain, delay, {self.start: kicks})
        twin = self.probe.play(self.number, self.stop, Tampering(actuator, is_over=escapes))
        count, ended = len(twin.commands), twin.terminated
        # If the plain episode ends at a goal, the twin may get there a little sooner.
        is_due = self.plain.terminated and count > max(0.9 * len(plain), self.start + 9)
        if (count < self.stop or ended) and not (is_due and ended):
            return None
        return np.asarray(twin.commands - plain[:count])[self.start :]


def dies_out(answer: np.ndarray, size: float) -> bool:
    """Judge the answer [T, A] to a kick of this size: by its poles if it has few, or its decay."""
    early, middle, late = (np.sqrt(np.square(x).mean(0).max()) for x in np.array_split(answer, 3))
    if late > 2 * size:
        return False
    is_gone = late < max(ROUNDING, min(0.01 * early, 2 * middle))
    tail = answer[len(answer) // 4 :]
    if is_gone or late < 0.2 * middle or (modes := Modes.of(tail)) is None:
        return bool(is_gone or late < 0.5 * early)
    # An integrator may keep a trace of the kick, but an oscillation has to shrink.
    most = np.where(abs(np.angle(modes.telling)) * len(tail) < 0.1, 1.01, 0.99)
    return bool((abs(modes.telling) < most ** (1 / len(tail))).all())
