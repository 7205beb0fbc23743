import gc
import os
from importlib.metadata import version
from pathlib import Path

import hypothesis
import pytest
from helpers import SMALL

import trimtab
from trimtab.core.backend import jax
from trimtab.learners import LEARNERS
from trimtab.loops.train_step import TrainStep
from trimtab.nets.kernels.calls import note_use, noting_use

os.environ["SDL_VIDEODRIVER"] = "dummy"
# Exact resumption is promised on one CPU, and two test processes share the machine.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "1")
# Nearly all of the suite's time goes into compiling, which these halve.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

MAPS, MOST_MAPS = Path("/proc/self/maps"), 30_000
programs = {}


@pytest.fixture(scope="session", autouse=True)
def _own_compilation_cache(tmp_path_factory):
    os.environ.setdefault("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp().parent / "cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def _trace_each_small_agent_once():
    """Half of a short run is tracing, which no cache on disk saves."""
    compile_anew = TrainStep._compile

    def compile_once(step, clock):
        agent = step._agent
        text = repr((agent, jax.tree.map(jax.typeof, step._state), jax.config.values))
        # Code and data do not show in full in the text.
        is_shown = not any(sign in text for sign in (" at 0x", "array(", ".py:"))
        is_small = "batch_size=16," in text or "batch_size=8," in text
        if not (is_shown and is_small and type(agent.learner) in LEARNERS.values()):
            return compile_anew(step, clock)
        if text not in programs:
            with noting_use() as used:
                programs[text] = compile_anew(step, clock), used
        note_use(**programs[text][1])
        return programs[text][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainStep, "_compile", compile_once)
        yield


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """Each run ends with a collection, which would look through all that earlier tests imported."""
    # Each program that is kept maps hundreds of regions, and Linux kills a process past 65,530.
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        programs.clear()
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """`trimtab.train` at a size that takes a moment."""

    def train(algorithm="td3", env="Pendulum-v1", out="run", **settings):
        small = SMALL["ppo" if algorithm == "ppo" else "off-policy"]
        return trimtab.train(algorithm, env, out=tmp_path / out, quiet=True, **small | settings)

    return train
