"""What a GPU would run, as far as a CPU can."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import TOYS, replay
from toys import Toy

import trimtab
from trimtab.assembly.machine import hardware
from trimtab.nets.convolution import BFLOAT16, convolve
from trimtab.training import launch

GPU = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")


class Handed(BaseException):
    pass


@pytest.mark.slow
def test_warp_with_seeds_and_the_tasks_own_action_repeat(train):
    pytest.importorskip("mujoco_playground")
    on_a_gpu, shares = [], launch._shares_a_program

    def as_on_a_gpu(opened, setup):
        on_a_gpu.append(shares(opened, SimpleNamespace(**vars(setup) | {"device": GPU})))
        return on_a_gpu[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_shares_a_program", as_on_a_gpu)
        runs = train(
            "ddpg", "playground/CartpoleBalance", env_kwargs={"impl": "warp", "action_repeat": 2},
            envs=2, seeds=2, steps=48, max_episode_steps=9, callback=lambda event: None,
        )  # fmt: skip
    assert on_a_gpu == [False]
    for run in runs.seeds:
        rows = replay(run.path)
        assert run.policy().action_repeat == 2
        assert rows["position"][:6, 0].tolist() == [0, 1, 2, 3, 4, 0]
        # Upright, a step pays about 1. The last decision has one step left.
        np.testing.assert_allclose(rows["reward"][:5, 0].round(), [2, 2, 2, 2, 1], atol=1)
        assert rows["reward"][4].max() <= 1 < rows["reward"][:4].max()
        assert len(np.unique(rows["observation"][rows["position"] == 0], axis=0)) == 10


def test_a_gpu_multiplies_in_float32_and_repeats(train, monkeypatch):
    """The CPU passes for a GPU, and XLA is handed the program that a GPU would get."""
    compile_ = jax.stages.Lowered.compile

    def stopping(lowered, options=None):
        if options:
            raise Handed(lowered.as_text(), options)
        return compile_(lowered) if "jit__plan" not in lowered.as_text() else lambda *_: 0

    monkeypatch.setattr(type(jax.devices()[0]), "platform", "gpu")
    monkeypatch.setattr(jax.stages.Lowered, "compile", stopping)
    with pytest.raises(Handed) as caught:
        train(env=Toy, device="gpu", batch_size=5)
    text, options = caught.value.args
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 5
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "@trimtab_" not in text
    assert options == {"xla_gpu_exclude_nondeterministic_ops": True}
    assert compile_(jax.jit(abs).lower(-1.0), options)(-1.0) == 1  # XLA refuses an unknown one.
    with jax.default_matmul_precision("tensorfloat32"), hardware.placed_on(jax.devices()[0]):
        assert "HIGHEST" not in jax.jit(jax.numpy.dot).lower(*np.ones((2, 3, 3))).as_text()


ONLY_AN_ACCELERATOR = """
import jax
from jax._src import xla_bridge

xla_bridge.register_backend_factory("standin", xla_bridge.make_cpu_client)
{before}
import trimtab

small = dict(steps=48, warmup=40, block=4, hidden=[8], batch_size=8, eval_episodes=1)
print(trimtab.train("ddpg", quiet=True, out="run", {job}, **small).record["status"])
assert jax.config.jax_platforms == "standin"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "job"),
    [
        ("jax.devices()", f"env={f'{TOYS}:Toy'!r}"),
        # Its rewards come from a call back to Python.
        ("", f"env={f'{TOYS}:Reach'!r}, hindsight=dict(kind='future')"),
    ],
    ids=["JAX has started", "hindsight"],
)
def test_it_trains_where_jax_platforms_leaves_the_cpu_out(before, job):
    command = [sys.executable, "-c", ONLY_AN_ACCELERATOR.format(before=before, job=job)]
    own = os.environ | {"JAX_PLATFORMS": "standin"}
    assert subprocess.check_output(command, env=own, text=True).split() == ["finished"]


def test_a_small_job_takes_the_gpu_if_there_is_no_cpu(monkeypatch):
    def devices(platform="gpu"):
        if platform != "gpu":
            raise RuntimeError(f"Unknown backend {platform}")
        return [GPU]

    monkeypatch.setattr(jax, "devices", devices)
    assert hardware.choose_device("auto", 1, 0)[0] is GPU
    with pytest.raises(trimtab.UsageError, match="JAX_PLATFORMS"):
        hardware.choose_device("cpu", 1, 0)


def test_mixed_precision_reaches_convolutions_and_needs_ampere():
    x, weight = np.ones((1, 5, 5, 2), np.float32), np.ones((3, 3, 2, 4), np.float32)
    slope = jax.jit(jax.grad(lambda weight, x: convolve(x, weight, 1).sum()))
    with jax.default_matmul_precision(BFLOAT16):
        text = slope.trace(weight, x).lower(lowering_platforms=("cuda",)).as_text()
    assert all("bf16" in line for line in text.splitlines() if "stablehlo.convolution" in line)
    assert "stablehlo.convolution" in text
    with pytest.raises(trimtab.UsageError, match="Ampere"):
        hardware.require_bfloat16(GPU)
