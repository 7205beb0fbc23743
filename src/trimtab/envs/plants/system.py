"""Simulates a python-control system: linear or nonlinear, in continuous or discrete time."""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError, did_you_mean, require_extra
from trimtab.envs.randomizing import Argument
from trimtab.spaces.observations import LARGEST

RELATIVE, ABSOLUTE, MOST_STEPS = 1e-6, 1.49012e-8, 200_000
"""LSODA's tolerances for a state of size 1 or more, and its most steps between two actions."""
FAINT, FAINT_STEPS = 1e-9, 5_000
"""A state below FAINT times the largest may be rounding noise, so the solver gets fewer steps."""
PAST_HOLDING, PAST_START = 2, 100
"""An unstable mode has run away at PAST_HOLDING times the size that the inputs can hold back. A
mode that began beyond what they can hold must instead grow to PAST_START times its initial size."""


def is_system(thing: Any) -> bool:
    return any(kind.__name__ == "InputOutputSystem" for kind in type(thing).__mro__)


class System:
    def __init__(self, system: Any, parameters: Mapping[str, Any], step: float | None) -> None:
        control = require_extra("control", "plants", "A python-control system")
        self.arguments = {name: Argument(v) for name, v in getattr(system, "params", {}).items()}
        for name in parameters.keys() - self.arguments.keys():
            hint = did_you_mean(name, self.arguments)
            raise UsageError(f"The system's params have no {name}.{hint}")
        self.step = None if system.dt is True else system.dt or None
        if self.step and step and not math.isclose(self.step, step):
            raise UsageError(f"plant.step must be the system's own, {self.step:g}. Leave it out.")
        self.inputs = dict.fromkeys(system.input_labels, (-math.inf, math.inf))
        self.outputs = list(system.output_labels)
        self._growth, self._modes = np.zeros(0), np.zeros((0, 0))
        if isinstance(system, control.LTI):
            system = _state_space(control, system)
            system = system.sample(step) if step and system.nstates and system.isctime() else system
            poles, modes = np.linalg.eig(system.A.T)
            self._growth, self._modes = abs(poles[abs(poles) > 1]) - 1, modes.T[abs(poles) > 1]
        elif None in (system.ninputs, system.noutputs, system.nstates):
            raise UsageError("Give the system its inputs, outputs and states, by number or name.")
        self._system, self._states = system, list(system.state_labels)
        self._parameters = dict(parameters) or None
        self.variables = list(dict.fromkeys([*self.outputs, *self._states, *self.inputs]))
        self.arrays: set[str] = set()
        self.units: dict[str, str] = {}
        self.duration: float | None = None

    def start(self, values: Mapping[str, float], duration: float) -> None:
        for name in values.keys() - (known := [*self._states, *self.inputs]):
            raise UsageError(f"The system has no state {name}.{did_you_mean(name, known)}")
        self._x = np.array([values.get(name, 0.0) for name in self._states], float)
        self._u, self._time = np.array([values.get(name, 0.0) for name in self.inputs], float), 0.0
        self._first, self._sizes = self._x, abs(self._x)

    def set(self, inputs: Mapping[str, float]) -> None:
        self._u = np.array(list(map(inputs.get, self.inputs, self._u)), float)

    def advance(self, time: float, until: float) -> bool:
        if self._states and self._system.isdtime(strict=True):
            self._x = np.asarray(self._system.dynamics(time, self._x, self._u, self._parameters))
        elif self._states:
            self._x = self._integrate(time, until)
        self._time = until
        return False

    def read(self, names: Sequence[str]) -> list[float]:
        outputs = self._system.output(self._time, self._x, self._u, self._parameters)
        labels = [*self.inputs, *self._states, *self.outputs]
        known = dict(zip(labels, [*self._u, *self._x, *np.ravel(outputs)], strict=True))
        return [float(known[name]) for name in names]

    def is_lost(self, largest: Mapping[str, float]) -> bool:
        """Return whether an unstable mode of a linear system has outgrown what inputs can hold."""
        sizes = np.array([largest[name] for name in self.inputs])
        if not (len(self._growth) and np.isfinite(sizes).all()):
            return False
        held = abs(self._modes @ self._system.B) @ sizes / self._growth
        first, now = abs(self._modes @ self._first), abs(self._modes @ self._x)
        most = np.where(first > held, PAST_START * first, PAST_HOLDING * held)
        return bool((now > most + 1e-6 * abs(self._x).max()).any())  # Allow for rounding.

    def close(self) -> None:
        pass

    def _integrate(self, time: float, until: float) -> np.ndarray:
        """Integrate up to `until`, with tolerances that follow each state's peak in the episode.

        So units do not matter. A step is redone if a state is far smaller or if LSODA gives up.
        """
        sizes = self._sizes
        scales = np.where(sizes > 0, np.minimum(sizes, 1), 1)
        while True:
            is_faint = scales.min() < (faint := FAINT * min(sizes.max(), 1))
            x, trouble = self._solve(time, until, scales, FAINT_STEPS if is_faint else MOST_STEPS)
            if trouble and scales.min() < 1:
                least = faint if is_faint else 1
                self._sizes, scales = np.maximum(self._sizes, least), np.maximum(scales, least)
                continue
            if trouble:
                raise ArithmeticError(
                    f"the system cannot be integrated from t = {time:g}: {trouble} If it runs "
                    "away there, give plant.ends. If its slope jumps, smooth that, as with tanh."
                )
            sizes = np.fmax(self._sizes, abs(x))
            if not (is_smaller := (sizes > 1e-100) & (sizes < scales / 100)).any():
                self._sizes = np.where(sizes > 1e-100, sizes, 0)
                return x
            scales = np.where(is_smaller, sizes, scales)

    def _solve(
        self, time: float, until: float, scales: np.ndarray, most: int
    ) -> tuple[np.ndarray, str]:
        """Return the next state, and the solver's error message or an empty string."""
        from scipy.integrate import ODEintWarning, odeint

        options = {"rtol": RELATIVE, "atol": ABSOLUTE * scales, "mxstep": most}
        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            states, how = odeint(
                self._system.dynamics, self._x, [time, until], (self._u, self._parameters),
                tfirst=True, full_output=True, **options,
            )  # fmt: skip
        if "successful" in how["message"]:
            return states[1], ""
        # If the solution blew up within the step, the solver stopped at a huge slope. Extrapolate.
        slope = self._system.dynamics(how["tcur"][0], states[1], self._u, self._parameters)
        beyond = np.clip(states[1] + (until - time) * slope, -(LARGEST**2), LARGEST**2)
        return beyond, "" if (abs(beyond) > LARGEST).any() else how["message"]


def _state_space(control: Any, system: Any) -> Any:
    try:
        return control.ss(system)
    except control.ControlMIMONotImplemented:
        pass
    # Without Slycot, each entry of a matrix of transfer functions gets states of its own.
    rows, columns = range(system.noutputs), range(system.ninputs)
    entries = [control.ss(system[row, column]) for row in rows for column in columns]
    poles = [each.poles() for each in entries]
    unstable = [p[abs(p) > 1.00001] if system.isdtime(True) else p[p.real > 1e-9] for p in poles]
    if any(np.isclose(a[:, None], b, 1e-3, 0).any() for a, b in combinations(unstable, 2)):
        raise UsageError(  # No input could stabilize both copies of that pole.
            "The entries of this transfer function share an unstable pole. Give the system in "
            "state space, or install Slycot to convert it: pip install slycot"
        )
    joined = control.append(*entries)
    spread = np.tile(np.eye(len(columns)), (len(rows), 1))
    summed = np.repeat(np.eye(len(rows)), len(columns), 1)
    matrices = joined.A, joined.B @ spread, summed @ joined.C, summed @ joined.D @ spread
    return control.ss(*matrices, system.dt)
