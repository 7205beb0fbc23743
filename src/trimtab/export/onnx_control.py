"""The steps of a `Control` in ONNX. A model keeps nothing, so its state goes in and out."""

import numpy as np

from trimtab.export.graph import Graph, precision
from trimtab.spaces.actions import Bounds
from trimtab.spaces.stage import Stage as Control
from trimtab.spaces.observations import LARGEST


class ControlNodes:
    def __init__(self, graph: Graph, control: Control, bounds: Bounds) -> None:
        self._graph, self._control, self._baseline = graph, control, []
        if control.residual:
            _, _, center, radius = bounds.arrays
            given = graph.input("baseline", bounds.dtype, bounds.shape)
            real = precision(bounds)
            flat = graph.cast(graph.reshape(given, -1, bounds.size), real)
            near: np.ndarray = center.astype(real)
            # In two steps, as rounding the center would shift a narrow range far from 0.
            offset = graph.Sub(graph.Sub(flat, near), (center - near).astype(real))
            units = graph.Div(offset, np.where(radius, radius, 1).astype(real))
            self._baseline = [graph.Clip(graph.cast(units, np.float32), -1, 1)]
        state = graph.input("state", np.float32, (control.state_size,))
        self._started = graph.Greater(graph.cut(state, 1, 0, 1), 0)
        self._last = graph.cut(state, 1, 1, 1 + control.actions)
        self._taps = [graph.cut(state, 1, 1 + control.actions, control.state_size)]
        if self._baseline:
            self._last = graph.Where(self._started, self._last, *self._baseline)

    def observe(self, numbers: str) -> str:
        """[batch, F] -> the whole frame."""
        graph, control = self._graph, self._control
        bounded = graph.Clip(numbers, -LARGEST, LARGEST)
        signals = graph.Concat(bounded, self._last, *self._baseline, axis=1)
        if not control.filters:
            return signals
        taps = graph.Where(
            self._started, *self._taps, graph.Tile(signals, [1, len(control.filters)])
        )
        sources = graph.cut(graph.Concat(signals, taps, axis=1), 1, 0, len(control.rates))
        changes = graph.Sub(sources, taps)
        self._taps = [graph.Add(taps, graph.Mul(changes, control.rates))]
        return graph.Concat(signals, changes, axis=1)

    def act(self, output: str) -> str:
        graph, control = self._graph, self._control
        action = graph.Clip(output, -1, 1)
        if self._baseline:
            action = graph.Add(*self._baseline, graph.Mul(action, control.residual))
        if control.rate_limit:
            most = np.array(control.rate_limit, np.float32)
            move = graph.Min(graph.Max(graph.Sub(action, self._last), -most), most)
            action = graph.Where(self._started, graph.Add(self._last, move), action)
        action = graph.Clip(action, -1, 1)
        ones = graph.cast(graph.Or(self._started, np.array(True)), np.float32)
        state = graph.Concat(ones, action, *self._taps * bool(control.filters), axis=1)
        graph.output("next_state", state, np.float32, (control.state_size,))
        return action
