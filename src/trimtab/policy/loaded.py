"""A trained policy: layers, weights and the interface, with no code."""

import copy
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from operator import is_, itemgetter
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, TrimtabError, UsageError
from trimtab.core.protocols import Layer, forward
from trimtab.core.trees import assign, mapped
from trimtab.core.types import Array, namespace
from trimtab.nets.chooser import Chooser
from trimtab.nets.distributions import LOG_STD_RANGE, Gaussian, Squashed
from trimtab.nets.focus import Focus
from trimtab.nets.hybrid import Choose, Hybrid
from trimtab.nets.kernels.routine import NEVER, Routine, is_traceable
from trimtab.nets.layers import Dense, Standardize
from trimtab.nets.vision import Vision
from trimtab.policy.baseline import Baseline, flat_action
from trimtab.policy.chain import Chain
from trimtab.policy.ranges import TrainedRanges
from trimtab.policy.stages.integral import Integral
from trimtab.policy.stages.screen import BELIEVED_AT, Screen, with_stand_ins
from trimtab.spaces.actions import one_of
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import State

NAN_ACTION = "The policy's action is NaN, and was not sent."


class Policy:
    """Maps a raw observation to an action in the environment's own units, shape and dtype."""

    def __init__(
        self,
        interface: Interface,
        layers: Sequence[Layer],
        weights: dict[str, np.ndarray],
        about: dict[str, Any],
        chooser: Chooser | None = None,
    ) -> None:
        self.interface = interface
        self.layers = tuple(layers)
        perceiving = sum(isinstance(layer, Vision | Standardize) for layer in layers)
        self.preprocessor, self.actor = self.layers[:perceiving], self.layers[perceiving:]
        self.focus = next((layer for layer in self.actor[-1:] if isinstance(layer, Focus)), None)
        self.weights = weights
        self.chooser = chooser
        self.is_traceable = is_traceable(self.layers, chooser)
        self.about = about
        """The algorithm, the step and, if it was evaluated there, the return."""
        self.ranges = TrainedRanges(interface, weights, about)
        integral = None if chooser else Integral.of(about, self.ranges, interface.bounds)
        self.chain = Chain(interface, self.ranges, integral, hands_over=True, weights=weights)
        self._own_arrays(self.chain.start_with_flags(1))
        self._baseline: Baseline | None = None
        self._far = [field for field in interface.fields if field.origin]
        self._warned_of: set[str] = set()
        self._streak = 0
        """The steps in a row that have had a rejected reading."""

    @property
    def outside(self) -> int:
        """0, or 1 + the index of the last call's first input that was unusual or near a limit."""
        return self._flag("outside")

    @property
    def rejected(self) -> int:
        """0, or 1 + the index of the last call's first input that was kept out of the state."""
        return self._flag("rejected")

    @property
    def action_repeat(self) -> int:
        """How many steps of the environment each action is meant to be held for."""
        return self.interface.action_repeat

    @property
    def is_residual(self) -> bool:
        return self.interface.takes_baseline

    @property
    def has_state(self) -> bool:
        """Whether an action depends on earlier observations."""
        return self.chain.has_state

    def without_handover(self) -> "Policy":
        """Return a copy that cannot `track`, and so has no state unless it `has_state`."""
        other = copy.copy(self)
        other.chain = replace(self.chain, hands_over=False)
        other._own_arrays(other.chain.start_with_flags(1))
        return other

    def correcting(self, baseline: Any) -> "Policy":
        """Give a residual policy the controller that it was trained on."""
        if not self.is_residual:
            raise UsageError("baseline applies only to a policy that was trained with residual.")
        self._baseline = Baseline(baseline, self.interface.bounds)
        return self

    def __call__(
        self, observation: Any, *, baseline_action: Any = None, action_mask: Any = None
    ) -> Any:
        """Return the noise-free action. `baseline_action` saves a residual asking its baseline.

        `action_mask` is needed if the task has a mask that is not in its observation.
        """
        return self._act(observation, baseline_action, action_mask, None)

    def sample(
        self, observation: Any, rng: np.random.Generator | None = None, *, action_mask: Any = None
    ) -> Any:
        """Draw an action from the distribution of SAC's or PPO's policy."""
        if not {"log_std", "log_std.weight"} & self.weights.keys():
            raise UsageError(
                f"A policy of {self.about['algorithm']} has no distribution to sample."
            )
        return self._act(observation, None, action_mask, np.random.default_rng(rng))

    def step(
        self, state: State, reading: Array, rng: np.random.Generator | None = None
    ) -> tuple[Array, State]:
        """Map a state and a reading to what the interface decodes, and to the next state.

        This pure function is the whole policy, and the exports are traced from it.
        """
        observation, state = self.chain.observe(state, reading)
        action, state = self.chain.decide(state, self.unit_actions(observation, rng))
        return action, self.chain.track(state, action)

    def track(
        self, observation: Any, action: Any, *, baseline_action: Any = None, action_mask: Any = None
    ) -> None:
        """Keep up while another controller is in charge, and applies this action.

        Call it in place of the policy, or right after it if its action was not the one applied.
        The next action then starts from this one.
        """
        bounds = self.interface.bounds
        applied = bounds.encode(flat_action(action, bounds, "track() needs an action of"))
        reading = self._read(observation, baseline_action, action_mask, may_repeat=True)
        with self._lock:
            assign(self._state, self.chain.overridden(self._state, reading[None], applied[None]))

    def _read(
        self, observation: Any, baseline_action: Any, mask: Any, may_repeat: bool = False
    ) -> np.ndarray:
        try:
            reading = self.interface.encode(observation, mask=mask)
            self.interface.require_options(reading)
            for field in self._far:
                if getattr(field.find(observation), "dtype", None) == np.float32:
                    raise UsageError(
                        f"{field.name} should be float64, as float32 rounds its signal away"
                    )
        except TrimtabError as error:
            raise UsageError(f"This policy cannot take the observation: {error}.") from None
        if self.is_residual or baseline_action is not None:
            is_again = may_repeat and self._flag("started") and not self._flag("tracking")
            if is_again and np.array_equal(reading, self._reading[0, : len(reading)]):
                return np.array(self._reading[0])  # The baseline must not take this step twice.
            theirs = self._baseline_action(observation, reading, baseline_action)
            reading = np.concatenate([reading, theirs])
        return reading

    def _act(
        self, observation: Any, baseline_action: Any, mask: Any, rng: np.random.Generator | None
    ) -> Any:
        reading = self._read(observation, baseline_action, mask)
        with self._lock:
            if not all(map(is_, self._bound, self.weights.values())):
                self._bind()
            self._reading[0] = reading
            if rng:
                action, is_nan = self._stepped(0, self._state, self._reading, rng)
            else:
                action, is_nan = self._stepping()
            action, is_nan = one_of(action, 0), bool(is_nan)
        if is_nan:
            raise RunError(NAN_ACTION)
        if self.outside:
            self._warn_of_new_values(reading)
        if self.rejected and "rejected" not in self._warned_of:
            self._warned_of.add("rejected")
            warnings.warn(
                f"{self.ranges.inputs[self.rejected - 1].name} is impossibly far from its range in "
                "training, so the policy ignores it. policy.rejected tells of each such step.",
                stacklevel=3,
            )
        return action

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_lock", "_stepping")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._own_arrays(mapped(np.copy, self._state))

    def _own_arrays(self, state: State) -> None:
        """Set up the arrays that a step writes in place, which no copy of the policy may share."""
        self._state, self._lock = state, threading.Lock()
        self._reading = np.zeros((1, self.interface.reading_size), np.float32)
        self._bind()

    def _bind(self) -> None:
        """Make the routine for a step. It sees writes into the weights, but not new arrays."""
        self._bound, after = list(self.weights.values()), 0 if self.is_traceable else NEVER
        self._stepping = Routine(self._stepped, self._state, self._reading, after=after)

    def _stepped(
        self, _: int, state: State, reading: Array, rng: np.random.Generator | None = None
    ) -> tuple[Any, Array]:
        """Take a step in place. Return the decoded action [1, ...], and whether it is NaN."""
        action, changed = self.step(state, reading, rng)
        is_nan = np.isnan(action).any()
        assign(state, {name: np.where(is_nan, state[name], changed[name]) for name in state})
        return self.interface.bounds.decode(action), is_nan

    def _flag(self, name: str) -> int:
        return int(self._state[name].item()) if name in self._state else 0

    def _baseline_action(self, observation: Any, frame: np.ndarray, given: Any) -> np.ndarray:
        if not self.is_residual:
            raise UsageError("baseline_action applies only to a policy trained with residual.")
        if given is not None:
            return self.interface.bounds.encode(flat_action(given, self.interface.bounds))
        if self._baseline is None:
            raise UsageError(
                "This policy corrects your controller, and a file holds no code. "
                "Pass the controller: load_policy(path, baseline=PID())"
            )
        if isinstance(screen := self.chain.stages[0], Screen):
            state = mapped(itemgetter(0), self._state)
            kept, flags = screen.observe(state, frame[: screen.signals])
            self._streak = (self._streak + 1) * bool(flags["rejected"][0])
            if 0 < self._streak < BELIEVED_AT:  # It may be a new setpoint, which a PID can follow.
                observation = with_stand_ins(self.interface, observation, kept)
        return self._baseline(observation)

    def batch(self, observations: Any, *, action_mask: Any = None) -> Any:
        """Return N actions at once. Each array that is passed has a first axis of N."""
        interface = self.interface
        if self.has_state:
            raise UsageError("This policy remembers earlier steps, so call it once for each.")
        try:
            frames = interface.encode_many(observations, action_mask)
            interface.require_options(frames)
        except TrimtabError as error:
            raise UsageError(f"This policy cannot take the observations: {error}.") from None
        self._warn_of_new_values(frames)
        return interface.bounds.decode(self.unit_actions(frames))

    def _warn_of_new_values(self, frames: np.ndarray) -> None:
        if "moved" not in self._warned_of and (moved := self.ranges.first_moved(frames)):
            self._warned_of.add("moved")
            warnings.warn(
                f"{moved.name} was always {moved.constant} in training, and has another value "
                "now. The policy has not learned to respond to it.",
                stacklevel=4 if frames.ndim == 1 else 3,
            )

    def reset(self) -> None:
        """Forget the past, and reset any baseline. Call it when an episode starts."""
        assign(self._state, self.chain.start_with_flags(1))
        self._streak = 0
        if self._baseline:
            self._baseline.reset()

    def unit_actions(self, stacked: Array, rng: np.random.Generator | None = None) -> Array:
        """Map flat, stacked observations [..., D] to what the interface decodes into actions."""
        seen = forward(self.preprocessor, self.weights, stacked)
        mask, last = self.interface.mask_in(stacked), self.actor[-1]
        if rng is not None:
            actions = self._drawn(seen, rng, mask)
        elif isinstance(last, Choose):
            actions = last(self.weights, forward(self.actor[:-1], self.weights, seen), mask)
        else:
            actions = forward(self.actor, self.weights, seen)
        if isinstance(actions, np.ndarray) and np.count_nonzero(np.isnan(actions)):
            raise RunError(NAN_ACTION)
        if self.chooser is not None:
            seen, stacked, point = (x.reshape((-1, x.shape[-1])) for x in (seen, stacked, actions))
            sent = self.chooser(self.weights, seen, stacked, point)[1]
            if namespace(point) is np:  # A routine cannot raise, so its caller has to see the NaN.
                sent = np.where(np.isnan(point).any(-1, keepdims=True), np.nan, sent)
            actions = sent.reshape((*actions.shape[:-1], -1))
        return actions

    def _drawn(self, seen: np.ndarray, rng: np.random.Generator, mask: Array) -> Array:
        """Draw an action [1, A]. The last Dense gives the mean, before a tanh or `Choose`."""
        layers, weights = self.actor, self.weights
        head = max(place for place, layer in enumerate(layers) if isinstance(layer, Dense))
        features, last = forward(layers[:head], weights, seen), layers[-1]
        outputs, log_std = layers[head](weights, features), weights.get("log_std")
        if log_std is None:
            log_std = features @ weights["log_std.weight"] + weights["log_std.bias"]
            log_std = log_std.clip(*LOG_STD_RANGE)
        if isinstance(last, Choose):
            noise = np.append(rng.normal(size=last.numbers), rng.gumbel(size=last.groups.size))
            return Hybrid(last, outputs, log_std, mask).sample(noise[None])
        gaussian, noise = Gaussian(outputs, log_std), rng.normal(size=outputs.shape)
        drawn = (gaussian if last is layers[head] else Squashed(gaussian)).sample(noise)
        return self.focus(weights, drawn) if self.focus else drawn

    def act_in(self, theirs: Interface, stacked: np.ndarray) -> np.ndarray:
        """Return `unit_actions` for simulators, whose observations may have privileged parts."""
        return self.unit_actions(theirs.layout.public(stacked))
