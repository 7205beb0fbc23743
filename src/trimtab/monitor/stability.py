"""Tells whether a small upset dies out, from twin episodes that differ in nothing else.

A gain or a delay acts on the twin's distance from the plain episode. So noise, disturbances and
setpoints cancel, and the operating point is wherever the plain episode is at each step.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from trimtab.envs.simulators.tampered import Actuator, Tampering
from trimtab.monitor.linear import LinearLoop, Modes
from trimtab.monitor.probing import ROUNDING, Episode, Probe

FEW_POLES = 6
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
    leftover: float = math.inf
    """The share of that answer that is left in the end."""

    @classmethod
    def unsaturated(cls, probe: Probe, number: int, plain: Episode) -> "Twin":
        """Take the longest time in which no action is at a bound, but for any that mostly is."""
        is_bound = abs(plain.commands) > NEAR_BOUND
        is_open = is_bound[:, is_bound.mean(0) < 0.5].any(1) | is_bound.all(1)
        edges = np.r_[-1, np.flatnonzero(is_open), len(is_bound)]
        place = np.diff(edges).argmax()
        return cls(probe, number, plain, int(edges[place]) + 1, int(edges[place + 1]))

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_long(self) -> bool:
        return self.length >= min(len(self.plain.commands) / 2, USUAL)

    @property
    def longest(self) -> int:
        """The longest delay that leaves time for more than one swing."""
        return self.length // 8

    def as_linear(self) -> LinearLoop | None:
        """Return a model of the loop, if a later and opposite kick gets the opposite answer."""
        if self.length < SHORTEST:
            return None
        kicks = self._kicks
        first = self._answer(kicks)
        later = replace(self, start=self.start + self.length // 4)._answer(-kicks)
        if first is None or later is None or abs(later).max() < 10 * ROUNDING:
            return None
        if len(first) < 4 * np.argmax(abs(first).max(1) > 10 * ROUNDING):
            return None  # The kick has to go round the loop several times.
        later = later[: len(first)]
        if (misfit := abs(first[: len(later)] + later).max()) > LINEAR * abs(later).max():
            return None
        each = [self._answer(kick) for kick in np.diag(kicks)] if kicks[1:].size else [first]
        whole = [answer for answer in each if answer is not None and len(answer) == len(first)]
        noise = 2 * max(misfit, ROUNDING / 20) / abs(kicks).min()
        return LinearLoop.of(np.stack(whole, 2) / kicks, noise) if len(whole) == len(each) else None

    @property
    def swings(self) -> bool:
        """Whether an action goes to a bound and back in a rhythm, which no kick may disturb."""
        for action in self.plain.commands[self.start : self.stop].T:
            if np.count_nonzero(np.diff(np.trunc(action / NEAR_BOUND))) > 4:
                power = abs(np.fft.rfft(np.diff(action), 2 * len(action))) ** 2
                likeness = np.fft.irfft(power)[: len(action) // 2]
                # Noise alone gives differences a likeness of -0.5 at one step, and none later.
                if likeness[np.argmax(likeness < 0) :].max() > 0.4 * likeness[0]:
                    return True
        return False

    def kicked(self) -> "Twin | None":
        """Return the twin with the small kick, or the large one if less is left of that."""
        found = []
        for twin in filter(None, map(self._timed, KICKS)):
            found.append(twin)
            if twin.leftover < 0.02:
                break
        return min(found, key=lambda twin: twin.leftover, default=None)

    def _timed(self, kick: float) -> "Twin | None":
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
                twin = replace(twin, stop=min(self.stop, twin.start + max(USUAL, 15 * lasts)))
                if answer is None:
                    return replace(twin, size=kick)
                early, _, late = _thirds(answer[: twin.length])
                size = max(kick, float(abs(answer[: twin.length // 3]).max()))
                return replace(twin, size=size, leftover=late / max(early, ROUNDING))
        return None

    def holds(self, gain: float = 1.0, delay: float = 0.0) -> bool:
        answer = self._answer(self._kicks, gain, delay)
        return answer is not None and dies_out(answer[int(delay) :], self.size, gain < 1)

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


def _thirds(answer: np.ndarray) -> list[float]:
    return [float(np.square(each).mean(0).max() ** 0.5) for each in np.array_split(answer, 3)]


def dies_out(answer: np.ndarray, size: float, is_slowed: bool) -> bool:
    """Judge the answer [T, A] to a kick of this size: by its poles if it has few, or its decay.

    A loop that `is_slowed` by a low gain may outlast its episode, so it need not decay.
    """
    (early, middle, late), tail = _thirds(answer), answer[len(answer) // 4 :]
    if late > 2 * size:
        return False
    if late < max(ROUNDING, min(0.01 * early, 2 * middle)):
        return True
    is_fading = late < max(0.2 * middle, min(0.1 * early, 0.5 * middle))
    modes = None if is_fading else Modes.of(tail, ROUNDING, 1e-3)
    if modes is None or len(modes.poles) > FEW_POLES:  # More only mimic a loop that varies.
        return late < 0.5 * early or (is_slowed and late < 1.5 * middle)
    # An integrator may keep a trace of the kick, but an oscillation has to shrink.
    most = np.where(abs(np.angle(modes.telling)) * len(tail) < 0.1, 1.01, 0.99)
    return bool((abs(modes.telling) < most ** (1 / len(tail))).all())
