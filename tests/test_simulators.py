"""Simulators as people write them: shared state, failing solvers, wrappers, forgotten resets."""

import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import assert_same_agent, replay
from toy_plants import Stepping
from toy_teams import Game
from toys import Reach, Slide, Spelling, Toy, Unrepeatable

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.setup import prepare
from trimtab.cli.main import main
from trimtab.config.request import Config
from trimtab.envs.checks.endings import EndingCheck
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.episodes import Ending
from trimtab.envs.source import Source
from trimtab.store.folder import RunFolder

WORLD = {}
SEED = 1
"""Its first episodes are sound, as a failure at the very start stops a run."""


def log_of(run):
    return (run.path / "log.txt").read_text()


class Shared(Slide):
    x = property(lambda self: WORLD["x"], lambda self, value: WORLD.update(x=value))


class Noisy(Slide):
    def observe(self):
        return super().observe() + np.random.default_rng().normal(0, 0.01, 2)


class SharedAndNoisy(Shared, Noisy):
    pass


class Clock(Slide):
    def reset(self, **arguments):
        time.sleep(0.005)
        return super().reset(**arguments)

    def observe(self):
        return np.array([self.x, time.perf_counter()])


class Once(Slide):
    def __init__(self):
        super().__init__()
        assert WORLD.setdefault("licence", self) is self


class OnDisk(Slide):
    x = property(
        lambda self: float(Path("plant").read_text()),
        lambda self, value: Path("plant").write_text(str(value)),
    )


class NoisyOnDisk(OnDisk, Noisy):
    pass


class Rig(Noisy):
    """All copies drive one plant, which a reset leaves as it is."""

    x = property(lambda self: WORLD.get("rig", 0.0), lambda self, value: WORLD.update(rig=value))

    def reset(self, **arguments):
        self.t, self.goal, self.x = 0, 0.0, 0.5 * self.x
        return self.observe(), {}


class Touching(Noisy):
    """A sensor is pressed for the first five steps, and then reads what it does at a reset."""

    def observe(self):
        return super().observe() + np.array([0, 50 * (0 < self.t <= 5) - self.goal])


class Fluke(Slide):
    """One of its episodes differs a little, as happens in Box2D."""

    def __init__(self, episode):
        super().__init__()
        self.left = episode

    def reset(self, **arguments):
        self.left -= 1
        return super().reset(**arguments)

    def observe(self):
        return super().observe() + 0.01 * (self.left == 0)


@pytest.mark.slow
def test_copies_that_share_state_get_processes_and_true_rows(train):
    run = train(env=Shared, envs=2, eval_every=50)
    assert "each gets a process" in log_of(run)
    assert_same_agent(run.path, train(env=Slide, envs=2, out="plain").path)


@pytest.mark.parametrize(
    ("env", "is_shared"),
    [
        (SharedAndNoisy, True),
        (Rig, True),
        (Once, True),
        (Touching, False),
        (Clock, False),
        (Noisy, False),
        (Unrepeatable, False),
        (Spelling, False),
        (Game, False),
    ],
)
def test_sharing_is_told_from_chance(env, is_shared):
    preflight = Preflight(Source(env))
    preflight.finish()
    assert preflight.source.isolated == is_shared


@pytest.mark.parametrize("episode", range(1, 9))
def test_one_odd_episode_shows_neither_sharing_nor_an_ignored_seed(episode):
    preflight = Preflight(Source(partial(Fluke, episode)))
    preflight.try_seeds()
    preflight.finish()
    assert preflight.findings == []


class Tuned(Shared):
    def pay(self):
        return WORLD.get("gain", 1) * super().pay()


@pytest.mark.parametrize("case", ["changed module", "cannot be sent"])
def test_one_copy_stands_in_where_a_process_would_run_something_else(monkeypatch, case):
    monkeypatch.setitem(WORLD, "gain", 2)
    lock = threading.Lock()
    job, _ = opened(Tuned if case == "changed module" else lambda: lock and Tuned())
    assert (job.source.is_instance, job.source.isolated, job.config["envs"]) == (True, False, 1)
    if case == "cannot be sent":
        with pytest.raises(trimtab.UsageError, match="envs = 1"):
            opened(lambda: lock and Tuned(), envs=2)


def test_a_simulator_that_seems_shared_between_processes_trains_as_one_copy(train):
    run = train(env=NoisyOnDisk, eval_every=30)
    assert "a single copy is used" in log_of(run)
    rows = run.transitions()
    moved = np.clip(rows["observation"][:, 0] + 0.2 * rows["action"][:, 0], -2, 2)
    np.testing.assert_allclose(rows["next_observation"][:, 0], moved, atol=0.1)


@pytest.mark.parametrize("env", [OnDisk, lambda: SyncVectorEnv([Shared, Shared])])
def test_sharing_that_processes_cannot_end_is_refused(train, env):
    with pytest.raises(trimtab.UsageError, match="drive one simulator"):
        train(env=env)
    assert not Path("run").exists()


class Solver(Slide):
    """Fails in a share of its seeded episodes: at step 7, or where `at` says."""

    def __init__(self, share=0.06, at=7, nan=False, after=0):
        super().__init__()
        self.share, self.at, self.nan, self.after = share, at, nan, after

    def reset(self, *, seed=None, options=None):
        self.is_doomed = np.random.default_rng(seed + 1).random() < self.share
        self.is_doomed &= self.total >= self.after
        return super().reset(seed=seed)

    def observe(self):
        if self.is_doomed and self.t == self.at:
            if self.nan:
                return np.full(2, np.nan)
            raise ArithmeticError("no convergence")
        return np.array([self.x, self.t])


@pytest.mark.parametrize("kwargs", [{}, {"at": 0}, {"at": 1}, {"nan": True}])
def test_a_failing_solver_costs_an_episode(train, kwargs):
    run = train(env=Solver, env_kwargs=kwargs, envs=2, steps=2_000, seed=SEED)
    rows = replay(run.path)
    assert (rows["observation"][..., 1] == rows["position"]).all()
    assert (rows["next_observation"][..., 1] == rows["position"] + 1).all()
    assert not rows["terminated"].any()
    failed = run.record["failed_episodes"]
    assert 0 < failed == log_of(run).count("That episode ends as truncated")
    if "at" not in kwargs:
        assert ((rows["position"][:-1] == 5) & (rows["position"][1:] == 0)).sum() == failed


@pytest.mark.slow
def test_failures_change_nothing_across_workers_and_a_resume(train):
    settings = {"env": Solver, "envs": 2, "steps": 2_000, "seed": SEED}
    whole = train(out="whole", **settings)
    train(callback=lambda event: event.step == 1_000 and event.stop(), **settings)
    run = train(workers=2, **settings)
    assert_same_agent(whole.path, run.path)
    assert run.record["failed_episodes"] == whole.record["failed_episodes"]
    result = run.evaluate(50)
    assert result.lengths == [6 if failed else 25 for failed in result.failures]
    assert f"failed in {sum(result.failures)} of 50" in str(result)


@pytest.mark.slow
def test_many_failures_stop_the_run(train):
    with pytest.raises(trimtab.RunError, match=r"no convergence.*too many failures"):
        train(env=Solver, env_kwargs={"share": 0.4, "after": 1}, steps=2_000)
    with pytest.raises(trimtab.RunError, match=r"At step 7, .*no convergence"):
        train(env=Solver, env_kwargs={"share": 1}, out="always")


class Counter(Slide):
    t = 0

    def reset(self, **arguments):
        t, result = self.t, super().reset(**arguments)
        self.t = t
        return result


@pytest.mark.parametrize("env", [Counter, Counter()])
def test_a_reset_that_forgets_the_clock_stops_the_run(train, env):
    with pytest.raises(trimtab.UsageError, match=r"Have reset\(\) set back"):
        train(env=env)


@pytest.mark.parametrize(
    ("env", "warning"),
    [(partial(Toy, terminates=True), "time limit as truncated"), (Noisy, "same seed"), (Toy, "")],
)
def test_train_makes_the_cheap_checks(train, env, warning):
    log = log_of(train(env=env, steps=60))
    assert warning in log
    assert log.count("Warning") == bool(warning)


class Deadline(Slide):
    def step(self, action):
        observation, reward, _, is_due, info = super().step(action)
        return observation, reward, is_due, False, info


class Countdown(Deadline):
    def observe(self):
        return np.array([self.x, 25 - self.t])


@pytest.mark.parametrize(("env", "is_told"), [(Deadline, True), (Countdown, False)])
def test_a_deadline_needs_a_clock(train, capsys, env, is_told):
    assert log_of(train(env=env)).count("add the time left to the observation") == is_told
    main(["check", f"{__name__}:{env.__name__}", "--seconds", "0.1"])
    assert ("time left" in capsys.readouterr().out) == is_told


@pytest.mark.parametrize(
    ("lengths", "levels"),
    [([2, 1, 2, 2] * 5, []), ([6, 6, 5, 6] + [4] * 16, []), ([9] + [1] * 19, ["warning"])],
)
def test_a_task_that_is_easy_to_fail_is_not_stopped(lengths, levels):
    endings, found = [], []
    check = EndingCheck(endings, Source(Slide).describe(Slide()), 0, False)
    for length in lengths:
        endings.append(Ending(length, True, False))
        found += check()
    assert [each.level for each in found] == levels


class Barometer(Noisy):
    def observe(self):
        return super().observe() + np.array([0, 1e7])


def opened(env, folder=None, **settings):
    """All that `train` does before it compiles."""
    asked = Config.gather(None, {"algorithm": "td3", "env": env} | settings)
    with as_guest(), ExitStack() as stack:
        return prepare(open_job(asked, RunFolder(Path("new")), None, False, stack), folder, stack)


@pytest.mark.parametrize("kind", [Slide, Noisy, Barometer])
def test_the_checks_take_few_steps_of_an_instance(kind):
    job, _ = opened(rig := kind(), memory=True)
    assert 0 < rig.total <= 42
    assert job.probe.description.interface.origins.any() == (kind is Barometer)


@pytest.mark.parametrize(
    ("follow", "record", "columns"),
    [
        ({}, None, (1,)),
        ({"observation[0]": "observation[2]"}, None, (2,)),
        ({"observation[0]": 4}, None, ()),
        ({"observation[0]": 4}, {}, (1,)),  # It began before setpoints were recorded.
        ({}, {"setpoints": [2]}, (2,)),
    ],
)
def test_setpoints_are_those_recorded_or_else_stated_or_else_found(follow, record, columns):
    if folder := None if record is None else Path("run"):
        folder.mkdir()
        RunFolder(folder).update_record(status="stopped", **record)
    _, setup = opened(Stepping, folder, memory=True, horizon=8_000, follow=follow)
    assert setup.agent.setpoints == columns


def test_a_run_records_its_setpoints(train):
    assert train(env=Stepping, memory=True, horizon=8_000).record["setpoints"] == [1]


def test_eval_says_when_it_cannot_repeat(train, capsys):
    run = train(env=Slide, steps=8)
    for env, says in ("toys:Slide", False), (f"{__name__}:Noisy", True):
        assert main(["eval", str(run.path), "--env", env, "--episodes", "1"]) == 0
        assert ("cannot repeat" in capsys.readouterr().err) == says


def test_actions_that_are_all_fixed_are_refused(train):
    with pytest.raises(trimtab.UsageError, match="equal bounds"):
        train(action_low=1, action_high=1)


@pytest.mark.parametrize(
    "env",
    [
        lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Slide()), 9),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Slide])),
        lambda: SyncVectorEnv([lambda: wrappers.NormalizeObservation(Slide())]),
    ],
)
def test_statistics_in_a_wrapper_are_refused(train, env):
    with pytest.raises(trimtab.UsageError, match="normalize_observations"):
        train(env=env)


class Delay(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(0.5 * action)


def test_wrappers_inside_a_factory_are_named(train, capsys):
    def factory():
        env = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(1))
        return Delay(wrappers.RecordEpisodeStatistics(wrappers.TransformReward(env, abs)))

    run = train(env=factory, steps=8)
    assert run.policy().about["wrappers"] == ["RescaleAction", "Delay"]
    assert main(["export", str(run.path), "p.c"]) == 0
    assert "RescaleAction, Delay" in capsys.readouterr().out
    assert "RescaleAction, Delay" in Path("p.h").read_text()


class MovingGoal(Reach):
    def step(self, action):
        self.t += 1
        self.point = self.point + 0.3 * action
        return (
            self.observe(),
            self.compute_reward(self.point, self.goal, {}),
            False,
            self.t == 10,
            {},
        )

    def compute_terminated(self, achieved, desired, info):
        if (np.linalg.norm(achieved - desired, axis=-1) < 0.1).any():
            self.goal = self.goal + 1
        return np.zeros(achieved.shape[:-1], bool)


def test_relabeling_leaves_an_instances_goal_alone(train):
    rows = replay(train(env=MovingGoal(), hindsight={"kind": "future"}).path)
    assert (rows["observation"][..., 2:4] == rows["next_observation"][..., 2:4]).all()
    bound = MovingGoal()
    bound.device = threading.Lock()  # It cannot be copied.
    with pytest.raises(trimtab.UsageError, match="changes the goal"):
        train(env=bound, hindsight={"kind": "future"}, out="other")


def test_a_vector_without_shared_memory_gives_true_rows(train):
    env = AsyncVectorEnv([partial(Spelling, 3)] * 2, shared_memory=False)
    rows = replay(train(env=env, eval_env=Spelling).path)
    env.close()
    assert (rows["next_observation"] == rows["observation"] + [0, 0, 1]).all()


class Worsening(Toy):
    wage = 10.0

    def pay(self, action):
        return Worsening.wage


def test_a_last_policy_far_below_the_best_is_said_to_be(train, capsys, monkeypatch):
    def cut_wage(event):
        monkeypatch.setattr(Worsening, "wage", 10.0 if event.step < 150 else 3.0)

    run = train(env=Worsening, eval_every=100, callback=cut_wage)
    assert "--best" in log_of(run)
    for options in [], ["--best"]:
        assert main(["export", str(run.path), "p.c", "--force", *options]) == 0
        assert ("scored 24, far below the best" in capsys.readouterr().out) != bool(options)
    assert "--best" not in log_of(train(env=Toy, eval_every=100, out="steady"))
