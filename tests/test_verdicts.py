"""What a run, an evaluation and a sweep say of a policy, and which policy they prefer."""

import json
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import metrics, replay
from toy_teams import Game
from toys import Toy

import trimtab
from trimtab.cli.main import main
from trimtab.core.randomness import Stream
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Evaluation, episode_seeds, evaluate
from trimtab.monitor.references import blind_actors
from trimtab.monitor.shortfall import best_standing
from trimtab.monitor.standing import Standing, ranked
from trimtab.monitor.verdict import Advantage, Verdict, confirm


class Fixed:
    chain = None

    def __init__(self, action):
        self.action = action

    def act_in(self, interface, observations):
        return np.full((len(observations), 1), self.action, np.float32)


def played(env, action, episodes=10, copies=1, **settings):
    with closing(Source(env, **settings).open(copies)) as simulators:
        return evaluate(Fixed(action), simulators, range(episodes), 1_000)


def log(run):
    return (run.path / "log.txt").read_text(encoding="utf-8")


class Overflowing(Toy):
    """Pays for a high action. In each third episode, that passes a limit and breaks the model."""

    def reset(self, *, seed=None, options=None):
        self.has_storm, self.level = seed % 3 == 0, 0.0
        return super().reset(seed=seed)

    def pay(self, action):
        self.level += self.has_storm * (action[0] > -0.5)
        if self.level > 3:
            raise RuntimeError("it overflows")
        return float(action[0]) - 1

    def info(self):
        return {"level": self.level}


def shut(observation):
    return [-1.0]


@pytest.mark.parametrize(("copies", "workers"), [(1, 0), (4, 0), (4, 2)])
def test_a_failed_episode_counts_with_its_steps_and_breaches(copies, workers):
    ours = played(Overflowing, 0, 9, copies, workers=workers, limits=("level < 1.5",))
    assert ours.seeds == list(range(9))
    assert (ours.failures, ours.breaches) == ([1, 0, 0] * 3, [2, 0, 0] * 3)
    assert (ours.returns, ours.lengths) == ([-3, -8, -8] * 3, [3, 8, 8] * 3)
    assert "no return, as the simulator failed in 3 of 9" in str(ours)
    assert "3 of 9 failed in the simulator" in ours.endings
    assert "it overflows" in ours.endings


def test_no_claim_rests_on_failed_episodes():
    ours, theirs = (played(Overflowing, a, limits=("level < 9",)) for a in (0, -1))
    assert min(np.subtract(ours.returns, theirs.returns)) > 0
    assert Advantage.of(ours, theirs) == Advantage(None, None, None, "failures")
    assert ours.breach_bound is None
    assert theirs.breach_bound == pytest.approx(0.2589, abs=1e-4)  # 0.7411 ** 10 is 5%.
    assert not confirm(lambda count: played(Overflowing, 0, count), -100, 20)[0]
    assert Standing.of(theirs).outranks(Standing.of(ours))


def test_a_failed_reset_is_no_episode_and_a_simulator_that_is_down_is_an_error():
    class Shy(Toy):
        def reset(self, *, seed=None, options=None):
            assert seed != 1
            return super().reset(seed=seed)

    class Down(Toy):
        def pay(self, action):
            raise OSError("no licence")

    assert played(Shy, 0, 3).returns == [8, 8, 8]
    with pytest.raises(trimtab.RunError, match="no licence"):
        played(Down, 0)


def test_train_and_eval_say_so_too(train, capsys):
    class Later(Overflowing):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=1)

    task = {"eval_env": f"{__file__}:Overflowing", "baseline": f"{__file__}:shut"}
    run = train(env=Later, steps=8, eval_episodes=12, solve_at=-100, limits="level < 9", **task)
    assert run.record["status"] == "finished"
    assert run.record["verdict"]["against"]["baseline"]["outcome"] == "failures"
    assert main(["eval", "run"]) == 0
    for text in log(run), capsys.readouterr().out:
        assert "cannot be ranked with the baseline, as the simulator failed" in text
        assert "beats" not in text


@pytest.mark.parametrize(
    ("mean", "is_solved", "episodes"), [(-0.1, False, 20), (0.1, False, 20), (0.25, True, 160)]
)
def test_a_confirmation_takes_episodes_until_its_interval_decides(mean, is_solved, episodes):
    class Even(Toy):
        def pay(self, action):
            return (mean + (-1) ** self.episode) / self.length

    found, evaluation = confirm(lambda count: played(Even, 0, count), 0, 20)
    assert (found, len(evaluation.returns)) == (is_solved, episodes)


class Tripping(Toy):
    """Each step costs. An action above `edge` ends the episode, with a last reward of `last`."""

    def __init__(self, last=-12.0, edge=-0.1, length=40, info=None, soonest=3):
        super().__init__(length)
        self.last, self.edge, self.said, self.soonest = last, edge, info or {}, soonest

    def step(self, action):
        self.t += 1
        is_over = action[0] > self.edge and self.t >= self.soonest
        reward = self.last if is_over else -1.0
        return self.observe(), reward, is_over, self.t == self.length, self.said


@pytest.mark.parametrize(
    ("kwargs", "is_an_escape"),
    [
        ({"last": -12}, True),
        ({"last": -1, "info": {"is_success": False}}, True),
        ({"last": -1}, False),  # As MountainCar's goal,
        ({"last": 0}, False),  # and Acrobot's.
        ({"last": -1.2}, False),  # A small charge for how it arrives.
        ({"last": -10, "info": {"is_success": True}}, False),
    ],
)
def test_ending_early_wins_only_where_the_end_is_a_goal(kwargs, is_an_escape):
    short, long = (played(Tripping, action, env_kwargs=kwargs) for action in (1, -1))
    assert short.mean > long.mean
    for order in [short, long], [long, short]:
        assert ranked(order, Standing.of)[0] is (long if is_an_escape else short)
    assert Advantage.of(short, long, True).outcome == ("ends early" if is_an_escape else "beats")
    # The user's own controller shows that such an ending is to be avoided.
    assert (Advantage.of(short, long).outcome == "beats") == any(short.successes)
    for ours, theirs in (short, long), (long, short):
        text = Verdict(ours, {"nothing": theirs}).as_dict()["text"]
        assert ("The reward pays for ending early" in text) == is_an_escape
    assert confirm(lambda _: short, -30, 10, longest=40)[0] != is_an_escape
    assert confirm(lambda _: short, -30, 10, long)[0] == any(short.successes)
    assert confirm(lambda _: short, -30, 10, longest=3)[0]  # A deadline is no early end.
    text = Verdict(short, {"random": short, "nothing": long}).as_dict()["text"]
    assert ("The reward pays for ending early" in text) != any(short.successes)


def test_a_goal_with_a_charge_on_arrival_beats_a_slower_way_there():
    fast, slow, idle = (
        played(Tripping, action, env_kwargs={"last": -4, "soonest": soonest})
        for action, soonest in [(1, 5), (1, 30), (-1, 5)]
    )
    assert Advantage.of(fast, slow).outcome == "beats"
    assert ranked([idle, slow, fast], Standing.of) == [fast, slow, idle]


def test_a_task_is_not_solved_if_the_closing_episodes_meet_a_failure(train):
    seeds = episode_seeds(0, Stream.EVALUATION_EPISODES, 20)[6:]

    class Late(Toy):
        def reset(self, *, seed=None, options=None):
            self.breaks = seed in seeds
            return super().reset(seed=seed)

        def pay(self, action):
            assert not (self.breaks and self.t == 2)
            return float(action[0] > -1)

    run = train(env=Late, baseline=shut, solve_at=8, eval_episodes=6, steps=100)
    assert "not solved after all" in log(run)
    assert run.record["standing"]["failure_rate"] > 0
    assert (run.record["status"], run.record["steps"]) == ("finished", 100)


def test_one_trip_does_not_undo_many_successes():
    wins, trips, idles = (
        played(Tripping, action, count, env_kwargs={"info": {"is_success": won}})
        for action, count, won in [(1, 19, True), (1, 1, False), (-1, 20, False)]
    )
    mostly = Evaluation.joined([wins, trips])
    assert Standing.of(mostly).outranks(Standing.of(idles))
    assert "ending early" not in " ".join(Verdict(mostly, {"nothing": idles}).lines)
    assert confirm(lambda _: mostly, -30, 20, idles, 40)[0]
    together = Standing.mean([Standing.of(wins), Standing.of(trips)])
    assert together == pytest.approx(Standing(-14, 0, 0, 3, 0.5, 3, -1, -12, True))


def test_a_team_that_crashes_has_terminated():
    for is_over in False, True:
        with closing(Source(Game, {"length": 3, "terminates": is_over}).open(2)) as simulators:
            actor = blind_actors(simulators, 0)["nothing"]
            assert evaluate(actor, simulators, [0, 1], 99).terminated == [is_over] * 2


def test_limits_are_not_kept_by_falling_at_once():
    falls = Standing.of(played(Toy, 0, env_kwargs={"terminates": True}))
    brushes, keeps = Standing(500, 0.01, length=500), Standing(400, length=500)
    assert ranked([falls, brushes, keeps], lambda each: each) == [keeps, brushes, falls]


def test_the_best_is_not_an_untrained_policy_that_trips(train, capsys):
    run = train(env=Tripping, env_kwargs={"last": -20}, steps=600, eval_every=300, discount=0.9)
    rows = [row for row in metrics(run.path) if "eval_return" in row]
    assert (rows[0]["eval_return"], rows[-1]["eval_return"]) == (-22, -40)
    assert best_standing(run.path)[0].score == -40
    assert "The reward pays for ending early: episodes that last" in log(run)
    assert main(["export", "run", "policy.c"]) == 0
    assert "--best" not in log(run) + capsys.readouterr().out


def test_a_reward_that_pays_for_putting_off_success_is_named():
    class Lingering(Toy):
        def __init__(self, bonus):
            super().__init__(length=30)
            self.bonus = bonus

        def step(self, action):
            observation, reward, _, is_late, _ = super().step(action)
            won = bool(action[0] > 0)
            return observation, reward + self.bonus * won, won, is_late, {"is_success": won}

    for bonus in 5, 50:
        waits, wins = (played(Lingering, a, env_kwargs={"bonus": bonus}) for a in (-1, 1))
        for verdict in Verdict(waits, {"random": wins}), Verdict(waits, {}, (), [(1 + bonus, 1)]):
            assert "30 steps on average" in verdict.lines[0]
            assert "0% ended in success" in verdict.lines[0]
            assert ("putting off success" in " ".join(verdict.lines)) == (bonus == 5)


class Picky(Toy):
    """Pays the square of the action's distance from the middle, so any other action does better."""

    action_space = spaces.Box(0, 2, (1,))

    def pay(self, action):
        return float(action[0] - 1) ** 2


def test_a_run_ends_by_comparing_with_random_and_fixed_actions():
    run = trimtab.train("td3", Picky, steps=4, warmup=40, hidden=[16], batch_size=16, quiet=True)
    against = run.record["verdict"]["against"]
    assert {name: each["return"] for name, each in against.items()} == pytest.approx(
        {"random": 8 / 3, "nothing": 8, "midpoint": 0}, abs=0.6
    )
    assert [against[name]["outcome"] for name in ("random", "nothing")] == ["loses", "loses"]
    assert log(run).endswith("with a policy that is worse than random actions and doing nothing.\n")
    assert run.record["verdict"]["text"].startswith("Episodes last 8 steps on average: 6 of 6")


@pytest.mark.parametrize(
    ("space", "nothing"),
    [
        (spaces.Box(-1, 3, (1,)), [0]),
        (spaces.Box(20, 40, (1,)), [20]),
        (spaces.Discrete(5, start=-2), 0),
    ],
)
def test_doing_nothing_is_the_action_nearest_to_zero(space, nothing):
    with closing(Source(type("Other", (Toy,), {"action_space": space})).open(1)) as simulators:
        interface = simulators.description.interface
        sent = blind_actors(simulators, 0)["nothing"].act_in(interface, np.zeros((1, 1)))
        assert interface.bounds.decode(sent)[0].tolist() == nothing


class Rare(Toy):
    """The higher action earns a little more, but for a disaster in every fortieth episode."""

    def pay(self, action):
        return float(action[0] > -0.5) * (-100 if self.episode % 40 == 0 else 1)


@pytest.mark.slow
def test_a_win_must_hold_on_more_episodes(train, capsys):
    train(env=f"{__file__}:Rare", steps=8)
    for words, outcome in ([], "unclear"), (["--episodes", "20"], "beats"):
        assert main(["eval", "run", "--baseline", f"{__file__}:shut", "--json", *words]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["verdict"]["against"]["baseline"]["outcome"] == outcome
    task = {"baseline": shut, "eval_episodes": 6, "steps": 1_600, "warmup": 1_600}
    run = train(env=Rare, out="again", **task)
    assert run.record["verdict"]["against"]["baseline"]["outcome"] == "unclear"


@pytest.mark.parametrize(
    "settings",
    [{}, {"length": -1}, {"length": 230}, {"baseline": shut}, {"solve_at": 9}, {"eval_every": 50}],
    ids=lambda settings: "".join(settings) or "defaults",
)
def test_every_step_of_an_instance_counts(settings):
    rig, small = Toy(settings.pop("length", 8)), {"hidden": [16], "batch_size": 16, "block": 4}
    settings |= small | {"steps": 1_000, "warmup": 40, "quiet": True, "out": "run"}
    run = trimtab.train("td3", rig, **settings)
    assert run.record["steps"] == rig.total <= 1_000
    learned = run.record["training_steps"]
    assert learned - 4 < len(replay(run.path)["reward"]) <= learned
    assert learned > 700 or "eval_every" in settings
    assert run.record["eval_return"] in (rig.length, None)
    assert run.record["eval_return"] or rig.length < 0 or "eval_every" in settings
    assert trimtab.train("td3", rig, **settings).record == run.record


def test_an_instance_is_not_judged_on_part_of_an_episode_or_driven_blindly(train):
    class Rig(Toy):
        def pay(self, action):
            actions.append(float(action[0]))
            return -1.0

    rig, actions = Rig(20), []
    for steps in 200, 205:
        run = train(env=rig, steps=steps)
        assert run.record["eval_return"] == best_standing(run.path)[0].score == -20
    actions.clear()
    train(env=Toy, eval_env=rig, out="other")
    assert (len(actions), len(set(actions))) == (20, 1)


def test_an_evaluation_keeps_credentials_out_of_its_errors(train):
    class Remote(Overflowing):
        def __init__(self, api_key):
            super().__init__()
            self.api_key = api_key

        def pay(self, action):
            assert self.t < 8 or not self.has_storm, f"{self.api_key} has expired"
            return 0.0

    run = train(env=Toy, steps=8)
    errors = run.evaluate(env=Remote, env_kwargs={"api_key": "hunter22"}).errors
    assert "has expired" in "".join(errors)
    assert "hunter22" not in "".join(errors)


def test_a_bare_policy_needs_its_wrappers_or_a_confirmation(train):
    def doubled():
        return gymnasium.wrappers.TransformObservation(Toy(), lambda x: 2 * x, None)

    def other():
        return gymnasium.wrappers.RescaleAction(Toy(), -1, 1)

    Path("p.safetensors").write_bytes((train(env=doubled).path / "best.safetensors").read_bytes())
    bare = trimtab.Run("p.safetensors")
    assert bare.evaluate(1, env=doubled).mean == 8
    for env in Toy, other:
        with pytest.raises(trimtab.UsageError, match="behind TransformObservation"):
            bare.evaluate(1, env=env)
    with pytest.raises(trimtab.UsageError, match="behind TransformObservation"):
        train(env=Toy, init_from="p.safetensors", out="new")
    assert not Path("new").exists()
    assert main(["eval", "p.safetensors", "--env", "toys:Toy", "--accept-changed-env"]) == 0
    assert train(env=Toy, init_from="p.safetensors", out="new", accept_changed_env=True)


class Greedy(Toy):
    """Pays the action, and shows it as a level."""

    action_space = spaces.Box(0, 8, (1,))

    def pay(self, action):
        self.level = float(action[0])
        return self.level

    def info(self):
        return {"level": self.level}


@pytest.mark.slow
def test_a_sweep_ranks_as_a_run_does_and_shows_breaches(capsys):
    job = f"algorithm = 'td3'\nenv = '{__file__}:Greedy'\nsteps = 4\nseeds = 1\nhidden = [16]\n"
    grid = "[sweep]\nconfirm_seeds = 1\n[sweep.grid]\naction_high = [8, 2]\n"
    Path("s.toml").write_text(f"{job}batch_size = 16\nlimits = ['level < 2']\n{grid}")
    assert main(["sweep", "s.toml", "--out", "s", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    greedy, careful = record["trials"]
    assert greedy["score"] > careful["score"]
    assert (greedy["breach_rate"], careful["breach_rate"]) == (1, 0)
    assert record["best"][0]["point"] == {"action_high": 2}
    assert Path("s/report.html").read_text("utf-8").count("breached a limit in 100.00%") == 2
