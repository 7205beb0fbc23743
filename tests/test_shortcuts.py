"""The kernels beside those for rows of layers, each against its definition."""

import hashlib
import re
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from test_kernels import in_new_process

import trimtab
from trimtab.core.protocols import rewriting
from trimtab.loops import train_step
from trimtab.loops.packing import Packing
from trimtab.nets.atoms import Atoms
from trimtab.nets.kernels import acting, loading
from trimtab.nets.kernels.calls import allowing
from trimtab.nets.layers import Columns, Standardize
from trimtab.nets.vision import Vision
from trimtab.parts import Activation, Dense, Network, forward, init_layers, soft_update
from trimtab.replay import sum_tree

pytestmark = pytest.mark.skipif(not loading.suit("cpu"), reason="needs AVX2 or NEON")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def arrays(rng):
    shapes = {"large": (210, 333), "small": (3, 5), "vector": (130,), "scalar": ()}
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def adam(rng, **settings):
    network = Network(learning_rate=0.1, rate_schedule="linear", adam_epsilon=0.01, **settings)

    def steps(trainable, gradients):
        for gradient in gradients:
            trainable = network.descend(trainable, gradient, 0.25)
        return trainable

    return steps, network.trainable(arrays(rng)), [arrays(rng) for _ in range(3)]


def projection(rng, atoms):
    points = 20 * normal(rng, 70, atoms.count) ** 3
    points[0], points[1, :2] = atoms.values, (np.inf, -np.inf)
    return atoms.project, np.float32(rng.dirichlet(np.ones(atoms.count), 70)), points


def priorities(rng):
    def both(tree, leaves, values, shares):
        tree = sum_tree.assign(tree, leaves, values)
        return tree, sum_tree.find(tree, shares)

    # Whole numbers, so that no share lies within a rounding error of a leaf's edge.
    leaves, values = rng.integers(0, 1_500, 900, np.int32), np.float32(rng.integers(0, 9, 900))
    tree = sum_tree.filled(1_500, 700)
    total = float(sum_tree.assign(jax.device_put(tree), leaves, values)[0].sum())
    shares = np.float32([0, 1, *(rng.integers(0, total, 200) + 0.5) / total])
    return both, tree, leaves, values, shares


def pictures(rng, batch, picture, channels, strides):
    vision = Vision("v", 3, 0, (picture,), channels, strides, 5)
    weights = {k: v + 0.05 * normal(rng, *v.shape) for k, v in vision.init(rng, 0)[0].items()}

    def loss(weights, image):
        features = vision.features(weights, [image])
        return (features * np.cos(np.arange(features.size)).reshape(features.shape)).sum(), features

    image = rng.integers(0, 256, (batch, *picture[:2], 3 * picture[2]), np.uint8)
    return jax.grad(loss, has_aux=True), weights, image


def packing(rng):
    tree = normal(rng, 2, 3), np.int32(-7), np.zeros((4, 0), "f4"), np.uint32([9]), np.bool_([1, 0])
    each = Packing(tree)
    return lambda tree: each.unpack(each.pack(tree)), tree


CASES = {  # The kernel that it calls, and what gives the function and its arguments.
    "adam": ("adam", adam),
    "clipped, with L2": ("adam", partial(adam, max_grad_norm=100.0, weight_decay=0.3)),
    "AdamW": ("adam", partial(adam, max_grad_norm=1e4, weight_decay=0.3, decoupled_decay=True)),
    "targets": ("soft_update", lambda rng: (soft_update, arrays(rng), arrays(rng), 0.06)),
    "atoms": ("project", partial(projection, atoms=Atoms(63))),
    "even atoms": ("project", partial(projection, atoms=Atoms(11, (-3.0, 50.0)))),
    "priorities": ("assign_leaves", priorities),
    "pictures": (
        "convolve_back",
        partial(pictures, batch=11, picture=(24, 48, 3), channels=16, strides=(2, 2, 2)),
    ),
    "grey pictures": (
        "convolve_back",
        partial(pictures, batch=3, picture=(13, 22, 1), channels=32, strides=(2, 1, 1)),
    ),
    "packing": ("split", packing),
}


def drawn(name, seed=0):
    return CASES[name][1](np.random.default_rng(seed))


def native(function):
    return jax.jit(allowing()(function))


def in_float64(function, *arguments):
    def widened(leaf):
        return np.float64(leaf) if np.asarray(leaf).dtype in (np.float32, np.uint8) else leaf

    with jax.enable_x64(True):
        return jax.device_get(jax.jit(partial(function))(*jax.tree.map(widened, arguments)))


def require_close(got, wanted):
    for ours, exact in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        if exact.dtype.kind == "f":
            np.testing.assert_allclose(ours, exact, atol=2e-5 * abs(exact).max(initial=0), rtol=0)
        else:
            np.testing.assert_array_equal(ours, exact)


def wanted_of(name, function, *arguments):
    return arguments if name == "packing" else in_float64(function, *arguments)


@pytest.mark.parametrize("name", CASES)
def test_each_equals_its_definition(name):
    function, *arguments = drawn(name)
    assert f"trimtab_{CASES[name][0]}" in native(function).lower(*arguments).as_text()
    assert "trimtab_" not in jax.jit(partial(function)).lower(*arguments).as_text()
    require_close(native(function)(*arguments), wanted_of(name, function, *arguments))


@pytest.mark.parametrize("name", ["clipped, with L2", "targets", "atoms", "priorities", "pictures"])
def test_a_seed_gets_the_same_beside_others_as_alone(name):
    (function, *first), (_, *second) = drawn(name), drawn(name, 1)
    stacked = jax.tree.map(lambda *both: np.stack(both), first, second)
    together = native(jax.vmap(function))(*stacked)
    alone = jax.device_get(native(function)(*second))
    require_close(jax.tree.map(lambda leaf: leaf[1], together), alone)


def test_threads_change_no_bit():
    code = "import test_shortcuts; print(test_shortcuts.digest())"
    assert in_new_process(code, PJRT_NPROC="1") == in_new_process(code, PJRT_NPROC="3")


def digest():
    results = [native(case[0])(*case[1:]) for case in map(drawn, ("adam", "targets", "pictures"))]
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(results))).hexdigest()


def test_a_gradient_passes_through_a_step_of_adam():
    steps, trainable, gradients = drawn("adam")
    slope = jax.grad(lambda gradients: (steps(trainable, gradients).weights["small"] ** 2).sum())
    require_close(native(slope)(gradients), in_float64(slope, gradients))


def test_the_old_weights_outlive_a_step_in_place():
    steps, trainable, gradients = drawn("adam")
    before, after = native(lambda old: (old, steps(old, gradients)))(trainable)
    np.testing.assert_array_equal(before.weights["large"], trainable.weights["large"])
    assert (after.weights["large"] != before.weights["large"]).any()


def test_a_nan_is_passed_on_and_stays_within_its_row():
    project, probabilities, points = drawn("atoms")
    points[5, 7] = np.nan
    assert np.flatnonzero(np.isnan(native(project)(probabilities, points)).any(1)).tolist() == [5]
    steps, trainable, gradients = drawn("clipped, with L2")
    gradients[0]["small"][0, 0] = np.nan
    assert np.isnan(native(steps)(trainable, gradients).weights["large"]).all()


def test_shapes_that_differ_never_reach_c():
    targets, online = np.ones((4, 3), np.float32), np.zeros(3, np.float32)
    assert "trimtab_" not in native(soft_update).lower(targets, online, tau=0.5).as_text()
    both = {"w": targets, "b": online}
    with pytest.raises(ValueError, match="type"):  # Equal dicts, whose leaves are in other orders.
        native(soft_update)(OrderedDict(both), both, 0.5)


@pytest.mark.parametrize(
    ("env", "settings", "more"),
    [
        ("Pendulum-v1", {}, "adam project"),
        ("Pendulum-v1", {"priority": {"kind": "lap"}}, "adam find_leaves assign_leaves"),
        ("toys:Spot", {"optimizer": "optax:lion"}, "convolve convolve_back"),
    ],
)
def test_a_real_update_calls_them(monkeypatch, env, settings, more):
    called = set()

    def trace_alone(function, identity, arguments, options):
        called.update(re.findall(r"@trimtab_(\w+)", function.lower(*arguments).as_text()))
        if function.__name__ == "_advance":
            raise SystemExit
        return tuple

    monkeypatch.setattr(train_step, "prepared", trace_alone)
    with pytest.raises(SystemExit):
        trimtab.train("sac", env, steps=200, quiet=True, **settings)
    assert called >= {"forward", "backward", "gradients", "soft_update", *more.split()}


@pytest.fixture
def act():
    assert not loading.obstacle()
    own = acting.Acting()

    def act(layers, weights, x):
        token = rewriting.set(own)
        try:
            return forward(layers, weights, x)
        finally:
            rewriting.reset(token)

    return act


def policy(rng, hidden=(128, 70)):
    body = Network(hidden, layer_norm=True).layers
    layers = Standardize("s", 1.5), *body, Dense("a", 7), Activation("tanh")
    weights = init_layers(layers, rng, 9)
    return layers, {k: v + 0.1 * normal(rng, *v.shape) for k, v in weights.items()}


@pytest.mark.parametrize("lead", [(), (1,), (4,), (2, 3)])
def test_acting_equals_the_layers(act, monkeypatch, lead):
    rng = np.random.default_rng(0)
    (layers, weights), x = policy(rng), normal(rng, *lead, 9)
    wanted = forward(layers, jax.tree.map(np.float64, weights), np.float64(x))
    monkeypatch.delattr(Dense, "__call__")
    first = act(layers, weights, x)
    assert np.isnan(act(layers, weights, x * np.nan)).all()
    np.testing.assert_allclose(first, wanted, atol=3e-6, rtol=0)


def test_acting_follows_weights_that_are_overwritten_or_replaced(act):
    rng = np.random.default_rng(0)
    (layers, weights), x = policy(rng), normal(rng, 2, 9)
    act(layers, weights, x)
    weights["a.bias"] += 1
    np.testing.assert_allclose(act(layers, weights, x), forward(layers, weights, x), atol=1e-5)
    weights["a.weight"] = -weights["a.weight"]
    np.testing.assert_allclose(act(layers, weights, x), forward(layers, weights, x), atol=1e-5)


def test_acting_binds_once_for_equal_layers_and_for_each_set_of_weights(act, monkeypatch):
    rng, bindings, bound = np.random.default_rng(0), [], acting.Row._bound
    (layers, first), (_, second), x = policy(rng), policy(rng), normal(rng, 2, 9)
    monkeypatch.setattr(acting.Row, "_bound", lambda *given: bindings.append(1) or bound(*given))
    for weights in first, second, first, second:
        got = act(map(replace, layers), weights, x)
        np.testing.assert_allclose(got, forward(layers, weights, x), atol=1e-5)
    assert len(bindings) == 2


def test_acting_leaves_to_numpy_what_it_cannot_read(act):
    rng = np.random.default_rng(0)
    (layers, weights), x = policy(rng), normal(rng, 2, 9)
    mixed = Columns(0, 9), *layers[:3], Activation("elu"), *layers[3:]
    by_row = weights | {"a.weight": normal(rng, 2, 70, 7)}
    turned = weights | {"a.weight": np.asfortranarray(weights["a.weight"])}
    for case in (mixed, weights, x), (layers, by_row, x), (layers, turned, x):
        np.testing.assert_allclose(act(*case), forward(*case), atol=1e-5)
    with pytest.raises(ValueError, match="mismatch"):
        act(layers[1:], weights, x[:, 1:])


@pytest.mark.parametrize("c_kernels", [True, False])
def test_an_agent_acts_in_c_unless_told_not_to(monkeypatch, c_kernels):
    env = gymnasium.make("Pendulum-v1")
    agent = trimtab.Agent("td3", env.observation_space, env.action_space, c_kernels=c_kernels)
    observation, calls, in_numpy = env.reset(seed=0)[0], [], Dense.__call__
    agent.act(observation)  # Tracing calls the layers too.
    agent.observe(*env.step(np.zeros(1))[:4])
    monkeypatch.setattr(Dense, "__call__", lambda *given: calls.append(1) or in_numpy(*given))
    agent.act(observation)
    assert len(calls) == (0 if c_kernels else 3)
