"""What a GPU would run, as far as a CPU can."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import replay

import trimtab
from trimtab.build.machine import hardware
from trimtab.nets.convolution import BFLOAT16, convolve
from trimtab.training import launch

GPU = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")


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


def test_a_gpu_multiplies_in_float32_and_repeats(monkeypatch):
    assert hardware.matmul_precision(GPU) == "highest"
    with jax.default_matmul_precision("tensorfloat32"):
        assert hardware.matmul_precision(GPU) != "highest"
    with monkeypatch.context() as patch:
        config = SimpleNamespace(values={"jax_default_device": GPU})
        patch.setattr(hardware, "jax", SimpleNamespace(config=config))
        options = hardware.compiler_options(SimpleNamespace(compiler_options={}))
    assert list(options) == ["xla_gpu_exclude_nondeterministic_ops"]
    assert jax.jit(abs).lower(-1.0).compile(options)(-1.0) == 1  # XLA refuses an unknown one.


def test_mixed_precision_reaches_convolutions_and_needs_ampere():
    x, weight = np.ones((1, 5, 5, 2), np.float32), np.ones((3, 3, 2, 4), np.float32)
    slope = jax.jit(jax.grad(lambda weight, x: convolve(x, weight, 1).sum()))
    with jax.default_matmul_precision(BFLOAT16):
        text = slope.trace(weight, x).lower(lowering_platforms=("cuda",)).as_text()
    assert all("bf16" in line for line in text.splitlines() if "stablehlo.convolution" in line)
    assert "stablehlo.convolution" in text
    with pytest.raises(trimtab.UsageError, match="Ampere"):
        hardware.require_bfloat16(GPU)
