"""A co-simulation FMU of FMI 2 or 3, through FMPy."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.core.errors import UsageError, did_you_mean, require_extra


class Fmu:
    def __init__(self, path: str, parameters: Mapping[str, Any]) -> None:
        self._fmpy = fmpy = require_extra("fmpy", "plants", "An FMU")
        if not Path(path).is_file():
            raise UsageError(f"There is no file {path}.")
        try:
            self._about = about = fmpy.read_model_description(path, validate=False)
        except Exception as error:
            raise UsageError(f"{path} is no FMU that can be read: {error}") from error
        if about.fmiVersion.startswith("1") or not about.coSimulation:
            raise UsageError(f"Export {path} for co-simulation, with FMI 2 or 3.")
        if fmpy.platform not in (platforms := fmpy.supported_platforms(path)):
            raise UsageError(f"{path} has no binary for {fmpy.platform}, only: {platforms}.")
        self._all = {variable.name: variable for variable in about.modelVariables}
        numbers = [
            each
            for each in about.modelVariables
            if each.type not in ("String", "Binary", "Clock") and not each.dimensions
        ]
        self.variables = [each.name for each in numbers]
        self.inputs = {each.name: _bounds(each) for each in numbers if each.causality == "input"}
        self.outputs = [each.name for each in numbers if each.causality == "output"]
        self.units = {each.name: unit for each in numbers if (unit := _stated(each, "unit"))}
        usual = about.defaultExperiment
        self.step = _number(usual and usual.stepSize)
        stop = _number(usual and usual.stopTime)
        self.duration = stop and stop - (_number(usual.startTime) or 0)
        self._parameters = dict(parameters)
        # With its own copy of the binary, an FMU that keeps its state in globals works too.
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        fmpy.extract(path, self._folder.name)
        self._fmu: Any = None

    def start(self, values: Mapping[str, float]) -> None:
        if self._fmu:
            self._fmu.reset()
        else:
            self._fmu = self._fmpy.instantiate_fmu(self._folder.name, self._about, "CoSimulation")
            # PythonFMU's binary frees its own state twice at exit, unless it has let go of it.
            if let_go := getattr(self._fmu.dll, "finalizePythonInterpreter", None):
                let_go()
        if self._about.fmiVersion.startswith("2"):
            self._fmu.setupExperiment(startTime=0.0)
        self.set({**self._parameters, **values})
        self._fmu.enterInitializationMode()
        self._fmu.exitInitializationMode()

    def set(self, inputs: Mapping[str, Any]) -> None:
        for name, value in inputs.items():
            if (variable := self._all.get(name)) is None or variable.start is None:
                known = [name for name, each in self._all.items() if each.start is not None]
                raise UsageError(f"The FMU has no {name} to set.{did_you_mean(name, known)}")
            is_whole = not variable.type.startswith(("Real", "Float", "String"))
            self._call("set", variable)(
                [variable.valueReference], [round(value) if is_whole else value]
            )

    def advance(self, time: float, step: float) -> None:
        self._fmu.doStep(currentCommunicationPoint=time, communicationStepSize=step)

    def read(self, names: Sequence[str]) -> list[float]:
        variables = (self._all[name] for name in names)
        return [float(self._call("get", each)([each.valueReference])[0]) for each in variables]

    def close(self) -> None:
        if self._fmu:
            self._fmu.freeInstance()
        self._fmu = None
        self._folder.cleanup()

    def _call(self, verb: str, variable: Any) -> Any:
        whole = "Integer" if self._about.fmiVersion.startswith("2") else "Int64"
        return getattr(self._fmu, verb + variable.type.replace("Enumeration", whole))


def _stated(variable: Any, attribute: str) -> Any:
    return getattr(variable, attribute) or getattr(variable.declaredType, attribute, None)


def _number(text: Any) -> float | None:
    return None if text is None else float(text)


def _bounds(variable: Any) -> tuple[float, float]:
    if variable.type == "Boolean":
        return 0, 1
    low, high = (_number(_stated(variable, end)) for end in ("min", "max"))
    return -math.inf if low is None else low, math.inf if high is None else high
