import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from helpers import saved_state
from toys import Aim

import trimtab
from trimtab.core.protocols import rewriting
from trimtab.learners import TD3
from trimtab.nets.kernels import loading, passes
from trimtab.nets.kernels.building import BUILT, PLATFORMS
from trimtab.nets.kernels.fusing import forward_each, fusing
from trimtab.nets.layers import Softmax
from trimtab.parts import Activation, Dense, LayerNorm, Network, forward, init_layers

pytestmark = pytest.mark.skipif(not loading.suit("cpu"), reason="needs AVX2 or NEON")

RELU, TANH = Activation("relu"), Activation("tanh")
CASES = {  # The shape of the input, and the layers.
    "critic": ((128, 23), (*Network((64, 64), layer_norm=True).layers, Dense("q", 1))),
    "ragged": ((101, 131), (*Network((70, 5), "tanh", True).layers, Dense("a", 3), TANH)),
    "threads": ((200, 17), (*Network((200, 130)).layers, Dense("a", 6))),
    "mean of atoms": ((70, 5), (*Network((20,)).layers, Dense("q", 63), Softmax(), Dense("m", 2))),
    "log of atoms": ((70, 5), (*Network((8,)).layers, Dense("q", 11, scale=3.0), Softmax(True))),
    "leading axes": ((7, 9, 1), Network((9, 66)).layers),
    "no epsilon": (
        (40, 3),
        (Dense("a", 9, "orthogonal"), LayerNorm("n", 0.0), Dense("b", 8), RELU, Dense("c", 1)),
    ),
    "deep": ((33, 4), Network((6,) * 20, "tanh", initializer="orthogonal").layers),
    "odd order": (
        (40, 3),
        (
            *(LayerNorm("m"), Dense("a", 9), Dense("b", 8), LayerNorm("n", 0.1), LayerNorm("o")),
            *(Dense("c", 7), Dense("d", 6), RELU, LayerNorm("p"), Activation("elu")),
        ),
    ),
}


def drawn(name):
    (shape, layers), rng = CASES[name], np.random.default_rng(0)
    weights = init_layers(layers, rng, shape[-1])
    moved = {k: v + 0.05 * rng.standard_normal(v.shape, np.float32) for k, v in weights.items()}
    return layers, moved, rng.standard_normal(shape, np.float32)


def everything(layers):
    """The output, and the gradients of a sum in which each of its entries has its own weight."""

    def loss(weights, x):
        y = forward(layers, weights, x)
        return (y * np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)).sum(), y

    both, alone = jax.grad(loss, (0, 1), has_aux=True), jax.grad(loss, has_aux=True)
    return lambda weights, x: (both(weights, x), alone(weights, x), loss(weights, x)[1])


def fused(function):
    return jax.jit(fusing()(function))


def uses_kernels(function, *arguments):
    return "trimtab_forward" in fused(function).lower(*arguments).as_text()


def require_equal_to_float64(function, *arguments):
    assert uses_kernels(function, *arguments)
    got = fused(function)(*arguments)
    with jax.enable_x64(True):
        wanted = jax.jit(function)(*jax.tree.map(np.float64, arguments))
    for ours, exact in zip(*map(jax.tree.leaves, jax.device_get((got, wanted))), strict=True):
        np.testing.assert_allclose(ours, exact, atol=2e-5 * abs(exact).max(), rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_those_of_the_layers(name):
    layers, weights, x = drawn(name)
    require_equal_to_float64(everything(layers), weights, x)


@pytest.mark.parametrize("name", ["critic", "ragged", "threads", "odd order"])
def test_several_networks_in_one_call(name):
    layers, weights, x = drawn(name)
    networks = [{k: scale * v for k, v in weights.items()} for scale in (1, -1, 0.5)]

    def loss(networks, x):
        y = forward_each(layers, networks, x)
        return (y * np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)).sum(), y

    def both(networks, x):
        return jax.grad(loss, (0, 1), has_aux=True)(networks, x), loss(networks, x)[1]

    require_equal_to_float64(both, networks, x)


def rounded(x):
    """To the nearest bfloat16, and away from 0 at a tie."""
    bits = (np.float32(x).view(np.uint32) + 0x8000) & 0xFFFF0000
    return np.float64(bits.view(np.float32))


def require_rounded_products(rows, inputs, width):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (inputs, width), (width,), (rows, width)
    x, weight, bias, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
    assert not loading.obstacle()
    dense = passes.network((passes.Block(Dense("a", width), None, RELU),), inputs, True)
    y, back = jax.vjp(lambda *given: dense(*given)[0], x, [weight, bias])
    dx, (of_weight, of_bias) = back(dy)
    dy = dy * (np.asarray(y) > 0)
    for got, wanted in [
        (y, np.maximum(rounded(x) @ rounded(weight) + bias, 0)),
        (dx, rounded(dy) @ rounded(weight).T),
        (of_weight, rounded(x).T @ rounded(dy)),
        (of_bias, dy.sum(0)),
    ]:
        np.testing.assert_allclose(got, wanted, atol=2e-6 * abs(wanted).max(), rtol=0)
    x[0, -1] = np.nan
    assert np.isnan(dense(x, [weight, bias])[0, 0]).all()


@pytest.mark.parametrize("shape", [(128, 128, 128), (130, 365, 63), (33, 65, 257)])
def test_bfloat16_rounds_the_operands_and_nothing_else(shape):
    if loading.instruction_set() != "avx512" or loading.gains_from_bfloat16():
        require_rounded_products(*shape)
    else:  # This processor may lack the instruction, which the narrower build imitates.
        code = f"import test_kernels; test_kernels.require_rounded_products(*{shape})"
        in_new_process(code, NPY_DISABLE_CPU_FEATURES="X86_V4")


@pytest.mark.parametrize(("name", "rounds"), [("critic", False), ("threads", True)])
def test_only_wide_layers_are_rounded_and_only_where_that_is_faster(name, rounds):
    layers, weights, x = drawn(name)
    exact, ours = (
        jax.jit(fusing(asked)(partial(forward, layers)))(weights, x) for asked in (False, True)
    )
    assert bool((ours != exact).any()) == (rounds and loading.gains_from_bfloat16())
    np.testing.assert_allclose(ours, exact, atol=0.01 * abs(exact).max())


@pytest.mark.parametrize(("inputs", "width", "rounds"), [(65, 32, 1), (64, 32, 0), (65, 31, 0)])
def test_what_counts_as_wide(inputs, width, rounds):
    table, _ = passes._table([passes.Block(Dense("a", width), None, None)], inputs, True)
    assert table.view(passes.BLOCK)["rounds"].tolist() == [rounds]


@pytest.mark.slow
def test_a_default_run_rounds_where_that_is_faster_and_records_it():
    code = """
import trimtab
from trimtab.nets.kernels import loading
loading.gains_from_bfloat16 = lambda: True
for out, more in ("rounded", {}), ("exact", {"bfloat16_kernels": False}):
    trimtab.train("auto", "Hopper-v5", steps=100, eval_episodes=1, out=out, **more)
"""
    # The narrower build imitates the instruction.
    in_new_process(code, NPY_DISABLE_CPU_FEATURES="X86_V4")
    runs = trimtab.Run("rounded"), trimtab.Run("exact")
    assert [run.record["matmul_precision"] for run in runs] == ["bfloat16", "float32"]
    rounded, exact = (saved_state(run.path, "agent/learner/") for run in runs)
    assert any((rounded[name] != exact[name]).any() for name in exact)


def test_under_two_vmaps():
    layers, weights, x = drawn("ragged")
    several = {name: np.stack([array, -array]) for name, array in weights.items()}
    mapped = jax.vmap(jax.vmap(everything(layers), (None, 0)), (0, None))
    require_equal_to_float64(mapped, several, np.stack([x, 2 * x, x + 1]))


def test_a_loss_can_be_differentiated_from_outside_its_own_gradient():
    layers, weights, x = drawn("critic")

    def update(x):
        loss, gradient = jax.value_and_grad(lambda w: (forward(layers, w, x) ** 2).mean())(weights)
        return loss, gradient

    require_equal_to_float64(jax.grad(update, has_aux=True), x)
    with pytest.raises(trimtab.UsageError, match="second derivatives"):
        fused(jax.grad(lambda x: update(x)[1]["q.weight"].sum()))(x)


@pytest.mark.parametrize("activation", [RELU, TANH])
def test_activations_at_their_extremes(activation):
    layers = Dense("a", 1), Dense("b", 1), activation
    weights = {f"{n}.weight": np.ones((1, 1), np.float32) for n in "ab"}
    weights |= {f"{n}.bias": np.zeros(1, np.float32) for n in "ab"}
    x = np.float32([*np.linspace(-12, 12, 999), 1e-20, 1e30, -np.inf, np.nan])[:, None]
    function = partial(forward, layers, weights)
    assert uses_kernels(function, x)
    y = fused(function)(x)
    np.testing.assert_allclose(y, activation({}, x), rtol=1e-6)


@pytest.mark.parametrize("softmax", [Softmax(), Softmax(log=True)])
def test_softmax_at_its_extremes(softmax):
    layers = Dense("a", 1), Dense("b", 2), softmax
    weights = {"a.weight": [[1]], "a.bias": [0], "b.weight": [[1, 0]], "b.bias": [0, 0]}
    weights = {name: np.float32(array) for name, array in weights.items()}
    x = np.float32([*np.linspace(-100, 100, 999), 1e30, -1e30, np.nan])[:, None]
    function = partial(forward, layers, weights)
    assert uses_kernels(function, x)
    wanted = softmax({}, np.hstack([x, 0 * x]))
    tiny = 3e-7 if softmax.log else 1e-34
    np.testing.assert_allclose(fused(function)(x), wanted, rtol=1e-6, atol=tiny)


def test_shapes_that_do_not_fit_never_reach_c():
    layers, weights, x = drawn("critic")
    with pytest.raises(TypeError, match="contracting dimensions"):
        fused(lambda x: forward(layers, weights, x))(x[:, 1:])


@pytest.mark.slow
def test_a_learner_of_ones_own_may_take_second_derivatives(train):
    class Smooth(TD3):
        def update(self, state, batch, key, clock):
            def steepness(action):
                slope = jax.grad(lambda a: self.predict(state, batch.observation, a).sum())
                return (slope(action) ** 2).sum()

            reward = batch.reward - jax.grad(steepness)(batch.action).sum(-1)
            return super().update(state, batch._replace(reward=reward), key, clock)

    assert train(Smooth, batch_size=32, layer_norm=True).record["status"] == "finished"


def test_they_stay_off_other_devices():
    layers = CASES["critic"][1]
    with jax.default_device("gpu"), fusing():
        assert rewriting.get()(layers) == layers
    with jax.default_device(jax.devices("cpu")[0]), fusing():
        assert len(rewriting.get()(layers)) == 1


def in_new_process(code, **environment):
    own = os.environ | {"PYTHONPATH": os.path.dirname(__file__)} | environment
    return subprocess.check_output([sys.executable, "-c", code], env=own)


def digest_in_new_process(**environment):
    code = """
import hashlib, jax, test_kernels as t
for name in ("ragged", "threads"):
    layers, *arguments = t.drawn(name)
    t.require_equal_to_float64(t.everything(layers), *arguments)
    leaves = jax.tree.leaves(t.fused(t.everything(layers))(*arguments))
    print(hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest())
"""
    return in_new_process(code, **environment)


def test_threads_change_no_bit():
    assert digest_in_new_process(PJRT_NPROC="1") == digest_in_new_process(PJRT_NPROC="3")


@pytest.mark.skipif(loading.instruction_set() != "avx512", reason="needs two sets to choose from")
def test_the_narrower_build_gives_the_same_bits():
    assert digest_in_new_process(NPY_DISABLE_CPU_FEATURES="X86_V4") == digest_in_new_process()


@pytest.mark.parametrize(
    ("features", "wanted"),
    [("AVX2 FMA3 AVX512F AVX512_SKX", "avx512"), ("AVX2 FMA3 AVX512F", "avx2"), ("AVX2", None)],
)
def test_a_processor_gets_no_build_that_it_cannot_run(monkeypatch, features, wanted):
    monkeypatch.setattr(loading, "this_platform", lambda: PLATFORMS["win-amd64"])
    monkeypatch.setattr(loading, "FEATURES", dict.fromkeys(features.split(), True))
    assert loading.instruction_set() == wanted


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo"])
def test_a_run_learns_the_same_without_them(train, algorithm):
    settings = {"hidden": [16, 16], "batch_size": 32, "block": 32, "learning_rate": 1e-4}
    on, off = (
        saved_state(train(algorithm, Aim, f"{on}", c_kernels=on, **settings).path, "agent/learner/")
        for on in (True, False)
    )
    assert any((on[name] != off[name]).any() for name in on)
    for name in on:
        np.testing.assert_allclose(on[name], off[name], atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_install_without_them_says_so_and_goes_on(tmp_path, is_damaged):
    for library in BUILT.iterdir() if is_damaged else ():
        (tmp_path / library.name).write_bytes(b"not a library")
    code = f"""
import pathlib, trimtab
from trimtab.nets.kernels import loading
loading.BUILT = pathlib.Path({str(tmp_path)!r})
run = trimtab.train("td3", "Pendulum-v1", steps=100, eval_episodes=1, hidden=[8, 8])
assert run.record["kernels"] is None
"""
    command = [sys.executable, "-c", code]
    said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "slower without the C kernels" in said
    assert "Finished" in said
