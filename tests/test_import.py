"""Imported models are held to what Stable-Baselines3 did with them. sb3/make.py made the files."""

import base64
import io
import json
import pickle
import shutil
import zipfile
from contextlib import ExitStack
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from sb3_tasks import Task, box

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.assembly.setup import prepare
from trimtab.assembly.warm_start import with_weights_of
from trimtab.cli.main import main
from trimtab.config.request import Config
from trimtab.store.folder import RunFolder
from trimtab.training.exported_policy import policy_of

FIXTURES = Path(__file__).parent / "sb3"
UNSURE = "cannot show whether"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", f"ignore:.*{UNSURE}")


def recorded(name):
    """The task's arguments, 48 observations, and the arrays that the library gave."""
    arrays = dict(np.load(FIXTURES / f"{name}.npz"))
    parts = {k.partition(".")[2]: x for k, x in arrays.items() if k.startswith("observation")}
    task = dict(zip(("seen", "acted"), arrays["task"].tolist(), strict=True))
    return task, parts.get("", parts), arrays


def imported(name, model=None, **options):
    statistics = FIXTURES / f"{name}.pkl"
    usual = {"env": Task, "env_kwargs": recorded(name)[0], "force": True}
    usual["vecnormalize"] = statistics if statistics.exists() else None
    model = model or shutil.copy(FIXTURES / f"{name}.zip", "model.zip")
    return trimtab.import_sb3(model, "policy.safetensors", **usual | options)


def assert_acts_as(name, policy):
    _, observations, arrays = recorded(name)
    actions, (low, high, *_) = policy.batch(observations), policy.interface.bounds.box.arrays
    assert actions.shape == arrays["action"].shape
    assert (abs(actions - arrays["action"]).reshape(48, -1) <= 1e-5 * (high - low)).all()


def rezipped(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def changed(name, change):
    Path("changed.zip").write_bytes(rezipped(FIXTURES / f"{name}.zip", change))
    return "changed.zip"


def with_entry(key, content):
    def change(members):
        entry = {":serialized:": base64.b64encode(content).decode()}
        members["data"] = json.dumps(json.loads(members["data"]) | {key: entry})

    return change


def in_tensors(member, change):
    def inner(members):
        members[f"archive/{member}"] = change(members[f"archive/{member}"])

    return lambda outer: outer.update(
        {"policy.pth": rezipped(io.BytesIO(outer["policy.pth"]), inner)}
    )


@pytest.mark.parametrize("name", sorted(file.stem for file in FIXTURES.glob("*.npz")))
def test_a_policy_acts_as_its_model_did(name):
    policy = imported(name)
    assert_acts_as(name, policy)
    assert policy.about["algorithm"] == name.replace("old_", "").split("_")[0].replace(
        "choice", "ppo"
    )


@pytest.mark.parametrize("name", ["ppo", "sac_leaky"])
def test_a_policy_samples_as_its_model_did(name):
    policy, rng, (_, observations, arrays) = (
        imported(name),
        np.random.default_rng(0),
        recorded(name),
    )
    for observation, deviation in zip(observations[:2], arrays["deviation"], strict=False):
        draws = [policy.sample(observation, rng) for _ in range(1_000)]
        np.testing.assert_allclose(np.std(draws, 0), deviation, 0.15)


def test_the_commands_import_evaluate_and_export(capsys):
    shutil.copy(FIXTURES / "sac_sde.zip", "model.zip")
    assert main(["train", "auto", "sb3_tasks:Task", "--init-from", "model.zip"]) == 2
    assert "model.zip policy.safetensors --env" in capsys.readouterr().err
    command = "import model.zip policy.safetensors --env sb3_tasks:Task"
    assert main(command.split()) == 0
    assert "SAC of Stable-Baselines3 2" in capsys.readouterr().out
    assert main(["eval", "policy.safetensors", "--env", "sb3_tasks:Task", "--episodes", "1"]) == 0
    assert main(["export", "policy.safetensors", "policy.c"]) == 0
    assert main(["export", "policy.safetensors", "policy.onnx"]) == 0
    assert "agrees with the policy on 1,000 of 1,000" in capsys.readouterr().out

    Path("policy.safetensors").write_text("mine")
    assert main(command.split()) == 2
    assert Path("policy.safetensors").read_text() == "mine"
    assert main([*command.replace("policy.safetensors", "model.zip").split(), "--force"]) == 2


@pytest.mark.parametrize(
    ("name", "learner"),
    [
        *[(name, "ppo") for name in ("ppo", "ppo_rewards", "ppo_switches", "ppo_sde")],
        *[(name, "sac") for name in ("sac", "sac_sde", "sac_leaky", "ppo_squashed")],
        ("td3", "td3"),
        ("ddpg", "ddpg"),
    ],
)
def test_a_run_starts_from_the_same_actions_and_discount(name, learner):
    imported(name)
    job = {"algorithm": "auto", "env": Task, "env_kwargs": recorded(name)[0]}
    asked = Config.gather(None, job | {"init_from": "policy.safetensors"})
    with ExitStack() as stack:
        opened, setup = prepare(
            open_job(asked, RunFolder(Path("run")), None, False, stack), None, stack
        )
    assert (setup.config.algorithm, setup.config["discount"]) == (learner, 0.9)
    assert setup.config["actor.learning_rate"] == 1e-4
    state = with_weights_of(Path("policy.safetensors"), setup.agent.init(0), 1)
    assert_acts_as(name, policy_of(setup.agent, opened.probe.description.interface, state, {}))


def test_an_input_that_critics_could_not_see_is_refused_for_training(train):
    imported("td3_partly")
    with pytest.raises(trimtab.UsageError, match="norm_obs_keys left out"):
        train("td3", Task, init_from="policy.safetensors")


@pytest.mark.parametrize("name", ["ppo_normalized", "old_ppo", "ddpg", "td3", "old_sac"])
def test_a_model_is_refused_without_its_statistics(name):
    with pytest.raises(trimtab.UsageError, match="--vecnormalize FILE"):
        imported(name, vecnormalize=None)
    assert not Path("policy.safetensors").exists()
    imported(name, vecnormalize="none")


def test_a_zip_that_hides_its_normalization_warns_or_is_given_away_by_a_neighbor():
    with pytest.warns(UserWarning, match=UNSURE):
        imported("td3_unbounded", vecnormalize=None)
    shutil.copy(FIXTURES / "td3_unbounded.pkl", "vec_normalize.pkl")
    with pytest.raises(trimtab.UsageError, match="--vecnormalize FILE"):
        imported("td3_unbounded", vecnormalize=None)
    imported("sac_sde")


def test_the_statistics_of_another_model_are_noticed():
    for name in "ppo", "sac_sde":
        with pytest.warns(UserWarning, match="Is that the right file"):
            imported(name, vecnormalize=FIXTURES / "ddpg.pkl")
    with pytest.raises(trimtab.UsageError, match="but the model takes"):
        imported("ddpg", vecnormalize=FIXTURES / "sac.pkl")


def test_a_run_of_the_zoo_brings_its_statistics():
    (folder := Path("Task-v0_1/Task-v0")).mkdir(parents=True)
    (folder / "config.yml").write_text("normalize: true")
    shutil.copy(FIXTURES / "ddpg.pkl", folder / "vecnormalize.pkl")
    for file in "best_model.zip", "Task-v0.zip":
        model = shutil.copy(FIXTURES / "ddpg.zip", folder.parent / file)
        assert_acts_as("ddpg", imported("ddpg", model, vecnormalize=None))
    (folder / "config.yml").write_text("env_wrapper: rl_zoo3.wrappers.ActionSmoothingWrapper")
    with pytest.warns(UserWarning, match="has an env_wrapper"):
        assert_acts_as("ddpg", imported("ddpg", folder.parent, vecnormalize=None))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a2c", "from A2C"),
        ("tqc", "TQCPolicy"),
        ("lstm", "RecurrentActorCriticPolicy"),
        ("gelu", "activation_fn is GELU"),
        ("extractor", "features extractor .* your own"),
        ("picture", "is a picture"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(name, cause):
    with pytest.raises(trimtab.UsageError, match=cause):
        imported("ppo", FIXTURES / f"refused_{name}.zip")


def task_with(**spaces):
    vars(task := Task()).update(spaces)
    return {"env": task, "env_kwargs": None}


def test_another_environment_is_refused():
    wider = box([-1, 0, 2], [3, 0.5, 5])
    for options, cause in [
        (task_with(action_space=wider), "gives actions in"),
        (task_with(observation_space=box([0], [1])), r"of shape \(1,\)"),
        (task_with(observation_space=wider), "only the bounds"),
        ({"env": lambda **_: gymnasium.wrappers.NormalizeObservation(Task())}, "statistics"),
    ]:
        with pytest.raises(trimtab.UsageError, match=cause):
            imported("ppo", **options)
    imported("ppo", accept_changed_env=True, **task_with(observation_space=wider))


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


def test_no_pickle_is_run():
    Path("statistics.pkl").write_bytes(code := pickle.dumps(Touch()))
    changes = [with_entry(key, code) for key in ("policy_class", "action_space", "_last_obs")]
    for change in *changes, in_tensors("data.pkl", lambda _: code):
        with pytest.raises(trimtab.UsageError):
            imported("ppo", changed("ppo", change))
    with pytest.raises(trimtab.UsageError, match=r"not a file that VecNormalize\.save wrote"):
        imported("ppo", vecnormalize="statistics.pkl")
    assert not Path("touched").exists()


def with_shape(shape):
    """Replace the shape (6, 3) in the tensors' pickle."""
    return in_tensors("data.pkl", lambda old: old.replace(b"K\x06K\x03\x86", shape + b"K\x03\x86"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: members.pop("policy.pth"), "has no policy.pth"),
        (lambda members: members.update(data=b"{"), "damaged"),
        (lambda members: members.update({"policy.pth": b"PK"}), "damaged"),
        (with_shape(b"K\x07"), "size of buffer"),
        (with_shape(b"J\xff\xff\xff\x7f"), "claims tensors of over"),
        (in_tensors("data/1", lambda old: b"\xff" * len(old)), "not all finite"),
        (with_entry("action_space", b"\x80\x05\x96" + (2**40).to_bytes(8, "little")), "remain"),
        (with_entry("action_space", b"Nr\xff\xff\xff\x7f."), "beyond itself"),
    ],
)
def test_a_damaged_model_is_refused(change, cause):
    with pytest.raises(trimtab.UsageError, match=cause):
        imported("ppo", changed("ppo", change))


def test_a_cut_or_inflated_zip_is_refused():
    whole = (FIXTURES / "ppo.zip").read_bytes()
    size = whole.index(b"PK\x01\x02") + 24
    inflated = whole[:size] + b"\xff\xff\xff\x7f" + whole[size + 4 :]
    for content, cause in (whole[:-100], "damaged"), (inflated, "claims to unpack"):
        Path("bad.zip").write_bytes(content)
        with pytest.raises(trimtab.UsageError, match=cause):
            imported("ppo", "bad.zip")
