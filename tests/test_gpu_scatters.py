"""No program for a GPU holds a scatter that XLA would run serially. Nothing here is compiled.

With `xla_gpu_exclude_nondeterministic_ops`, XLA makes a loop of a scatter, with a turn for each
index, unless its indices are unique or its order cannot matter.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.extend import core, source_info_util
from toy_teams import Shifts
from toys import Cart, DeviceReach, Spot, Toy, box

import trimtab
from trimtab.agent.observation_statistics import ObservationStatistics
from trimtab.nets.kernels.calls import allowing
from trimtab.store.checkpoint import _write_window


class Gears(Toy):
    action_space = spaces.Tuple([box(1), spaces.MultiDiscrete([3, 2])])

    def pay(self, action):
        return 0.0


class Traced(BaseException):
    pass


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def serial_scatters(jaxpr):
    """The source line of each."""
    found = set()
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if not name.startswith("scatter") or equation.params["unique_indices"]:
            continue
        is_exact = name != "scatter" and equation.outvars[0].aval.dtype.kind in "iu"
        turns = math.prod(equation.invars[1].aval.shape[:-1])
        if turns > 1 and not is_exact and name not in ("scatter-min", "scatter-max"):
            found.add(source_info_util.summarize(equation.source_info))
    return found


def test_the_search_finds_a_scatter_in_a_gradient_within_a_loop():
    def descend(x):
        slope = jax.grad(lambda x: x[np.array([0, 0, 1])].sum())
        return jax.lax.fori_loop(0, 3, lambda _, x: x - slope(x), x)

    assert serial_scatters(jax.make_jaxpr(descend)(jnp.ones(2)).jaxpr)


REPLAY = {"priority": {"kind": "per"}, "hindsight": {"kind": "future"}, "elite": {"episodes": 2}}
LOG = {"load": "log.csv", "observation_columns": ["x"], "action_columns": ["u"]}
OFFLINE = {"offline": True, "demonstrations": LOG, "action_low": -1, "action_high": 1}
JOBS = {
    "large": ("td3", Cart, {"preset": "large", "envs": 4, "seeds": 2}),
    "all parts of replay": ("naf", DeviceReach, REPLAY | {"n_step": 3}),
    "sac, mixed actions": ("sac", Gears, {"priority": {"kind": "lap"}}),
    "ppo, mixed actions": ("ppo", Gears, {}),
    "ppo, large": ("ppo", Cart, {"preset": "large", "envs": 4}),
    "pictures": ("ddpg", Spot, {"privileged": ["secret"]}),
    "wolpertinger": ("wolpertinger", Toy, {"grid": 50}),
    "a team": ("matd3", Shifts, {}),
    "offline": ("auto", None, OFFLINE),
}


@pytest.mark.parametrize("job", JOBS)
def test_no_training_program_has_one(job, monkeypatch):
    def lower(traced):
        if "plan" in traced.fun_name:  # The program that learns makes a plan too.
            return SimpleNamespace(compile=lambda options: None)
        raise Traced(traced.jaxpr.jaxpr)

    monkeypatch.setattr(jax.stages.Traced, "lower", lambda traced, **_: lower(traced))
    monkeypatch.setattr("trimtab.training.launch._shares_a_program", lambda *_: True)
    rows = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    np.savetxt("log.csv", rows, delimiter=",", header="x,u,reward", comments="")
    algorithm, env, settings = JOBS[job]
    # A GPU has no kernels. No other test has this batch size, so no program is kept.
    small = {"steps": 5_000, "batch_size": 4, "hidden": [8], "c_kernels": False}
    with pytest.raises(Traced) as caught:
        trimtab.train(algorithm, env, out="run", quiet=True, **small | settings)
    (jaxpr,) = caught.value.args
    assert sum(each.primitive.name == "dot_general" for each in equations(jaxpr)) > 5
    assert not serial_scatters(jaxpr)


def test_loading_replay_has_none():
    assert not serial_scatters(jax.make_jaxpr(_write_window)(np.ones(9), np.ones(4), 7, 10).jaxpr)


def test_dense_statistics_are_those_of_a_cpu_and_need_little_memory():
    rng = np.random.default_rng(0)
    samples = np.float32(rng.normal(size=(2_000, 1, 4)) * [1, 1e-6, 1e9, 0])
    samples[::100, 0, 0], valid = 9999, rng.random((2_000, 1)) < 0.9
    arguments = ObservationStatistics.empty(4), samples, valid
    dense = jax.jit(ObservationStatistics.merge).lower(*arguments).compile()
    usual = jax.jit(allowing()(ObservationStatistics.merge))
    for ours, theirs in zip(dense(*arguments), usual(*arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-7)
    assert dense.memory_analysis().temp_size_in_bytes < 20 * samples.nbytes
