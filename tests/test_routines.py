"""NumPy code that is traced and run in C, against the same code in NumPy."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest

import trimtab
from trimtab.core.trees import mapped
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.routine import NEVER, Routine, is_traceable
from trimtab.nets.layers import Columns, Standardize
from trimtab.parts import Activation, Dense, Network, Residual, forward, init_layers
from trimtab.spaces.groups import Groups

pytestmark = pytest.mark.skipif(not loading.suit("cpu"), reason="needs AVX2 or NEON")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def counted(function, *trees, **options):
    """A routine, and a list that grows whenever Python runs its function."""
    calls = []
    return Routine(lambda *given: calls.append(1) or function(*given), *trees, **options), calls


def overlapping(t, x, y, n, log):
    before, picked, joined = x.copy(), x[[2, 0]], np.concatenate([x, y], -1)
    x[1:] = x[:-1]
    y += x[::-1]
    return before, picked, joined, x[0]


def logging(t, x, y, n, log):
    log[t, :, 1:] = log[t, :, :-1] + x[:, :1]
    n += 1
    return log[t]


EXACT = {
    "float32": lambda t, x, y, n, log: (0.1 * x - x[0] / 3 + 1e-9, np.sqrt(abs(-x)), x < 0.1),
    "float64": lambda t, x, y, n, log: (x * y + 0.1, (x / y).astype(np.float32), n / 3, x * n),
    "extremes": lambda t, x, y, n, log: (np.maximum(x, y), np.minimum(0, x), np.clip(x, -1, 0.3)),
    "logic": lambda t, x, y, n, log: np.where(~(x > 0) & (n != 1) | np.isnan(x), 0.1, x),
    "whole": lambda t, x, y, n, log: (np.rint(3 * y), (3 * y).astype(np.int64), n.astype(bool)),
    "reductions": lambda t, x, y, n, log: (x.max(0), x.min(-1, keepdims=True), (y > 1).any()),
    "choices": lambda t, x, y, n, log: Groups((3, 1)).hardened(y, np.float32([1, 0, 1, 1])),
    "rounding": lambda t, x, y, n, log: (np.ceil(y), 16 * x % 1, (n + 5) % 3, x**2),
    "picking": lambda t, x, y, n, log: (
        np.take_along_axis(log[:3], np.rint(y).argsort(stable=True)[:, :2, None] % 3, axis=1),
        np.take_along_axis(np.arange(8.0).reshape(1, 4, 2), y.argmax(-1)[:, None, None], axis=1),
    ),
    "overlapping": overlapping,
    "logging": logging,
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_operations_give_the_bits_of_numpy(name):
    rng = np.random.default_rng(0)
    ours = normal(rng, 3, 8)[:, ::2], np.zeros((3, 4)), np.int32([0, 1, 2, 3]), normal(rng, 5, 3, 2)
    theirs = copy.deepcopy(ours)
    routine, calls = counted(EXACT[name], *ours)
    for t in range(5):
        x, y = normal(rng, 3, 4), rng.normal(size=(3, 4))
        x[t % 3, 1], x[0, 0] = np.nan, 0.1
        for arrays in ours, theirs:
            arrays[0][...], arrays[1][...] = x, y
        got, wanted = (routine(t), ours), (EXACT[name](t, *theirs), theirs)
        np.testing.assert_equal(got, wanted)
        assert mapped(lambda each: each.dtype, got) == mapped(lambda each: each.dtype, wanted)
    assert len(calls) == 1


def test_a_step_beyond_the_arrays_never_reaches_c():
    routine = Routine(lambda t, long, short: long[t] + short[t], np.ones(3), np.ones(2))
    assert routine(1) == 2
    with pytest.raises(IndexError):
        routine(2)


def policy(rng, activation="relu"):
    body = Network((128, 87), activation, layer_norm=True).layers
    layers = Columns(1, 9), Standardize("s", 1.5), *body, Dense("a", 7), Activation("tanh")
    weights = init_layers(layers, rng, 9)
    return layers, {k: v + 0.1 * normal(rng, *v.shape) for k, v in weights.items()}


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
@pytest.mark.parametrize("lead", [(), (1,), (4,), (2, 3)])
def test_layers_equal_those_in_float64(lead, activation):
    rng = np.random.default_rng(0)
    (layers, weights), x = policy(rng, activation), normal(rng, *lead, 9)
    if lead == (4,):  # As under parameter noise.
        weights["a.weight"] = normal(rng, 4, 87, 7) / 9
    routine, calls = counted(lambda _, x: forward(layers, weights, x), x)
    for _ in range(2):
        wanted = forward(layers, mapped(np.float64, weights), np.float64(x))
        np.testing.assert_allclose(routine(), wanted, atol=5e-6, rtol=0)
        weights["a.bias"] += 1
    x[...] = np.nan
    assert np.isnan(routine()).all()
    assert len(calls) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x: x + 1 if x.sum() > 0 else x - 1,
        lambda t, x: np.sin(x),
        lambda t, x: x * t,
        lambda t, x: np.arange(3.0)[(x > 0).astype(int)],
        lambda t, x: x @ np.asfortranarray(np.float32([[1, 2], [3, 4]])),
        lambda t, x: x * np.ones((100_000, 1)),
    ],
)
def test_numpy_runs_what_cannot_be_traced(function):
    x = np.float32([1, 2])
    routine = Routine(function, x)
    for t in range(3):
        x *= -2
        np.testing.assert_array_equal(routine(t), function(t, x))


def test_shapes_that_do_not_fit_never_reach_c():
    weight = np.ones((3, 2), np.float32)
    with pytest.raises(ValueError, match="mismatch"):
        Routine(lambda _, x: x @ weight, np.ones(1, np.float32))()


@pytest.mark.parametrize(("after", "wanted"), [(0, 1), (3, 4), (NEVER, 9)])
def test_when_it_is_traced(after, wanted):
    routine, calls = counted(lambda _, x: x + 1, np.ones(2), after=after)
    assert len({id(routine()) for _ in range(9)}) == 1
    assert len(calls) == wanted


def test_a_layer_of_ones_own_is_not_traced():
    @dataclass(frozen=True)
    class Noisy(Dense):
        pass

    assert is_traceable((Dense("a", 1), Residual([Dense("b", 1)])))
    assert not is_traceable((Dense("a", 1), Residual([Noisy("b", 1)])))


def agent_for(env, algorithm="td3", **settings):
    env = gymnasium.make(env)
    return env, trimtab.Agent(algorithm, env.observation_space, env.action_space, **settings)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        ("Pendulum-v1", "td3", {"c_kernels": False}),
        ("Pendulum-v1", "td3", {"memory": True, "rate_limit": 0.5, "noise": {"kind": "ou"}}),
        ("CartPole-v1", "sac", {"stack": 2}),
        ("Reacher-v5", "wolpertinger", {"grid": 1_000}),
    ],
)
def test_an_agent_and_its_policy_act_in_c(monkeypatch, env, algorithm, settings):
    env, agent = agent_for(env, algorithm, **settings)
    observation, calls, in_numpy = env.reset(seed=0)[0], [], Dense.__call__
    agent.observe(*env.step(agent.act(observation))[:4])  # Tracing calls the layers too.
    (policy := agent.policy())(observation)
    monkeypatch.setattr(Dense, "__call__", lambda *given: calls.append(1) or in_numpy(*given))
    agent.act(observation), policy(observation)
    assert len(calls) == (3 if "c_kernels" in settings else 0)


def test_a_policy_can_be_copied_shared_and_given_new_weights():
    policy = agent_for("Pendulum-v1")[1].policy()
    observations = normal(np.random.default_rng(0), 2_000, 3)
    wanted = [policy(each) for each in observations]
    np.testing.assert_allclose(wanted, policy.batch(observations), atol=1e-5)
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(policy, observations)), wanted)
    stream = pickle.dumps(policy, 5, buffer_callback=(buffers := []).append)
    read_only = pickle.loads(stream, buffers=[bytes(each.raw()) for each in buffers])
    copies = copy.deepcopy(policy), read_only
    policy.weights["action.bias"] = np.float32([100])
    assert policy(observations[0]) == 2
    assert all(each(observations[1]) == wanted[1] for each in copies)


def test_a_copy_of_a_policy_has_a_memory_of_its_own():
    policy = agent_for("Pendulum-v1", memory=True)[1].policy()
    first, second, other = normal(np.random.default_rng(0), 3, 3)
    wanted = [policy(first), policy(second)][1]
    policy.reset(), policy(first)
    twin = copy.copy(policy)
    assert twin(second) == wanted
    twin(other)
    assert policy(second) == wanted


def test_a_search_does_not_hide_a_nan():
    np.save("actions.npy", np.linspace(-2, 2, 30)[:, None])
    policy = agent_for("Pendulum-v1", "wolpertinger", allowed_actions="actions.npy")[1].policy()
    policy(np.zeros(3))
    policy.weights["action.bias"][0] = np.nan
    with pytest.raises(trimtab.RunError, match="NaN"):
        policy(np.zeros(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("auto", "Pendulum-v1", {"memory": True, "smoothness": 1, "limits": ["obs[2] < 5"]}),
        ("td3", "Pendulum-v1", {"parameter_noise": {"distance": 0.2}, "layer_norm": True}),
        ("naf", "Pendulum-v1", {"stack": 2}),
        ("ppo", "Taxi-v4", {}),
        ("maddpg", "mpe/simple_speaker_listener-v4", {}),
        ("auto", "FetchReach-v4", {"hindsight": {"kind": "future"}}),
    ],
)
def test_every_routine_of_a_run_is_traced(monkeypatch, algorithm, env, settings):
    begun, done, trace = [], [], Routine._trace
    monkeypatch.setattr(Routine, "_trace", lambda x: (begun.append(x), trace(x), done.append(x)))
    trimtab.train(algorithm, env, steps=1_000, quiet=True, **settings)
    assert len(begun) >= 6
    assert [each._function for each in begun if each not in done] == []
