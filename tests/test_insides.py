import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import EXAMPLES, assert_same_agent
from toys import Aim, Doors, Toy, box

import trimtab
from trimtab.cli.main import main
from trimtab.core.backend import jax
from trimtab.parts import TD3, Network, forward


class Gears(Toy):
    observation_space = spaces.Dict({"gear": spaces.Discrete(3, start=-1), "speed": box(1, np.inf)})

    def __init__(self, is_discrete):
        super().__init__(length=7)
        self.action_space = spaces.Discrete(4, start=2) if is_discrete else spaces.Box(2, 6, ())

    def observe(self):
        return {"gear": self.t % 3 - 1, "speed": np.float32([10 * self.t])}

    def pay(self, action):
        return float(action)


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [("td3", {"stack": 2}), ("td3", {"rate_limit": 0.1}), ("sac", {}), ("wolpertinger", {"k": 2})],
)
def test_transitions_are_what_the_environment_saw(train, algorithm, own):
    kind = {"is_discrete": algorithm != "td3"}
    data = train(algorithm, Gears, env_kwargs=kind, envs=2, **own).transitions()
    time = np.tile(np.arange(100) % 7, 2)
    assert (data["observation"]["speed"] == 10 * time[:, None]).all()
    assert (data["next_observation"]["gear"] == (time + 1) % 3 - 1).all()
    np.testing.assert_allclose(data["action"], data["reward"], 1e-6)
    assert (data["truncated"] == (time == 6) | (np.arange(200) % 100 == 99)).all()
    assert not data["terminated"].any()


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("td3", 1_500), ("ppo", 3_000)])
def test_values_are_in_the_rewards_units(train, algorithm, steps):
    run = train(algorithm, Doors, steps=steps, discount=0.5, learning_rate=0.01)
    assert run.value([[1], [-1]]) == pytest.approx([1, 0.5], abs=0.08)
    assert run.value([-1], [0.3]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_a_value_takes_the_action_in_the_environments_units(train):
    own = {"env_kwargs": {"low": [10], "high": [30]}, "learning_rate": 0.01, "hidden": [32, 32]}
    run = train(env=Aim, steps=1_500, warmup=1_000, **own)
    assert run.value([[0], [0], [0.8]], [[20], [28], [24]]) == pytest.approx(
        [0, -0.64, 0], abs=0.15
    )
    with pytest.raises(trimtab.UsageError, match=r"action\[0\] is 0, not within \[10, 30\]"):
        run.value([0], [0])
    with pytest.raises(trimtab.UsageError, match="one observation or a batch"):
        run.value([[0, 1]])


def test_a_policy_with_a_past_takes_no_batch(train):
    run = train(stack=2)
    for call in run.policy().batch, run.value:
        with pytest.raises(trimtab.UsageError, match="earlier steps"):
            call(np.zeros((4, 3)))


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_sampled_actions_have_the_trained_spread(train, algorithm):
    policy = train(algorithm, Aim, env_kwargs={"low": [10], "high": [30]}).policy()
    weights, rng = policy.weights, np.random.default_rng(0)
    weights[next(k for k in weights if k in ("log_std", "log_std.bias"))][:] = np.log(0.05)
    weights.get("log_std.weight", np.zeros(1))[:] = 0
    drawn, mean = np.array([policy.sample([0.5], rng) for _ in range(2_000)]), policy([0.5])
    unsquash = np.arctanh if algorithm == "sac" else np.asarray
    noise = unsquash(drawn / 10 - 2) - unsquash(mean / 10 - 2)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.05), abs=0.004)


def test_sampled_choices_follow_the_softmax(train):
    policy = train("ppo", Gears, env_kwargs={"is_discrete": True}).policy()
    head = [layer for layer in policy.actor if hasattr(layer, "width")][-1].name
    policy.weights[f"{head}.weight"][:] = 0
    policy.weights[f"{head}.bias"][:] = np.log([0.1, 0.2, 0.3, 0.4])
    rng = np.random.default_rng(0)
    drawn = [policy.sample({"gear": 0, "speed": [0]}, rng) for _ in range(3_000)]
    assert np.bincount(drawn) / 3_000 == pytest.approx([0, 0, 0.1, 0.2, 0.3, 0.4], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "own"), [("td3", {"stack": 2}), ("sac", {"smoothness": 0.1}), ("ppo", {})]
)
def test_a_bare_policy_file_is_evaluated_and_starts_a_run(train, algorithm, own):
    run = train(algorithm, **own)
    shutil.copy(run.path / "policy.safetensors", "bare.safetensors")
    played = run.evaluate(2).returns
    assert trimtab.Run("bare.safetensors").evaluate(2, env="Pendulum-v1").returns == played
    assert trimtab.Run(run.path / "policy.safetensors").evaluate(2).returns == played
    assert main(["eval", "bare.safetensors", "--env", "Pendulum-v1", "--episodes", "1"]) == 0
    assert main(["eval", "bare.safetensors"]) == 2

    first = []

    def look(event):
        first.append(event.policy())
        event.stop()

    start = {"init_from": "bare.safetensors", "callback": look, "quiet": True, "eval_episodes": 1}
    trimtab.train("auto", "Pendulum-v1", out="later", **start)
    assert f"smoothness = {own.get('smoothness', 0.0)}" in Path("later/config.toml").read_text()
    ours, theirs = first[0], run.policy()
    for seen in np.random.default_rng(0).normal(size=(5, 3)):
        np.testing.assert_allclose(ours(seen), theirs(seen), atol=1e-5)
    with pytest.raises(trimtab.UsageError, match="Its layers are"):
        trimtab.train(algorithm, "Pendulum-v1", hidden=[8], **start)


def test_an_actor_from_a_file_waits_for_its_critics_and_misses_its_wrappers(train):
    run = train(wrappers=["gymnasium.wrappers:FlattenObservation"])
    shutil.copy(run.path / "policy.safetensors", "bare.safetensors")
    with pytest.raises(trimtab.UsageError, match="FlattenObservation"):
        trimtab.Run("bare.safetensors").evaluate(1, env="Pendulum-v1")
    with pytest.raises(trimtab.UsageError, match="FlattenObservation"):
        train(out="later", init_from="bare.safetensors")
    later = train(out="later", init_from="bare.safetensors", horizon=1_000, accept_changed_env=True)
    assert (later.policy().weights["action.weight"] == run.policy().weights["action.weight"]).all()
    assert [Network(learning_rate=2, rate_delay=0.25).rate(p) for p in (0.2, 0.375, 0.6)] == [
        0,
        1,
        2,
    ]


@dataclass(frozen=True)
class Unheard(TD3):
    def critic_loss(self, weights, batch):
        return 0.0


@pytest.mark.parametrize(
    ("algorithm", "own", "message"),
    [(Unheard, {}, "never be called"), ("td3", {"optimizer": "optax:lbfgs"}, "update")],
)
def test_a_change_that_cannot_work_is_refused(train, algorithm, own, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(algorithm, **own)


@pytest.mark.slow
def test_an_extra_loss_changes_nothing_else(train):
    steady, own = f"{EXAMPLES}/extra_loss.py:SteadyTD3", {"batch_size": 32, "hidden": [16, 16]}
    plain, same = train(out="plain", **own), train(steady, out="same", steadiness=0, **own)
    assert_same_agent(plain.path, same.path, 1e-3)
    assert same.record["kernels"] == plain.record["kernels"]
    with pytest.raises(AssertionError):
        assert_same_agent(plain.path, train(steady, steadiness=10, **own).path, 1e-3)


@dataclass(frozen=True)
class Flat(TD3):
    def actor_loss(self, weights, state, batch, clock):
        slope = jax.grad(lambda x: forward(self.policy, weights, x).sum())(batch.observation)
        return super().actor_loss(weights, state, batch, clock) + (slope**2).mean()


@pytest.mark.slow
def test_a_second_derivative_does_without_the_kernels(train):
    run = train(Flat, batch_size=32, hidden=[16, 16])
    assert run.record["status"] == "finished"
    assert not run.record["kernels"]


@pytest.mark.slow
def test_another_optimizer_takes_the_scheduled_rate(train):
    network = Network(optimizer="optax:sgd", learning_rate=0.1, rate_schedule="linear")
    before, gradient = network.trainable({"w": np.float32([1, 2])}), {"w": np.float32([4, -8])}
    after = network.descend(before, gradient, 0.5).weights["w"]
    np.testing.assert_allclose(after, [1, 2] - network.rate(0.5) * np.array([4, -8]), 1e-6)
    assert network.rate(0.5) < 0.1

    whole = train(out="whole", optimizer="optax:lion", horizon=200)
    half = train(out="half", optimizer="optax:lion", horizon=200, steps=100)
    assert_same_agent(whole.path, trimtab.resume(half.path, steps=200, quiet=True).path)
