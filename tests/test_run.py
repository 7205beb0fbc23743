"""Budgets, evaluation, solving, callbacks and what a run folder holds."""

import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay, saved_state
from toys import Aim, Spelling, Telling, Toy

import trimtab


def test_watching_and_saving_do_not_change_learning(train):
    bare, events = train(env=Aim, out="bare"), []
    watched = train(
        env=Aim, eval_every=30, eval_episodes=3, log_every=7, checkpoint_every=50, keep_every=90,
        callback=events.append,
    )  # fmt: skip
    assert_same_agent(bare.path, watched.path)
    by_kind = {kind: [e for e in events if e.kind == kind] for kind in ("step", "evaluation")}
    assert [event.step for event in by_kind["step"]] == list(range(1, 201))
    assert [event.step for event in by_kind["evaluation"]] == [*range(0, 200, 30), 200]
    rewards = [event.data["reward"].item() for event in by_kind["step"]]
    assert rewards == replay(bare.path)["reward"].ravel().tolist()
    assert [e.data["return"] for e in events if e.kind == "episode"] == pytest.approx(rewards)
    kept = sorted(path.name for path in watched.path.glob("policies/*"))
    assert kept == ["step-180.safetensors", "step-90.safetensors"]


@pytest.mark.parametrize(("overlap", "lag"), [(False, 0), (True, 4)])
def test_a_block_acts_on_the_weights_that_the_step_count_names(train, overlap, lag):
    plain = {"noise": {"kind": "none", "hold": 1}, "warmup": 20, "learning_rate": 0.01}
    run = train(steps=60, keep_every=4, overlap=overlap, **plain)
    rows = replay(run.path)
    for step in range(28, 60):
        policy = trimtab.load_policy(f"run/policies/step-{step // 4 * 4 - lag}.safetensors")
        intended = policy(rows["observation"][step, 0])
        np.testing.assert_allclose(2 * rows["action"][step, 0], intended, atol=1e-6)
    # The lag shifts neither the random numbers nor the warm-up's end.
    assert len(set(rows["action"][:20].ravel())) == 20
    first = trimtab.load_policy(f"run/policies/step-{20 - lag}.safetensors")
    assert 2 * rows["action"][20, 0] == pytest.approx(first(rows["observation"][20, 0]), abs=1e-6)


@pytest.mark.slow
def test_overlap_resumes_exactly_with_a_block_in_flight(train):
    settings = {"overlap": True, "log_every": 10, "noise": {"kind": "ou"}}
    whole = train(out="whole", **settings)
    train(callback=lambda event: event.step == 90 and event.stop(), **settings)
    assert_same_agent(train(**settings).path, whole.path)
    losses = [[row.get("critic_loss") for row in metrics(p)] for p in (Path("run"), whole.path)]
    assert losses[0] == losses[1]


def test_statistics_are_those_of_all_observations_so_far(train):
    run = train(env=Spelling)
    seen, weights = replay(run.path)["observation"][:, 0, 1:], run.policy().weights
    np.testing.assert_allclose(weights["observation.mean"][1:], seen.mean(0), rtol=1e-4)
    np.testing.assert_allclose(weights["observation.scale"][1:], 1 / seen.std(0), rtol=1e-4)


def test_the_best_policy_keeps_the_statistics_of_its_own_step(train):
    class Peaks(Aim):
        def pay(self, action):
            return -abs(self.episode - 3)

    run = train(env=Aim, eval_env=Peaks, eval_every=50, keep_every=50)
    best, then = run.policy(best=True), trimtab.load_policy("run/policies/step-100.safetensors")
    assert best.about["step"] == 100
    assert best([0.3]) == then([0.3])
    assert best.weights["observation.mean"] != run.policy().weights["observation.mean"]


def test_metrics(train):
    run = train(env=Telling, log_every=96, log_info=["t", "missing"], eval_episodes=4)
    first, _, last = metrics(run.path)
    assert [first[key] for key in ("step", "episodes", "updates")] == [96, 12, 56]
    assert [first[key] for key in ("return", "length", "success_rate")] == [8, 8, 0.5]
    assert (last["eval_return"], last["eval_success_rate"]) == (8, 0.5)
    spent = [last[f"{name}_seconds"] for name in ("collect", "learn", "eval")]
    assert 0 < min(spent) <= sum(spent) < last["seconds"]
    assert min(first[key] for key in ("critic_loss", "episode_seconds", "memory_mb")) > 0
    assert "no number info['missing']" in (run.path / "log.txt").read_text()


def test_a_budget_in_episodes(train):
    record = train(env=Toy, steps=None, episodes=25, envs=1, replay={"capacity": 200}).record
    assert (record["status"], record["episodes"], record["steps"]) == ("finished", 25, 200)


def test_updates_and_intervals_count_transitions_whatever_the_environments(train):
    run = train(env=Toy, envs=32, block=1, steps=320, log_every=160, updates_per_step=0.25)
    assert [(row["step"], row["updates"]) for row in metrics(run.path)] == [(160, 30), (320, 70)]


def test_solving_needs_fresh_episodes_to_agree(train):
    record = train(env=Toy, solve_at=8, solve_window=3).record
    assert (record["status"], record["solved"]["steps"]) == ("solved", 24)
    doubted = train(env=Toy, solve_at=8, eval_env_kwargs={"length": 7}, out="doubted")
    assert doubted.record["status"] == "finished"
    assert "confirmation falls short of 8" in (doubted.path / "log.txt").read_text()
    with pytest.raises(trimtab.UsageError, match="no threshold"):
        train(env=Toy, solve_at="env", out="unknown")


def test_evaluation_caps_an_endless_episode_and_says_so(train):
    evaluation = train(env=Toy, env_kwargs={"length": -1}, eval_max_steps=50).evaluate(2)
    assert (evaluation.returns, evaluation.capped) == ([50, 50], [True, True])
    assert "eval_max_steps = 50" in str(evaluation)


@pytest.mark.slow
def test_parallel_evaluation_does_not_favor_short_episodes_and_no_seed_is_shared(train):
    seeds = []

    class Uneven(Toy):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            self.length = 1_000 if seed % 2 else 10
            return super().reset(seed=seed)

    for seed in 0, 1:
        events = []
        train(
            env=Uneven, envs=2, eval_episodes=12, seed=seed, out=f"{seed}", callback=events.append
        )
        played = events[-1].data
        assert played["lengths"] == [1_000 if seed % 2 else 10 for seed in played["seeds"]]
        assert (len(played["lengths"]), len(set(played["lengths"]))) == (12, 2)
    seeds = [seed for seed in seeds if seed > 200]  # The checks before a run use small ones.
    # The policy and its two rivals meet each evaluation episode, and nothing else is played twice.
    assert sorted(Counter(Counter(seeds).values()).items())[1:] == [(3, 24)]
    assert len(set(seeds)) > 24


def test_an_instance_is_evaluated_between_its_episodes_and_continued_from_python(train):
    env = Spelling()
    run = train(env=env, eval_every=30, steps=320)
    positions = replay(run.path)["position"].ravel().tolist()
    assert positions[:160] == [step % 8 for step in range(160)]
    assert [row["step"] for row in metrics(run.path)][:3] == [0, 32, 64]
    assert run.evaluate(1).mean == 36
    with pytest.raises(trimtab.UsageError, match="Pass it again from Python"):
        trimtab.resume("run", steps=300)


def test_repeating_is_a_no_op_and_more_steps_continue(train):
    env = "toys:Aim"
    before = (train(env=env).path / "policy.safetensors").stat().st_mtime_ns
    assert (train(env=env).path / "policy.safetensors").stat().st_mtime_ns == before
    rows = replay(Path("run"))["reward"]
    longer = trimtab.resume("run", steps=300, quiet=True)
    assert (replay(longer.path)["reward"][:200] == rows).all()
    assert_same_agent(longer.path, train(env=env, steps=300, out="whole").path)
    with pytest.raises(trimtab.UsageError, match="already at step 300"):
        trimtab.resume("run", steps=250)


@pytest.mark.slow
def test_a_larger_budget_keeps_what_the_preset_chose_for_the_first():
    def train(steps, out):
        own = {"warmup": 9_990, "hidden": [8], "eval_every": 0, "max_episode_steps": 8}
        return trimtab.train("td3", "toys:Toy", steps=steps, out=out, quiet=True, **own)

    assert train(10_000, "whole").record["job"]["envs"] == 2
    train(200, "run")
    longer = train(10_000, "run")
    assert (longer.record["steps"], longer.record["job"]["envs"]) == (10_000, 1)


def test_a_rate_that_has_fallen_to_zero_needs_a_new_horizon(train):
    train("ppo", "toys:Toy", final_rate=0)
    with pytest.raises(trimtab.UsageError, match="--horizon 400"):
        trimtab.resume("run", steps=400)
    with pytest.raises(trimtab.UsageError, match="length is not known"):
        trimtab.resume("run", episodes=50)
    assert trimtab.resume("run", steps=400, horizon=400, quiet=True).record["steps"] == 400


def test_the_stored_config_reruns_as_it_is(train):
    run = train(env="toys:Aim", seed=3)
    again = trimtab.train(config=run.path / "config.toml", out="again", quiet=True)
    assert_same_agent(run.path, again.path)


def test_starting_from_another_run(train):
    first = train(env=Aim, out="first")
    own = {"seed": 1, "eval_every": 200, "keep_every": 1_000, "noise.scale": 0.1}
    second = train(env=Aim, init_from=first.path, **own)
    ours, theirs = saved_state(second.path), saved_state(first.path)
    assert ours["moments/blocks"] == 2 * theirs["moments/blocks"]
    assert ours["learner/critics/optimizer/count"] == 160
    early = replay(second.path)
    intended = [first.policy()(observation) for observation in early["observation"][:40, 0]]
    assert np.std(early["action"][:40, 0] - intended) < 0.15
    for name, value in {
        "hidden": [8],
        "activation": "elu",
        "normalize_observations": False,
    }.items():
        with pytest.raises(trimtab.UsageError, match=f"same algorithm and networks.*{name} is"):
            train(env=Aim, init_from=first.path, out="other", **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_warm_start_may_add_or_drop_the_prediction(train, before, after):
    first = train(env=Aim, out="first", prediction=before)
    second = train(env=Aim, init_from=first.path, prediction=after, steps=2)
    name = "learner/critics/weights/q0/value.weight"
    assert np.array_equal(saved_state(second.path)[name], saved_state(first.path)[name])


def test_a_warm_start_needs_atoms_that_stand_for_the_same_values(train):
    first = train(env=Toy, atoms=5, value_range=[0, 9], steps=8, out="first")
    with pytest.raises(trimtab.UsageError, match="value_range"):
        train(env=Toy, atoms=5, value_range=[0, 90], init_from=first.path)


def test_ppo_starts_from_a_run_with_other_environments(train):
    first = train("ppo", "toys:Aim", final_rate=0, out="first")
    second = train("ppo", "toys:Aim", init_from=first.path, envs=2, steps=2)
    assert second.policy()([0]) == first.policy()([0]) != 0


def test_a_run_that_lost_its_checkpoint_is_not_started_again(train):
    policy = (train(env=Toy).path / "policy.safetensors").read_bytes()
    shutil.rmtree("run/checkpoint")
    with pytest.raises(trimtab.UsageError, match="a policy but no checkpoint"):
        train(env=Toy, steps=300)
    assert Path("run/policy.safetensors").read_bytes() == policy


def test_folders_with_other_contents_are_refused_and_left_alone(train):
    train(env=Toy)
    with pytest.raises(trimtab.UsageError, match=r"discount: 0\.99 there, 0\.5 now"):
        train(env=Toy, discount=0.5)
    Path("thesis").mkdir()
    Path("thesis/config.toml").write_text("mine = 1")
    with pytest.raises(trimtab.UsageError, match=r"holds other files \(config\.toml\)"):
        train(env=Toy, out="thesis")
    assert [path.read_text() for path in Path("thesis").iterdir()] == ["mine = 1"]


def test_provenance_has_the_commit_and_whether_the_tree_was_clean(train):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    git("init", "-q")
    git("commit", "--allow-empty", "-m", "Start")
    Path("notes.txt").touch()
    record = train(out="dirty").record
    assert record["git"] == {"commit": git("rev-parse", "HEAD"), "clean": False}
    Path("notes.txt").unlink()
    assert train().record["git"]["clean"]


def test_an_absent_gpu_is_an_error(train):
    import jax

    if jax.default_backend() == "gpu":
        pytest.skip("there is one")
    with pytest.raises(trimtab.UsageError, match="JAX finds none"):
        train(device="gpu")
