"""A policy with a GRU, and a student of a teacher."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from controllers import InC, InOnnx
from gymnasium import spaces
from helpers import assert_same_agent, metrics, replay
from test_export_targets import PLAIN
from test_export_targets import by_hand as with_weights
from toy_plants import Tank, episode
from toys import Toy, box

import trimtab
from trimtab.agent.preprocessor import Preprocessor
from trimtab.agent.recurrence import Recurrence
from trimtab.agent.teaching import Teacher, Teaching
from trimtab.core.backend import jax, jnp
from trimtab.core.types import Batch, Clock, Link, Spec, Transition
from trimtab.export import export
from trimtab.learners.ppo import PPO, Extras
from trimtab.nets.gru import GRU
from trimtab.nets.network import Network
from trimtab.policy.chain import Chain
from trimtab.policy.file import save_policy
from trimtab.policy.stages import Filters, LastAction, with_stages
from trimtab.replay.rollout import Rollout
from trimtab.replay.rows import Store
from trimtab.spaces.layout import Layout

SMALL = {"recurrent": True, "recurrent_width": 6, "sequence": 4}


def by_hand(weights, x, h):
    """The equations of torch.nn.GRUCell."""
    own = x @ weights["gru.input.weight"] + weights["gru.input.bias"]
    (xr, xz, xn), (hr, hz, hn) = (
        np.split(each, 3, -1)
        for each in (own, h @ weights["gru.state.weight"] + weights["gru.state.bias"])
    )
    reset, update = (1 / (1 + np.exp(-each)) for each in (xr + hr, xz + hz))
    return (1 - update) * np.tanh(xn + reset * hn) + update * h


def test_one_update_of_the_gru_matches_float64():
    rng, network = np.random.default_rng(0), Network(hidden=(5,), activation="tanh")
    learner = PPO(Spec(5, 1), actor=network, critic=network)
    recurrence = Recurrence(GRU(3), first=0, readings=2, recurrent_rate=0.5)
    preprocessor = Preprocessor(Layout(1, 0, 5), None, recurrence=recurrence)
    state, preprocessing = learner.init(rng), preprocessor.init(rng, learner)
    first = {
        k: np.float32(rng.normal(size=x.shape)) for k, x in preprocessing.encoder.weights.items()
    }
    preprocessing = preprocessing._replace(encoder=network.trainable(first))
    links = np.array([[0, 1, 1, 1], [0, 1, 2, 1], [0, 1, 0, 1]]).T
    rows, action, old, advantage, target = (
        np.float32(rng.normal(size=(12, *shape))) for shape in ([5], [1], [], [], [])
    )
    old = 0.1 * old - 0.5 * action[:, 0] ** 2 - 0.92

    def loss(weights):
        steps, h = [], np.zeros((3, 3))
        for row, link in zip(rows.reshape(4, 3, 5), links[..., None], strict=True):
            h = np.where(link == 0, row[:, 2:], by_hand(weights, row[:, :2], h * (link == 1)))
            steps.append(np.hstack([row[:, :2], h]))

        def output(net, head):
            w = net.weights
            features = np.tanh(np.vstack(steps) @ w["hidden0.weight"] + w["hidden0.bias"])
            return (features @ w[f"{head}.weight"] + w[f"{head}.bias"])[:, 0]

        log_density = -0.5 * (action[:, 0] - output(state.actor, "action")) ** 2
        ratio = np.exp(log_density - 0.5 * np.log(2 * np.pi) - old)
        gain = (advantage - advantage.mean()) / advantage.std()
        actors = -np.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean()
        return actors + ((output(state.critic, "value") - target) ** 2).mean()

    batch = Batch(rows, action, old, rows, old, Extras(old, advantage, target), links=links)
    update = jax.jit(preprocessor.update, static_argnums=0)
    _, trained = update(learner, state, preprocessing, batch, jax.random.key(0), Clock(0, 0, 0.0))
    for name, array in first.items():
        slope = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            nudge = np.zeros(array.shape)
            nudge[index] = 1e-6
            slope[index] = (
                loss(first | {name: array + nudge}) - loss(first | {name: array - nudge})
            ) / 2e-6
        assert abs(slope).max() > 1e-3
        np.testing.assert_allclose(10 * trained.optimizer.mu[name], slope, 1e-3, 1e-6)
        np.testing.assert_allclose(trained.weights[name], array - 1.5e-4 * np.sign(slope), 0, 2e-6)


def test_a_sequence_is_cut_at_an_episodes_start_a_gap_and_the_rings_newest_row():
    position = jnp.array([[4], [5], [6], [-1], [0], [1], [2], [3]])
    store = Store(Transition(*[()] * 6, position, ()), written=10)
    none, next_, start = Link
    assert store.links(np.arange(8)[:, None])[:, 0].tolist() == [
        none,
        next_,
        none,
        none,
        start,
        *[next_] * 3,
    ]


@pytest.mark.parametrize("env", [Tank, "trimtab/Pendulum-v0"])
def test_replay_has_the_grus_states_and_none_crosses_an_end(train, env):
    fixed = {"recurrent_rate": 0, "normalize_observations": False, "max_episode_steps": 7}
    run = train("sac", env, steps=100, **SMALL, **fixed)
    weights, rows = run.policy().weights, replay(run.path)
    assert (rows["position"][:14, 0] == 0).sum() == 2
    state = np.zeros(6)
    for observation, position in zip(
        rows["observation"][:16, 0], rows["position"][:, 0], strict=False
    ):
        if position == 0 or state.any():
            state = by_hand(weights, observation[:-6], state * (position > 0))
            np.testing.assert_allclose(observation[-6:], state, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_run_with_a_gru_resumes_exactly_and_exports(train, algorithm):
    options = SMALL | {"horizon": 200, "rate_limit": [3, 3]}
    whole, part = (
        train(algorithm, Tank, "whole", **options),
        train(algorithm, Tank, "part", **options, steps=101),
    )
    first = part.policy().weights["gru.state.weight"]
    trimtab.resume(part.path, steps=200, quiet=True)
    assert_same_agent(whole.path, part.path)
    policy = whole.policy()
    assert (first != policy.weights["gru.state.weight"]).any()
    for file in "policy.c", "policy.onnx":
        export(policy, Path(file), overwrite=False)
    observations, actions, rewards = episode(Tank(), policy, (played := whole.evaluate(1)).seeds[0])
    assert played.mean == pytest.approx(rewards.sum(), rel=1e-4)
    for controller in InC(), InOnnx(policy):
        np.testing.assert_allclose([controller(x) for x in observations], actions, atol=1e-4)


def test_long_episodes_are_cut_short_at_first_in_all_copies_but_one(train):
    options = SMALL | {"preset": "fast", "envs": 2, "horizon": 5_000, "warmup": 800, "steps": 900}
    options |= {"env_kwargs": {"length": 500}, "max_episode_steps": 500}
    whole = train("sac", Toy, "whole", **options)
    position = replay(whole.path)["position"][:448]
    assert position[:, 0].tolist() == list(range(448))
    assert position[:, 1].tolist() == [*range(100), *range(100), *range(248)]
    part = train("sac", Toy, "part", **options | {"steps": 200})
    trimtab.resume(part.path, steps=900, quiet=True)
    assert_same_agent(whole.path, part.path)


class Uneven(Toy):
    """Lasts 2 or 20 steps by turns. If `is_flaky`, every 25th episode fails."""

    def __init__(self, is_flaky=False):
        super().__init__(terminates=True)
        self.is_flaky = is_flaky

    def step(self, action):
        self.length = 20 if self.is_flaky or self.episode % 2 else 2
        if self.is_flaky and self.episode % 25 == 0:
            raise RuntimeError("The solver diverged.")
        return super().step(action)


CUT = {"short_episodes": 3, "envs": 8, "horizon": 100_000, "steps": 2_000, "warmup": 2_000}


def test_cut_episodes_do_not_bias_the_returns_toward_early_ends(train):
    lengths = [float(row["length"]) for row in metrics(train("sac", Uneven, **CUT).path)]
    assert lengths[-1] == pytest.approx(11, abs=1)


def test_cut_episodes_count_as_good_ones_against_a_simulators_failures(train):
    record = train("sac", Uneven, env_kwargs={"is_flaky": True}, **CUT).record
    assert record["steps"] == 2_000
    assert record["failed_episodes"] >= 20


def test_an_agent_with_a_gru_acts_as_its_policy_does():
    options = SMALL | {"hidden": [8], "block": 8, "batch_size": 8, "initial_std": 1e-6}
    agent = trimtab.Agent("ppo", box(2, np.inf), box(1), **options)
    rng = np.random.default_rng(0)
    for _ in range(2):
        policy, observations = agent.policy(), np.float32(rng.normal(size=(9, 2)))
        for t in range(8):
            assert agent.act(observations[t]) == pytest.approx(policy(observations[t]), abs=1e-4)
            agent.observe(observations[t + 1], t, False, t == 7)
        assert agent.learn()


class Cue(Toy):
    """Shows a side once, and pays for pushing to it ever after. `secret` always has the side."""

    observation_space = spaces.Dict(cue=box(1), secret=box(1))

    def __init__(self, has_secret=True):
        super().__init__(length=12)
        self.has_secret = has_secret

    def observe(self):
        self.side = self.side if self.t else self.np_random.choice([-0.5, 0.5])
        parts = {"cue": self.side * (self.t == 0), "secret": self.side * self.has_secret}
        return {key: np.float32([value]) for key, value in parts.items()}

    def pay(self, action):
        return 1 - 4 * float(action[0] - self.side) ** 2


@pytest.mark.slow
def test_at_its_defaults_a_gru_learns_to_remember():
    hidden = {"env_kwargs": {"has_secret": False}, "quiet": True}
    assert trimtab.train("auto", Cue, recurrent=True, steps=3_000, **hidden).evaluate().mean > 10.5


def test_at_its_defaults_a_student_learns_from_a_teacher_that_sees_more(train):
    teacher = train("ppo", Cue, "teacher", steps=16, normalize_observations=False, hidden=[1])
    policy, file = teacher.policy(), Path("teacher.safetensors")
    for name, array in policy.weights.items():
        array[...] = {"hidden0.weight": [[0], [1]], "action.weight": 1.082}.get(name, 0)
    save_policy(file, policy)
    options = {"teacher": file, "privileged": ["secret"], "recurrent": True, "recurrent_width": 8}
    run = trimtab.train("auto", Cue, steps=12_000, out="run", quiet=True, **options)
    assert run.evaluate().mean > 11.5
    assert run.policy()({"cue": [0.5]}) == pytest.approx(0.5, abs=0.1)
    assert run.record["verdict"]["against"]["teacher"]["return"] == pytest.approx(12, abs=0.01)
    assert 0.07 < np.exp(run.policy().weights["log_std"]) < 0.3  # PPO can go on from that.
    file.unlink()
    assert trimtab.resume(run.path, steps=12_100, quiet=True).record["status"] == "finished"


@pytest.mark.parametrize(("block", "length"), [(128, 64), (100, 50), (127, 127), (134, 67)])
def test_sequences_of_about_the_wanted_length_fill_any_rollout(block, length):
    rollout = Rollout(Spec(1, 1, envs=2), 0.99, sequence=64, block=block, batch_size=2 * block)
    numbers = rollout.draw(None, jax.random.key(0), None)[0].reshape(length, -1)
    assert sorted(numbers.ravel().tolist()) == list(range(2 * block))
    assert (np.diff(numbers, axis=0) == 2).all()


def test_a_teachers_memory_follows_the_students_actions_across_blocks():
    teacher = with_weights(with_stages(replace(PLAIN, stack=2), [LastAction(), Filters(True)]))
    teaching = Teaching(teacher, PLAIN, np.array([1, 0]), np.float32([0, 0.5]))
    rng, position = np.random.default_rng(0), np.array([0, 1, 2, 3, 4, 0, 1, 2])[:, None]
    seen, actions = np.float32(rng.uniform(-0.5, 0.5, (8, 1, 2))), rng.uniform(-1, 1, (8, 1, 1))
    state, labels = teaching.init(1), []
    for at in np.s_[:3], np.s_[3:]:
        block = Transition(seen[at], actions[at], (), seen[at], (), (), position[at], ())
        state, block = teaching.labeled(state, block)
        labels += list(block.action[:, 0])
    plain = Chain(teacher.interface)
    for (x,), (action,), (step,), label in zip(seen, actions, position, labels, strict=True):
        observation, state = plain.observe(
            state if step else plain.start(), np.add(x[::-1], [0, 0.5])
        )
        np.testing.assert_allclose(label, teacher.unit_actions(observation).clip(-1, 1), atol=1e-5)
        state = plain.track(state, action)
    assert np.ptp(labels) > 0.05

    playing, state = Teacher(teaching), plain.start()
    for (x,) in seen:  # In a verdict, it follows its own actions.
        observation, state = plain.observe(state, np.add(x[::-1], [0, 0.5]))
        state = plain.track(state, action := teacher.unit_actions(observation).clip(-1, 1))
        np.testing.assert_allclose(playing.act_in(PLAIN, x[None])[0], action, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "said"),
    [
        ("sac", Tank, {"teacher": "teacher"}, "teacher needs the algorithm auto or ppo"),
        ("auto", Tank, {"teacher": "teacher"}, "ppo, which has no setting"),
        ("ppo", Cue, {"teacher": "teacher"}, "gives actions in"),
        ("ppo", Tank, {"teacher": "teacher", "action_repeat": 2}, "needs action_repeat = 1"),
        ("ppo", Tank, {"teacher": "nobody"}, "nobody"),
        ("sac", Tank, {"recurrent": True, "n_step": 3}, "does not work with n_step over 1"),
        ("ppo", Tank, {"recurrent": True, "stack": 2}, "does not work with a stack"),
    ],
)
def test_what_cannot_work_is_refused(train, algorithm, env, options, said):
    train("ppo", Tank, "teacher", steps=16)
    with pytest.raises(trimtab.UsageError, match=said):
        train(algorithm, env, **options)
