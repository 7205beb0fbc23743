"""A system of python-control: linear or not, in continuous or discrete time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError, did_you_mean, require_extra


def is_system(thing: Any) -> bool:
    return any(kind.__name__ == "InputOutputSystem" for kind in type(thing).__mro__)


class System:
    def __init__(self, system: Any, parameters: Mapping[str, Any], step: float | None) -> None:
        control = require_extra("control", "plants", "A python-control system")
        for name in parameters.keys() - (known := getattr(system, "params", {})).keys():
            raise UsageError(f"The system's params have no {name}.{did_you_mean(name, known)}")
        self.step = None if system.dt is True else system.dt or None
        if self.step and step and not math.isclose(self.step, step):
            raise UsageError(f"plant.step must be the system's own, {self.step:g}. Leave it out.")
        self.inputs = dict.fromkeys(system.input_labels, (-math.inf, math.inf))
        self.outputs = list(system.output_labels)
        self._is_linear = isinstance(system, control.LTI)
        if self._is_linear:
            system = control.ss(system)
            system = system.sample(step) if step and system.isctime() else system
        self._system, self._states = system, list(system.state_labels)
        self._parameters = dict(parameters) or None
        self.variables = list(dict.fromkeys([*self.outputs, *self._states, *self.inputs]))
        self.units: dict[str, str] = {}
        self.duration: float | None = None

    def start(self, values: Mapping[str, float]) -> None:
        for name in values.keys() - (known := [*self._states, *self.inputs]):
            raise UsageError(f"The system has no state {name}.{did_you_mean(name, known)}")
        self._x = np.array([values.get(name, 0.0) for name in self._states], float)
        self._u, self._time = np.array([values.get(name, 0.0) for name in self.inputs], float), 0.0

    def set(self, inputs: Mapping[str, float]) -> None:
        self._u = np.array(list(map(inputs.get, self.inputs, self._u)), float)

    def advance(self, time: float, step: float) -> None:
        from scipy.integrate import odeint

        system, given = self._system, (self._u, self._parameters)
        if system.isdtime(strict=True):
            self._x = np.asarray(system.dynamics(time, self._x, *given), float)
        else:
            options = {"tfirst": True, "rtol": 1e-6, "full_output": True}
            states, how = odeint(system.dynamics, self._x, [time, time + step], given, **options)
            if "successful" not in how["message"]:
                raise ArithmeticError(how["message"])
            self._x = states[1]
        self._time = time + step

    def read(self, names: Sequence[str]) -> list[float]:
        outputs = self._system.output(self._time, self._x, self._u, self._parameters)
        labels = [*self.inputs, *self._states, *self.outputs]
        known = dict(zip(labels, [*self._u, *self._x, *np.ravel(outputs)], strict=True))
        return [float(known[name]) for name in names]

    def close(self) -> None:
        pass
