"""Parts declare what they imply and refuse, and a run starts from what another has stored."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.setup import prepare
from trimtab.assembly.warm_start import with_networks_of, with_weights_of
from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import provisional, resolve
from trimtab.config.stored import read_stored
from trimtab.core.fields import setting
from trimtab.core.types import Job
from trimtab.learners import TD3
from trimtab.spaces.stage import Stage
from trimtab.store.folder import RunFolder
from trimtab.store.trees import flatten
from trimtab.sweep.plan import SweepPlan
from trimtab.sweep.run import _with_presets
from trimtab.sweep.trials import Trial

JOB = Job(3, 1, 100_000, 1, False)


def asking(algorithm="td3", **settings):
    return Config.gather(None, {"algorithm": algorithm, **settings})


@dataclass(frozen=True)
class Dither(Stage):
    dither: bool = setting(False, "A stage's switch.")

    @staticmethod
    def implied(settings):
        return {"hidden": (7,), "clip_range": 0.1} if settings["dither"] else {}

    @staticmethod
    def refusals(settings):
        if settings["dither"] and settings["stack"] > 1:
            yield "dither takes no stack."


@dataclass(frozen=True)
class Dithering(TD3):
    stages: tuple[Stage, ...] = (Dither(),)


def test_a_new_stage_implies_and_refuses_in_its_own_class():
    config = resolve(asking(Dithering, dither=True, critic={"hidden": [9]}), JOB)
    assert (config["actor.hidden"], config.set_by["actor.hidden"]) == ((7,), SetBy.IMPLIED)
    assert config["critic.hidden"] == (9,)
    assert resolve(asking(Dithering, stack=2), JOB)["actor.hidden"] == (64, 64)
    with pytest.raises(trimtab.UsageError, match="dither takes no stack"):
        resolve(asking(Dithering, dither=True, stack=2), JOB)


@pytest.mark.parametrize("settle", [provisional, lambda asked: resolve(asked, JOB)])
def test_a_residual_implies_memory_unless_that_is_set(settle):
    assert settle(asking(residual=True))["memory"]
    assert not settle(asking(residual=True, memory=False))["memory"]


@pytest.mark.parametrize(
    ("settings", "repeat"), [({}, 2), ({"residual": True}, 1), ({"limits": "heat < 3"}, 1)]
)
def test_control_of_every_step_beats_the_preset_for_pictures(settings, repeat):
    job = Job(3, 1, 100_000, 1, False, picture_side=64, is_plain=False)
    assert resolve(asking(preset="paper", **settings), job)["action_repeat"] == repeat


def store(folder, config):
    Path(folder).mkdir(parents=True)
    RunFolder(Path(folder)).write_config(config.for_file())


@pytest.mark.parametrize(("others", "kept"), [({}, 0.5), ({"memory": True}, 0)])
def test_init_from_keeps_smoothness_where_the_inputs_depend_on_it(others, kept):
    store("run", resolve(asking(smoothness=0.5, **others), JOB))
    assert with_networks_of(Path("run"), asking())["smoothness"] == kept
    assert with_networks_of(Path("run"), asking(smoothness=2))["smoothness"] == 2


def test_a_stored_run_may_name_preset_version():
    store("run", config := resolve(asking(), JOB))
    with Path("run/config.toml").open("a") as file:
        file.write("preset_version = 1\n")
    assert read_stored(config, RunFolder(Path("run")).config()) == config.given
    assert Config.gather(Path("run/config.toml"), {})["tau"] == config["tau"]


def test_a_sweep_under_earlier_presets_passes_them_on():
    text = 'algorithm = "td3"\npreset_version = 1\n[sweep.grid]\ntau = [0.5]'
    Path("sweep.toml").write_text(text)
    plan, point = SweepPlan.read(Path("sweep.toml")), {"tau": 0.5}
    config = resolve(plan.run(point, 0, Path("out")).for_child()(), JOB)
    assert config["critic.hidden"] == (96, 96)
    store("runs/one/seed-0", config)
    best = _with_presets(plan, Trial("one", point), Path())
    assert best["critic.hidden"] == (96, 96)


def fresh_agent(algorithm, **settings):
    asked = asking(algorithm, env="Pendulum-v1", **settings)
    with as_guest(), ExitStack() as stack:
        opened = open_job(asked, RunFolder(Path("new")), None, False, stack)
        return prepare(opened, None, stack)[1].agent


@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo", "naf"])
def test_a_policy_file_gives_its_actor_and_its_extremes(algorithm):
    spaces = gymnasium.make("Pendulum-v1")
    agent = trimtab.Agent(algorithm, spaces.observation_space, spaces.action_space, seed=5)
    agent.save("old")
    path = Path("old/policy.safetensors")
    with safe_open(path, "np") as file:
        header, weights = file.metadata(), load_file(path)
    ends = {"min": -70, "max": 90, "low": -1, "high": 1}
    weights |= {f"observation.{k}": np.full(3, end, np.float32) for k, end in ends.items()}
    save_file(weights, path, header)
    agent = fresh_agent(algorithm, init_from=path)
    before = agent.init(0)
    state = with_weights_of(path, before, 1)
    assert state.moments.extremes.tolist() == [[-70] * 3, [90] * 3]
    acting = agent.learner.weights(state.learner)
    names = [name for name in weights if not name.startswith("observation.")]
    assert all((acting[name] == weights[name]).all() for name in names)
    old, new = flatten(before.learner), flatten(state.learner)
    changed = {key.rpartition("/")[0] for key in old if (old[key] != new[key]).any()}
    wanted = {"td3": {"actor/weights", "target_actor"}, "naf": {"network/weights", "target"}}
    assert changed == wanted.get(algorithm, {"actor/weights"})
