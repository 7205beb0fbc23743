"""Runs a co-simulation FMU (FMI 2 or 3) through FMPy."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError, did_you_mean, require_extra
from trimtab.envs.randomizing import Argument


class Fmu:
    """`inputs` has each input's bounds, which are infinite where none are stated. `read` accepts
    the `variables`, of which `arrays` are elements of arrays. `env_kwargs` sets `arguments`."""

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
        self._path, self._is_fmi2 = path, about.fmiVersion.startswith("2")
        # Maps each name to its variable and, for an element of an array, its flat index.
        self._all = {each.name: (each, None) for each in about.modelVariables} | {
            f"{each.name}[{','.join(str(n + 1) for n in index)}]": (each, place)
            for each in about.modelVariables
            if each.shape
            for place, index in enumerate(np.ndindex(each.shape))
        }
        numbers = {
            name: each
            for name, (each, place) in self._all.items()
            if each.type not in ("String", "Binary", "Clock")
            and (place is not None or not each.dimensions)
        }
        self.variables = list(numbers)
        self.inputs = {name: _bounds(v) for name, v in numbers.items() if v.causality == "input"}
        self.outputs = [name for name, each in numbers.items() if each.causality == "output"]
        self.arrays = {name for name, each in numbers.items() if each.shape}
        self.units = {name: unit for name, v in numbers.items() if (unit := _stated(v, "unit"))}
        self.arguments = {
            name: Argument(each.start, _is_whole(each))
            for name, (each, _) in self._all.items()
            if each.start is not None
        }
        usual = about.defaultExperiment
        self.step = _number(usual and usual.stepSize)
        self._tolerance = _number(usual and usual.tolerance)
        self._begins = _number(usual and usual.startTime) or 0.0
        stop = _number(usual and usual.stopTime)
        self.duration = None if stop is None else stop - self._begins
        self._parameters = dict(parameters)
        # Each copy extracts its own binary, in case the FMU keeps its state in globals.
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        fmpy.extract(path, self._folder.name)
        self._binary = self._find_binary()
        self._fmu: Any = None
        self._is_running = False

    def start(self, values: Mapping[str, float], duration: float) -> None:
        """Begin an episode with these initial values of states, parameters and inputs."""
        # Many FMUs reset only in part or not at all, so each episode has a new instance.
        self._free()
        self._fmu = fmu = self._instantiate()
        stop = self._begins + max(duration, self.duration or 0)
        experiment = {"tolerance": self._tolerance, "startTime": self._begins, "stopTime": stop}
        if self._is_fmi2:
            fmu.setupExperiment(**experiment)
        self.set({**self._parameters, **values})
        fmu.enterInitializationMode(**{} if self._is_fmi2 else experiment)
        fmu.exitInitializationMode()
        self._is_running = True

    def set(self, inputs: Mapping[str, Any]) -> None:
        for name, value in inputs.items():
            if name not in self.arguments:
                hint = did_you_mean(name, self.arguments)
                raise UsageError(f"The FMU has no {name} to set.{hint}")
            variable, place = self._all[name]
            values = np.ravel(value).tolist() if variable.shape else [value]
            if place is not None:
                values = self._get(variable)
                values[place] = value
            if len(values) != (size := math.prod(variable.shape or ())):
                raise UsageError(f"The FMU's {name} needs {size} numbers, got {len(values)}.")
            values = [_nearest(variable, each) for each in values]
            self._call("set", variable)([variable.valueReference], values)

    def advance(self, time: float, until: float) -> bool:
        """Simulate up to `until`, in episode time. Return whether the model ended the episode."""
        now, fmi2 = self._begins + time, self._fmpy.fmi2
        try:
            result = self._fmu.doStep(now, self._begins + until - now)
        except self._fmpy.fmi1.FMICallException as error:
            is_discarded = self._is_fmi2 and error.status == fmi2.fmi2Discard
            if is_discarded and self._fmu.getBooleanStatus(fmi2.fmi2Terminated):
                return True
            self._is_running = False
            raise
        return not self._is_fmi2 and bool(result[1])

    def read(self, names: Sequence[str]) -> list[float]:
        places = (self._all[name] for name in names)
        return [float(self._get(variable)[place or 0]) for variable, place in places]

    def is_lost(self, largest: Mapping[str, float]) -> bool:
        """Return whether it must run away under inputs up to these sizes. An FMU cannot tell."""
        return False

    def close(self) -> None:
        self._free()
        self._folder.cleanup()

    def _find_binary(self) -> Path:
        fmpy, folder = self._fmpy, Path(self._folder.name, "binaries")
        name = self._about.coSimulation.modelIdentifier + fmpy.sharedLibraryExtension
        for platform in fmpy.platform_tuple, *[fmpy.platform] * self._is_fmi2:
            if (binary := folder / platform / name).is_file():
                return binary
        present = ", ".join(sorted(each.name for each in folder.glob("*"))) or "none"
        raise UsageError(
            f"{self._path} has no binary for {fmpy.platform_tuple}. It has: {present}. "
            "Export it again for this platform."
        )

    def _instantiate(self) -> Any:
        with chdir("."):  # FMPy stays in the binary's folder if that fails to load.
            try:
                fmu = self._fmpy.instantiate_fmu(
                    self._folder.name, self._about, "CoSimulation", library_path=str(self._binary)
                )
            except Exception as error:
                if not isinstance(cause := error.__context__ or error, OSError | AttributeError):
                    raise
                raise UsageError(
                    f"The binary of {self._path} does not load: {cause}. Install the libraries "
                    "that it needs, or export it again for this platform."
                ) from None
        # Unless its interpreter is finalized now, PythonFMU's binary frees its state twice at exit.
        if let_go := getattr(fmu.dll, "finalizePythonInterpreter", None):
            let_go()
        return fmu

    def _free(self) -> None:
        if self._is_running:
            with suppress(self._fmpy.fmi1.FMICallException):  # The results were already read.
                self._fmu.terminate()
        if self._fmu:
            self._fmu.freeInstance()
        self._fmu, self._is_running = None, False

    def _get(self, variable: Any) -> list[Any]:
        size = [math.prod(variable.shape)] if variable.shape else []
        return list(self._call("get", variable)([variable.valueReference], *size))

    def _call(self, verb: str, variable: Any) -> Any:
        whole = "Integer" if self._is_fmi2 else "Int64"
        return getattr(self._fmu, verb + variable.type.replace("Enumeration", whole))


def _stated(variable: Any, attribute: str) -> Any:
    own = getattr(variable, attribute)
    return getattr(variable.declaredType, attribute, None) if own is None else own


def _number(text: Any) -> float | None:
    return None if text is None else float(text)


def _is_whole(variable: Any) -> bool:
    return not variable.type.startswith(("Real", "Float", "String", "Binary"))


def _items(variable: Any) -> list[float]:
    """Return the values of an enumeration, or an empty list for any other type."""
    return [int(item.value) for item in getattr(variable.declaredType, "items", None) or ()]


def _nearest(variable: Any, value: Any) -> Any:
    """Round a value to the nearest one that the variable's type can hold."""
    if items := _items(variable):
        return min(items, key=lambda item: abs(item - value))
    return round(value) if _is_whole(variable) else value


def _bounds(variable: Any) -> tuple[float, float]:
    if variable.type == "Boolean":
        return 0, 1
    low, high = (_number(_stated(variable, end)) for end in ("min", "max"))
    items = _items(variable) or [-math.inf, math.inf]
    return min(items) if low is None else low, max(items) if high is None else high
