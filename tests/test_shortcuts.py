"""The kernels beside those for rows of layers, each against its definition."""

import hashlib
import re
from collections import OrderedDict
from functools import partial

import jax
import numpy as np
import pytest
from test_kernels import in_new_process

import trimtab
from trimtab.loops import train_step
from trimtab.loops.packing import Packing
from trimtab.nets.atoms import Atoms
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.calls import allowing
from trimtab.nets.vision import Vision
from trimtab.parts import Network, soft_update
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
