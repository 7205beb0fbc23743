import jax
import numpy as np
import pytest

from trimtab.core.types import Spec
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.calls import noting_use
from trimtab.nets.kernels.fusing import fusing
from trimtab.nets.moments import Moments
from trimtab.parts import (
    Activation,
    Critic,
    Dense,
    LayerNorm,
    Network,
    Residual,
    forward,
    init_layers,
)

INNER = Residual([Activation("tanh"), Dense("b", 7)])
NESTED = [Residual([Dense("a", 7), INNER, Dense("c", 5), Activation("relu"), Dense("d", 3)])]


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
def test_numpy_and_jax_give_one_forward_pass(activation):
    layers, rng = Network((8, 8), activation, layer_norm=True).layers, np.random.default_rng(0)
    weights, x = init_layers(layers, rng, 3), rng.normal(size=(5, 3)).astype(np.float32)
    in_numpy = forward(layers, weights, x)
    assert (type(in_numpy), in_numpy.dtype) == (np.ndarray, np.float32)
    in_jax = jax.jit(lambda w, x: forward(layers, w, x))(weights, x)
    np.testing.assert_allclose(in_numpy, in_jax, atol=1e-5)
    wide = np.linspace(-200, 200, 401, dtype=np.float32)
    expected = getattr(jax.nn, activation)(wide)
    np.testing.assert_allclose(layers[-1]({}, wide), expected, atol=1e-5)


@pytest.mark.parametrize(
    "own", [{}, {"action_layer": 1, "action_embedding": 3}, {"body": lambda _: [LayerNorm("n")]}]
)
def test_a_critic_gives_the_same_with_its_inputs_kept_apart(own):
    critic, rng = Critic((8, 8), **own), np.random.default_rng(0)
    weights = critic.init(rng, Spec(4, 2))["q0"]
    observation, actions = rng.normal(size=(5, 1, 4)), rng.normal(size=(5, 7, 2))
    joined = critic.wiring.apply(weights, observation.repeat(7, 1), actions)
    np.testing.assert_allclose(critic.wiring.apply_split(weights, observation, actions), joined)


def test_nested_residuals_against_float64():
    rng = np.random.default_rng(0)
    weights, x = init_layers(NESTED, rng, 3), rng.normal(size=(5, 3)).astype(np.float32)

    def dense(name, x):
        return x.astype(float) @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    wide = dense("a", x)
    expected = x + dense("d", np.maximum(dense("c", wide + dense("b", np.tanh(wide))), 0))
    for apply in forward, jax.jit(forward, static_argnums=0):
        actual = apply(tuple(NESTED), weights, x)
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_kernels_fuse_the_layers_inside_a_residual():
    if obstacle := loading.obstacle():
        pytest.skip(obstacle)
    rng = np.random.default_rng(0)
    weights, x = init_layers(NESTED, rng, 3), rng.normal(size=(64, 3)).astype(np.float32)
    gradient = jax.grad(lambda w, x: (forward(NESTED, w, x) ** 2).mean())
    with fusing(), noting_use() as used:
        fused = jax.jit(gradient)(weights, x)
    assert used
    for name, plain in gradient(weights, x).items():
        np.testing.assert_allclose(fused[name], plain, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([Residual([Dense("a", 1)])], "Residual.* 3 .* 1"),  # It would broadcast in silence.
        ([Residual([Dense("a", 3), Dense("a", 3)])], "'a.bias'"),
        ([Dense("b", 3), *NESTED], "'b.bias'"),
    ],
)
def test_a_residual_keeps_its_width_and_shares_no_name(layers, cause):
    with pytest.raises(ValueError, match=cause):
        init_layers(layers, np.random.default_rng(0), 3)


def test_first_weights():
    rng = np.random.default_rng(0)
    uniform = Dense("d", 200).init(rng, 100)[0]
    assert all(0.09 < abs(array).max() <= 0.1 for array in uniform.values())
    orthogonal = Dense("d", 4, "orthogonal", 3.0).init(rng, 9)[0]
    gram = orthogonal["d.weight"].T @ orthogonal["d.weight"]
    np.testing.assert_allclose(gram, 9 * np.eye(4), atol=1e-5)
    assert not orthogonal["d.bias"].any()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 2, 2]), ("linear", [2, 1.5, 0.5]), ("cosine", [2, 1.625, 0.5])],
)
def test_rate_schedules(schedule, rates):
    network = Network(learning_rate=2, rate_schedule=schedule, final_rate=0.25)
    assert [network.rate(progress) for progress in (0, 1 / 3, 1)] == pytest.approx(rates)


def test_moments_keep_a_tiny_spread_far_from_zero_and_ignore_a_constant():
    noise = np.random.default_rng(0).normal(size=(200, 5, 2, 3))
    samples = ([1800, 7, 0] + noise * [0.01, 0, 3]).astype(np.float32)
    moments, merge = Moments.empty((3,)), jax.jit(Moments.merge)
    for block in samples:
        moments = merge(moments, block, np.ones((5, 2), bool))
    flat = samples.reshape(-1, 3).astype(float)
    np.testing.assert_allclose(moments.mean, flat.mean(0), atol=2e-4)
    np.testing.assert_allclose(moments.variance, flat.var(0), rtol=1e-3)
    assert moments.variance[1] == 0


def test_moments_skip_gaps_and_keep_counting_past_two_to_the_31():
    block, valid = np.array([[[1.0], [99.0]], [[3.0], [99.0]]]), np.array([[True, False]] * 2)
    moments = Moments.empty((1,)).merge(block, valid)
    assert (moments.mean, moments.variance) == (2, 1)
    later = moments._replace(blocks=np.uint32(2**31)).merge(block, valid)
    assert (later.blocks, later.variance) == (2**31 + 1, 1)
