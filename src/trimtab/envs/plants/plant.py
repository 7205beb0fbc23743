"""The `plant.*` settings (inputs, outputs, step, reward), and the environment built from them."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from trimtab.core.errors import UsageError, did_you_mean
from trimtab.core.fields import Needs, setting
from trimtab.envs.plants.fmu import Fmu
from trimtab.envs.plants.formula import Formula
from trimtab.envs.plants.runaway import LARGEST_REWARD, Growth, last_reward
from trimtab.envs.plants.system import System, is_system
from trimtab.envs.randomizing import Argument, arguments_of, draw, read_ranges
from trimtab.spaces.observations import show

STEPS, JUMPS = 200, 3
"""The default length of an episode, and how often a varied signal jumps in one on average."""

Model = Fmu | System
"""Both have the same attributes and methods, which `Fmu` explains."""
Bounds = tuple[tuple[float, ...] | None, tuple[float, ...] | None]
"""`action_low` and `action_high`."""


@dataclass(frozen=True)
class Plant:
    needs = Needs.SIMULATOR

    reward: str | None = setting(
        None,
        "For an FMU or a python-control system: a formula, as in '-(T - target)^2'.",
        is_switch=True,
        defines_task=True,
    )
    inputs: tuple[str, ...] = setting(
        (), "Those that the policy sets; if none, all that do not vary.", defines_task=True
    )
    outputs: tuple[str, ...] = setting(
        (), "The variables that it sees; if none, all outputs.", defines_task=True
    )
    step: float | None = setting(
        None, "The time between actions; if none, the model's.", above=0, defines_task=True
    )
    vary: dict[str, Any] = setting(
        {}, "Ranges of setpoints and disturbances, as in target=50,60.", defines_task=True
    )
    start: dict[str, Any] = setting(
        {}, "First values of states, or ranges of them.", defines_task=True
    )
    ends: str | None = setting(
        None, "A formula that terminates an episode, as in 'level > 2'.", defines_task=True
    )
    success: str | None = setting(
        None, "A formula that is true where an episode has met its goal.", defines_task=True
    )
    noise: dict[str, Any] = setting(
        {}, "Standard deviations of sensor noise, as in level=0.01.", defines_task=True
    )

    def arguments(self, given: Any) -> dict[str, Argument]:
        """Return the arguments that `env_kwargs` can set in an FMU, a system or its factory."""
        if callable(given) and not is_system(given):
            return arguments_of(given)
        with closing(self._model(given, {})) as model:
            return model.arguments

    def make(
        self, given: Any, steps: int | None, watched: str, bounds: Bounds = (None, None), /,
        **arguments: Any,
    ) -> Any:  # fmt: skip
        """Wrap an FMU's path, a system or its factory. Variables named in `watched` go to info."""
        arguments.pop("render_mode", None)
        env = PlantEnv(self, self._model(given, arguments), steps, watched, bounds)
        return TimeLimit(env, env.max_episode_steps)

    def _model(self, given: Any, arguments: dict[str, Any]) -> Model:
        if isinstance(given, str):
            return Fmu(given, arguments)
        if is_system(given):
            return System(given, arguments, self.step)
        if callable(given) and is_system(given := given(**arguments)):
            return System(given, {}, self.step)
        raise UsageError(f"plant.reward is for an FMU or a system, got {show(given)}.")


class PlantEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    def __init__(
        self, plant: Plant, model: Model, steps: int | None, watched: str, bounds: Bounds
    ) -> None:
        if plant.reward is None:
            raise UsageError(
                "Say what to aim for, as in --plant.reward '-(y - target)^2' --plant.vary "
                f"target=0,1. The plant's inputs are {', '.join(model.inputs)}, and its outputs "
                f"{', '.join(model.outputs)}."
            )
        if not (step := plant.step or model.step):
            raise UsageError("The plant states no time between actions. Give plant.step.")
        self._model, self._step = model, step
        whole = [name for name, each in model.arguments.items() if each.is_whole]
        self._vary = read_ranges("plant.vary", plant.vary, whole)
        spans = {k: v if isinstance(v, list) else [v, v] for k, v in plant.start.items()}
        self._start = read_ranges("plant.start", spans, whole)
        setpoints = [name for name in self._vary if name not in model.variables]
        _require("plant.vary", self._vary.keys() - setpoints, model.inputs, "input")
        free = [name for name in model.inputs if name not in self._vary]
        self._inputs = list(plant.inputs or _usual(model, free))
        _require("plant.inputs", self._inputs, free, "free input")
        known = [*model.variables, *setpoints]
        outputs = plant.outputs or _usual(model, model.outputs)
        self._observed = list(dict.fromkeys([*outputs, *setpoints]))
        _require("plant.outputs", self._observed, known, "variable")
        if not (self._inputs and self._observed):
            raise UsageError("The plant needs an input for the policy to set, and an output.")
        self._reward = Formula("plant.reward", plant.reward, known)
        self._ends, self._success = (
            None if text is None else Formula(f"plant.{name}", text, known)
            for name, text in [("ends", plant.ends), ("success", plant.success)]
        )
        formulas = filter(None, [self._reward, self._ends, self._success])
        in_formulas = [name for formula in formulas for name in formula.names]
        for name in set(setpoints) - set(in_formulas):
            hint = did_you_mean(name, model.inputs)
            raise UsageError(f"plant.vary has {name}, which is no input nor in the reward.{hint}")
        self._noise = _read_noise(plant.noise, self._observed)
        named = {*self._observed, *in_formulas}
        self._read = [name for name in model.variables if name in named or name in watched]
        self.max_episode_steps = steps or round((model.duration or 0) / step) or STEPS
        low, high = np.array([model.inputs[name] for name in self._inputs], float).T
        self.action_space = Box(low, high, dtype=np.float64)
        self.observation_space = Box(-np.inf, np.inf, (len(self._observed),), np.float64)
        ranges = dict.fromkeys(model.inputs, (0.0, 0.0)) | self._start | self._vary
        self._largest = {name: max(map(abs, ends)) for name, ends in ranges.items()}
        self._largest |= zip(self._inputs, _largest(bounds, len(self._inputs)), strict=True)
        self.metadata = {
            f"{kind}_names": [f"{n} ({model.units[n]})" if n in model.units else n for n in names]
            for kind, names in (("observation", self._observed), ("action", self._inputs))
        }
        noisy = {n: name for n, name in enumerate(self._observed) if self._noise[n]}
        self.metadata |= {"dt": step, "true_values": noisy}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        # Noise has its own generator, so that it changes no setpoint or disturbance.
        self._sensors = self.np_random.spawn(1)[0]
        self._elapsed, self._varied = 0, draw(self._vary, self.np_random)
        first = draw(self._start, self.np_random) | self._disturbances()
        self._model.start(first, self.max_episode_steps * self._step)
        values = self._values()
        self._growth = Growth({k: values[k] for k in self._observed}, self.max_episode_steps)
        return self._observation(values), {}

    def step(self, action: np.ndarray) -> Any:
        self._model.set(dict(zip(self._inputs, action.tolist(), strict=True)))
        self._elapsed += 1
        times = (self._elapsed - 1) * self._step, self._elapsed * self._step
        terminated = self._model.advance(*times)
        # Compute the reward before a setpoint jumps, since the action was chosen for the old one.
        info = self._values()
        info |= (overflows := self._growth.overflows(info, self._elapsed))
        reward = self._reward(info)
        terminated = terminated or bool(self._ends and self._ends.holds(info))
        info |= {"is_success": self._success.holds(info)} if self._success else {}
        # A growing state is no failure if it earns rewards, or if the user has set `plant.ends`.
        is_lost = reward < 0 and not self._ends and self._model.is_lost(self._largest)
        if overflows or is_lost or abs(reward) > LARGEST_REWARD:
            reward, terminated = last_reward(reward, self.max_episode_steps - self._elapsed), True
        if self._vary and not terminated:
            chances = self.np_random.random(len(self._vary)) * self.max_episode_steps
            jumping = dict(compress(self._vary.items(), chances < JUMPS))
            self._varied |= draw(jumping, self.np_random)
            self._model.set(self._disturbances() if jumping else {})
        return self._observation(info | self._varied), reward, terminated, False, info

    def close(self) -> None:
        self._model.close()

    def _disturbances(self) -> dict[str, float]:
        return {name: value for name, value in self._varied.items() if name in self._model.inputs}

    def _values(self) -> dict[str, float]:
        return dict(zip(self._read, self._model.read(self._read), strict=True)) | self._varied

    def _observation(self, values: Mapping[str, float]) -> np.ndarray:
        true = np.array([values[name] for name in self._observed], float)
        return self._sensors.normal(true, self._noise) if self._noise.any() else true


def _usual(model: Model, names: list[str]) -> list[str]:
    """Pick the default variables: leave out elements of arrays, unless there is nothing else."""
    return [name for name in names if name not in model.arrays] or names


def _read_noise(given: Mapping[str, Any], observed: list[str]) -> np.ndarray:
    _require("plant.noise", given, observed, "observed variable")
    for name, size in given.items():
        if type(size) not in (int, float) or not 0 <= size < math.inf:
            raise UsageError(
                f"plant.noise needs a standard deviation for {name}, as in {name}=0.1, "
                f"got {size!r}."
            )
    return np.array([given.get(name, 0) for name in observed], float)


def _largest(bounds: Bounds, count: int) -> list[float]:
    """Return each action's largest magnitude, or inf if the bounds are missing or malformed."""
    if not all(ends and len(ends) in (1, count) for ends in bounds):
        return [math.inf] * count
    return list(np.max([np.broadcast_to(np.abs(ends or ()), count) for ends in bounds], 0))


def _require(setting: str, names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{setting} has {name}, which is no {kind}.{did_you_mean(name, known)}"
            )
