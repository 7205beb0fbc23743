"""The statement of a plant's inputs, outputs, step and reward, and the environment made from it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from trimtab.core.errors import UsageError, did_you_mean
from trimtab.core.fields import Needs, setting
from trimtab.envs.plants.fmu import Fmu
from trimtab.envs.plants.formula import Formula
from trimtab.envs.plants.model import Model
from trimtab.envs.plants.system import System, is_system
from trimtab.envs.randomizing import draw, read_ranges
from trimtab.spaces.observations import show

STEPS, JUMPS = 200, 3
"""In an episode: its steps if nothing else says, and the mean number of a varied signal's jumps."""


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

    def make(self, given: Any, steps: int | None, watched: str, /, **arguments: Any) -> Any:
        """`given` is an FMU's path, a system or its factory. `info` gets what `watched` names."""
        model: Model
        arguments.pop("render_mode", None)
        if isinstance(given, str):
            model = Fmu(given, arguments)
        elif is_system(given):
            model = System(given, arguments, self.step)
        elif callable(given) and is_system(given := given(**arguments)):
            model = System(given, {}, self.step)
        else:
            raise UsageError(f"plant.reward is for an FMU or a system, got {show(given)}.")
        env = PlantEnv(self, model, steps, watched)
        return TimeLimit(env, env.max_episode_steps)


class PlantEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    def __init__(self, plant: Plant, model: Model, steps: int | None, watched: str) -> None:
        if plant.reward is None:
            raise UsageError(
                "Say what to aim for, as in --plant.reward '-(y - target)^2' --plant.vary "
                f"target=0,1. The plant's inputs are {', '.join(model.inputs)}, and its outputs "
                f"{', '.join(model.outputs)}."
            )
        if not (step := plant.step or model.step):
            raise UsageError("The plant states no time between actions. Give plant.step.")
        self._model, self._step = model, step
        self._vary = read_ranges("plant.vary", plant.vary, {})
        spans = {k: v if isinstance(v, list) else [v, v] for k, v in plant.start.items()}
        self._start = read_ranges("plant.start", spans, {})
        setpoints = [name for name in self._vary if name not in model.variables]
        _require("plant.vary", self._vary.keys() - setpoints, model.inputs, "input")
        free = [name for name in model.inputs if name not in self._vary]
        self._inputs = list(plant.inputs or free)
        _require("plant.inputs", self._inputs, free, "free input")
        known = [*model.variables, *setpoints]
        self._observed = list(dict.fromkeys([*(plant.outputs or model.outputs), *setpoints]))
        _require("plant.outputs", self._observed, known, "variable")
        if not (self._inputs and self._observed):
            raise UsageError("The plant needs an input for the policy to set, and an output.")
        self._reward = Formula("plant.reward", plant.reward, known)
        for name in set(setpoints) - set(self._reward.names):
            hint = did_you_mean(name, model.inputs)
            raise UsageError(f"plant.vary has {name}, which is no input nor in the reward.{hint}")
        named = [*self._observed, *self._reward.names]
        self._read = [name for name in model.variables if name in named or name in watched]
        self.max_episode_steps = steps or round((model.duration or 0) / step) or STEPS
        low, high = np.array([model.inputs[name] for name in self._inputs], float).T
        self.action_space = Box(low, high, dtype=np.float64)
        self.observation_space = Box(-np.inf, np.inf, (len(self._observed),), np.float64)
        self.metadata = {
            f"{kind}_names": [f"{n} ({model.units[n]})" if n in model.units else n for n in names]
            for kind, names in (("observation", self._observed), ("action", self._inputs))
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._elapsed, self._varied = 0, draw(self._vary, self.np_random)
        self._model.start(draw(self._start, self.np_random) | self._disturbances())
        return self._observation(), {}

    def step(self, action: np.ndarray) -> Any:
        self._model.set(dict(zip(self._inputs, action.tolist(), strict=True)))
        self._model.advance(self._elapsed * self._step, self._step)
        self._elapsed += 1
        # The reward is for the setpoint that the action was chosen for.
        info = self._values()
        if self._vary:
            chances = self.np_random.random(len(self._vary)) * self.max_episode_steps
            jumping = {
                k: v for (k, v), n in zip(self._vary.items(), chances, strict=True) if n < JUMPS
            }
            self._varied |= draw(jumping, self.np_random)
            self._model.set(self._disturbances() if jumping else {})
        observation = np.array([(info | self._varied)[name] for name in self._observed])
        return observation, self._reward(info), False, False, info

    def close(self) -> None:
        self._model.close()

    def _disturbances(self) -> dict[str, float]:
        return {name: value for name, value in self._varied.items() if name in self._model.inputs}

    def _values(self) -> dict[str, float]:
        return dict(zip(self._read, self._model.read(self._read), strict=True)) | self._varied

    def _observation(self) -> np.ndarray:
        values = self._values()
        return np.array([values[name] for name in self._observed])


def _require(setting: str, names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{setting} has {name}, which is no {kind}.{did_you_mean(name, known)}"
            )
