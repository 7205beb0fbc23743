"""Networks, gradients and Adam in float64 NumPy, sharing no code with the package."""

import numpy as np


def doubled(tree):
    if isinstance(tree, dict):
        return {name: doubled(value) for name, value in tree.items()}
    return np.array(tree, np.float64)


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def features(weights, x, action=None, action_layer=0):
    depth = 0
    while f"hidden{depth}.weight" in weights:
        if action is not None and depth == action_layer:
            x = np.hstack([x, action])
        x = dense(weights, f"hidden{depth}", x)
        if f"norm{depth}.gain" in weights:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            x = x * weights[f"norm{depth}.gain"] + weights[f"norm{depth}.shift"]
        x, depth = np.maximum(x, 0), depth + 1
    return x


def head(weights, name, x, action=None, action_layer=0):
    return dense(weights, name, features(weights, x, action, action_layer))


def leaves(tree):
    if not isinstance(tree, dict):
        return [tree]
    return [leaf for name in sorted(tree) for leaf in leaves(tree[name])]


def move_toward(target, source, tau):
    for slow, fast in zip(leaves(target), leaves(source), strict=True):
        slow += tau * (fast - slow)


def assert_close(actual, expected):
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


class Adam:
    """Changes the weights in place, along a gradient found by central differences."""

    def __init__(self, weights, rate, epsilon, decay=0.0, decoupled=False, max_norm=np.inf):
        self.weights, self.rate, self.epsilon = leaves(weights), rate, epsilon
        self.decay, self.decoupled, self.max_norm = decay, decoupled, max_norm
        self.mean = [np.zeros_like(array) for array in self.weights]
        self.square = [np.zeros_like(array) for array in self.weights]
        self.count = 0

    def minimize(self, loss):
        """Returns the loss before the step."""
        before = loss()
        gradient = [_differences(loss, array) for array in self.weights]
        shrink = min(1, self.max_norm / np.sqrt(sum((part**2).sum() for part in gradient)))
        self.count += 1
        for array, part, mean, square in zip(
            self.weights, gradient, self.mean, self.square, strict=True
        ):
            decay = self.decay * array * (array.ndim == 2)
            part = shrink * part + (0 if self.decoupled else decay)
            mean += 0.1 * (part - mean)
            square += 0.001 * (part**2 - square)
            size = np.sqrt(square / (1 - 0.999**self.count)) + self.epsilon
            step = mean / (1 - 0.9**self.count) / size
            array -= self.rate * (step + (decay if self.decoupled else 0))
        return before


def _differences(loss, array):
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        kept = array[index]
        array[index] = kept + 1e-6
        above = loss()
        array[index] = kept - 1e-6
        gradient[index] = (above - loss()) / 2e-6
        array[index] = kept
    return gradient
