"""The poles of a loop's answer to a kick, and the stability of a loop that has proved linear."""

from typing import NamedTuple

import numpy as np


class Modes(NamedTuple):
    """A series as a sum of exponentials: n steps after its end it is `poles**n @ ends`."""

    poles: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, series: np.ndarray, noise: float, faintest: float) -> "Modes | None":
        """Fit a series [T, N] down to its noise, or to a share of it. None if that needs many."""
        # Uneven lags, so that no period fits them all.
        lags = np.unique((np.linspace(0, 1, 40) ** 1.5 * 0.4 * len(series)).astype(int))
        rows = series[np.arange(len(series) - lags[-1])[:, None] + lags].swapaxes(1, 2)
        before, after = (x.reshape(-1, len(lags)) for x in (rows[:-1], rows[1:]))
        left, sizes, right = np.linalg.svd(before, full_matrices=False)
        rank = int((sizes > max(faintest * sizes[0], noise * len(before) ** 0.5)).sum())
        if rank > 0.8 * len(lags):
            return None
        inward = right[:rank].T / sizes[:rank]
        poles, shapes = np.linalg.eig(left[:, :rank].T @ after @ inward)
        outward = np.linalg.solve(shapes, sizes[:rank] * right[:rank, -1])
        return cls(poles, (rows[-1] @ inward @ shapes * outward).T)

    @property
    def telling(self) -> np.ndarray:
        """The poles, without those that are too faint at the end to be more than a misfit."""
        sizes = abs(self.ends).max(1)
        return np.asarray(self.poles[sizes > 0.02 * sizes.max(initial=0)])


class LinearLoop(NamedTuple):
    """A stable loop's frequency response, which also tells of swings too slow for an episode."""

    speeds: np.ndarray
    """[W] frequencies, in radians a step."""
    responses: np.ndarray
    """[W, A] the eigenvalues of the closed loop, from a kick to the commands."""
    longest: int
    """The longest delay that it can judge."""

    @classmethod
    def of(cls, answers: np.ndarray, noise: float) -> "LinearLoop | None":
        """Take the answers [T, A, A] to a unit kick of each action. None unless they die out."""
        steps, size = len(answers), 2 ** max(12, (16 * len(answers)).bit_length())
        speeds, whole = 2 * np.pi * np.fft.rfftfreq(size), np.fft.rfft(answers, size, 0)
        for kick, tail in enumerate(answers[steps // 2 :].transpose(2, 0, 1)):
            fits = (Modes.of(tail, noise, share) for share in (1e-4, 1e-3, 1e-2))
            modes = next(filter(None, fits), None)
            if modes is None or (abs(modes.telling) ** steps > 0.9).any():
                return None
            # The modes carry the answer on past the episode's end, as a geometric series.
            is_kept = abs(modes.poles) < 1
            onward = modes.poles[is_kept] * np.exp(-1j * speeds)[:, None]
            rest = onward / (1 - onward) @ modes.ends[is_kept]
            whole[..., kick] += np.exp(-1j * speeds * (steps - 1))[:, None] * rest
        return cls(speeds, np.linalg.eigvals(whole), steps)

    def holds(self, gain: float = 1.0, delay: float = 0.0) -> bool:
        """Apply Nyquist's criterion."""
        change = gain * np.exp(-1j * self.speeds * delay) - 1
        turns = np.unwrap(np.angle((1 - change[:, None] * self.responses).prod(1)))
        is_upright = (1 - change[0] * self.responses[0]).real.min() > 0
        return bool(is_upright and abs(turns[-1]) < 0.9 * np.pi)
