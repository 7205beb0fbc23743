"""The suite that every learner passes, through the whole product."""

import logging
import signal
from collections import Counter

import by_hand
import jax
import numpy as np
import pytest
from helpers import EXAMPLES, LEARNERS, assert_same_agent, learning_metrics, saved_state
from scipy import special
from toys import Aim, Doors, Toy

import trimtab
from trimtab.assembly import from_spaces
from trimtab.core.types import Clock

every_learner = pytest.mark.parametrize("algorithm", LEARNERS)


def probe(train, algorithm, env, **settings):
    """All probes have the same sizes, so a learner is compiled once for them."""
    own = {"tau": 0.1, "block": 20, "random": {"share": 0.5}}
    if algorithm == "sac":
        own |= {"temperature": 1e-6, "temperature_rate": 0}
    if algorithm == "ppo":
        own = {"normalize_rewards": False, "block": 64, "epochs": 10}
    return train(
        algorithm, env, steps=2_500, discount=0.9, learning_rate=0.01, rate_schedule="linear",
        normalize_observations=False, activation="relu", initializer="uniform", batch_size=64,
        **{"hidden": [32, 32]} | own | settings,
    )  # fmt: skip


def value(run, algorithm, observation):
    """What the saved critic expects of the policy in that state."""
    name = {"ppo": "critic/weights/", "naf": "network/weights/"}.get(algorithm)
    weights = saved_state(run.path, f"agent/learner/{name or 'critics/weights/q0/'}")
    action = None if name else run.policy()([observation])[None]
    units = saved_state(run.path, "agent/rewards/")
    learned = by_hand.head(weights, "value", np.array([[observation]]), action).ravel()
    if len(learned) > 1:  # A distribution over atoms.
        places = np.linspace(-1, 1, len(learned))
        learned = special.softmax(learned) @ (1_000 * places * abs(places))
    learned = learned.item()
    return units["offsets"][2] + units["scale"] * learned if units else learned


@pytest.mark.slow
@every_learner
def test_a_time_limit_keeps_the_value_and_a_termination_ends_it(train, algorithm):
    # Standardized, a reward that never varies would be 0, and so would prove nothing.
    endless = probe(train, algorithm, Toy, out="endless", standardize_rewards=False)
    assert value(endless, algorithm, 0.0) == pytest.approx(10, abs=0.3)
    doors = probe(train, algorithm, Doors, out="doors")
    assert value(doors, algorithm, 1.0) == pytest.approx(1, abs=0.03)
    assert value(doors, algorithm, -1.0) == pytest.approx(0.9, abs=0.03)


@every_learner
def test_the_best_action_follows_the_observation(train, algorithm):
    policy = probe(train, algorithm, Aim, env_kwargs={"low": [0], "high": [10]}).policy()
    errors = [policy([cue])[0] - (5 + 2.5 * cue) for cue in np.linspace(-1, 1, 21)]
    assert np.abs(errors).mean() < 0.5  # The best constant action would be 1.3 off.


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Pendulum-v1", "trimtab/Pendulum-v0"])
@every_learner
def test_a_continued_run_equals_an_unbroken_one_and_nothing_is_traced_twice(
    train, algorithm, env, caplog
):
    settings = {
        "envs": 2,
        "steps": 320,
        "max_episode_steps": 25,
        "eval_every": 128,
        "log_every": 64,
    }
    if algorithm != "ppo":
        settings |= {"noise": {"kind": "ou", "final_scale": 0}, "replay": {"capacity": 100}}
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        whole = train(algorithm, env, out="whole", **settings)
    traced = Counter(
        message.split()[2] for message in caplog.messages if "Finished tracing" in message
    )
    ours = {name: traced[name] for name in ("_advance", "plan", "_first_world", "_read_window")}
    assert ours["_advance"] == 1 == max(ours.values()), traced

    def interrupt(event):
        if event.step >= 150:  # Mid-episode and mid-block, with a wrapped ring.
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        train(algorithm, env, out="broken", callback=interrupt, **settings)
    assert 150 <= trimtab.Run("broken").record["steps"] < 320
    continued = trimtab.resume("broken", quiet=True)
    assert_same_agent(whole.path, continued.path)
    assert learning_metrics(whole.path) == learning_metrics(continued.path)
    files = [(run.path / "policy.safetensors").read_bytes() for run in (whole, continued)]
    assert files[0] == files[1]


@pytest.mark.slow
def test_your_own_algorithm_and_network_learn(train):
    file = EXAMPLES / "own_algorithm.py"
    critic = {"body": f"{file}:residual", "hidden": [16, 16]}
    run = probe(train, f"{file}:Cautious", Aim, caution=0.2, critic=critic)
    assert [run.policy()([cue])[0] for cue in (-0.8, 0.8)] == pytest.approx([-0.4, 0.4], abs=0.1)
    assert "q2/block0.weight" in saved_state(run.path, "agent/learner/targets/")
    with pytest.raises(trimtab.UsageError, match="a policy cannot use SkipBlock"):
        train(hidden=[8, 8], actor={"body": f"{file}:residual"}, out="refused")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@dataclass(frozen=True)\nclass Cautious", "class Cautious", "needs @dataclass"),
        ("    @property\n", "", "init raised"),
        ('return state["actor"].weights', 'return state["actor"]', r"weights\(\) should give"),
        ("batch.next_observation", "batch.next_obs", "update raised AttributeError.*mine.py"),
        ("return state, errors,", "return state, errors.mean(),", "TD error for each row"),
        (', "q": q}', "}", "each name in metrics"),
    ],
)
def test_mistakes_in_your_own_algorithm_are_named(train, tmp_path, old, new, message):
    text = (EXAMPLES / "own_algorithm.py").read_text()
    (tmp_path / "mine.py").write_text(text.replace(old, new))
    with pytest.raises(trimtab.UsageError, match=message):
        train("mine.py:Cautious")


@pytest.mark.parametrize("mixed", [False, True])
def test_mixed_precision_asks_for_bfloat16_only_in_products(mixed):
    """A CPU does not heed the request, so it is read from the program."""
    spaces = Aim().observation_space, Aim().action_space
    own = {"mixed_precision": mixed, "preset": "paper", "hidden": [4], "batch_size": 4}
    agent = from_spaces.build(*from_spaces.describe("td3", *spaces, own), None, None)[1].agent
    arguments = agent.init(0), agent.empty_block(), Clock(0, 0, 0.0), 1, agent.empty_sums()
    lines = jax.jit(agent.learn).lower(*arguments).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 10
    assert [line for line in lines if "bf16" in line] == (products if mixed else [])
