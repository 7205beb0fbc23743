"""Tells whether a small upset dies out, from twin episodes that differ in nothing else.

A gain or a delay acts on the twin's distance from the plain episode. So noise, disturbances and
setpoints cancel, and the operating point is wherever the plain episode is at each step.
"""

from dataclasses import dataclass, replace

import numpy as np

from trimtab.envs.simulators.tampered import Actuator
from trimtab.monitor.probing import ROUNDING, Episode, Probe

KICKS = 0.01, 0.2
"""Upsets of one step, in [-1, 1] units. The larger gets past a dead band or a coarse sensor."""
SHORTEST, USUAL, LONGEST_WAIT = 20, 400, 200
"""In steps: the least that can be judged, what a quick loop is given, and the wait for the kick."""
NEAR_BOUND, MOST_POLES, ESCAPE = 0.97, 12, 30


@dataclass(frozen=True)
class Twin:
    probe: Probe
    number: int
    plain: Episode
    start: int
    stop: int
    """The step of the kick, and the end of the time in which it should die out."""
    kick: float
    size: float = 1.0
    """The kick, or the unaltered controller's answer to it if that is larger."""

    @classmethod
    def of(cls, probe: Probe, number: int, plain: Episode, kick: float) -> "Twin | None":
        """Choose when to kick and how long to watch. None if no kick gets an answer in time."""
        first, stop = _longest_unsaturated(plain.commands)
        if stop - first < SHORTEST:
            return None
        # A late kick meets a plant that has arrived, but a slow loop needs the whole episode.
        for start in first + min(2 * (stop - first) // 5, LONGEST_WAIT), first:
            twin = cls(probe, number, plain, start, stop, kick)
            if (answer := twin._answer(1, 0)) is None:
                lasts = stop
            elif (peaks := abs(answer).max(0)).max() > 10 * ROUNDING:
                energy = np.square(answer / np.maximum(peaks, 0.01 * peaks.max())).cumsum(0)
                lasts = int((energy < 0.95 * energy[-1]).sum(0).max())
            else:
                continue
            if 5 * lasts < stop - start or start == first:
                size = kick if answer is None else max(kick, float(abs(answer[:USUAL]).max()))
                return replace(twin, stop=min(stop, start + max(USUAL, 15 * lasts)), size=size)
        return None

    def holds(self, gain: float = 1.0, delay: float = 0.0) -> bool:
        answer = self._answer(gain, delay)
        return answer is not None and dies_out(answer[int(delay) :], self.size)

    def _answer(self, gain: float, delay: float) -> np.ndarray | None:
        """Return the change in the commands [T, A] after the kick. None if the plant was lost."""
        plain = self.plain.commands
        # Unequal shares, so that neither the sum of two inputs nor their difference is left out.
        shares = np.where(plain[self.start] > 0, -1, 1) / (1 + np.arange(plain.shape[1]) % 3 / 1.3)
        actuator = Actuator(plain, gain, delay, {self.start: self.kick * shares})

        def escapes(step: int, command: np.ndarray) -> bool:
            return not step % 8 and abs(command - plain[step]).max() > ESCAPE * self.size

        twin = self.probe.play(self.number, self.stop, actuator=actuator, is_over=escapes)
        # If the plain episode ends at a goal, the twin may get there a little sooner.
        is_due = self.plain.terminated and len(twin.commands) > 0.9 * len(plain)
        if len(twin.commands) < self.stop and not (is_due and twin.terminated):
            return None
        return np.asarray(twin.commands - plain[: len(twin.commands)])[self.start :]


def _longest_unsaturated(commands: np.ndarray) -> tuple[int, int]:
    """Find the longest time in which the loop is closed, or take all if that is only a little."""
    is_bound = abs(commands) > NEAR_BOUND
    is_open = is_bound[:, is_bound.mean(0) < 0.5].any(1) | is_bound.all(1)
    edges = np.r_[-1, np.flatnonzero(is_open), len(commands)]
    place = np.diff(edges).argmax()
    first, stop = int(edges[place]) + 1, int(edges[place + 1])
    return (first, stop) if stop - first >= min(len(commands) / 3, USUAL) else (0, len(commands))


def dies_out(answer: np.ndarray, size: float) -> bool:
    """Judge the answer [T, A] to a kick of this size: by its poles if it has few, or its decay."""
    early, middle, late = (np.sqrt(np.square(x).mean(0).max()) for x in np.array_split(answer, 3))
    if late > 2 * size:
        return False
    if late < max(ROUNDING, 0.01 * early) and late < max(ROUNDING, 2 * middle):
        return True
    if late < 0.2 * middle:
        return bool(late < 0.5 * early)
    tail = answer[len(answer) // 4 :]
    if (poles := _poles(tail)) is None:
        return bool(late < 0.5 * early)
    # An integrator may keep a trace of the kick, but an oscillation has to shrink.
    most = np.where(abs(np.angle(poles)) * len(tail) < 0.1, 1.01, 0.99)
    return bool((abs(poles) < most ** (1 / len(tail))).all())


def _poles(series: np.ndarray) -> np.ndarray | None:
    """Return the poles of a sum [T, A] of a few exponentials, or None if it is no such sum."""
    # Uneven lags, so that no period fits them all.
    lags = np.unique((np.linspace(0, 1, 40) ** 1.5 * 0.4 * len(series)).astype(int))
    rows = series[np.arange(len(series) - lags[-1])[:, None] + lags].swapaxes(1, 2)
    before, after = (x.reshape(-1, len(lags)) for x in (rows[:-1], rows[1:]))
    left, sizes, right = np.linalg.svd(before, full_matrices=False)
    rank = int((sizes > max(1e-3 * sizes[0], ROUNDING * len(before) ** 0.5)).sum())
    if not 0 < rank <= min(MOST_POLES, len(lags) - 2):
        return None
    poles, modes = np.linalg.eig(left[:, :rank].T @ after @ right[:rank].T / sizes[:rank])
    # A mode that is too faint at the end is an artifact of the fit.
    weights = abs(rows[-1] @ right[:rank].T / sizes[:rank] @ modes).max(0)
    weights *= np.linalg.norm(np.linalg.pinv(modes) * sizes[:rank], axis=1)
    return np.asarray(poles[weights > 0.02 * weights.max()])
