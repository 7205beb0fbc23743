"""Whole runs on pictures and on privileged observations."""

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay
from toys import DeviceToy, Reach, Spot, Toy, box

import trimtab

TINY = {"encoder": {"depth": 1, "width": 0.25, "features": 8}}


def follows_the_cue(policy, observe):
    env, pairs = Spot(), []
    for seed in range(30):
        policy.reset()
        pairs.append((policy(observe(env, env.reset(seed=seed)[0]))[0], env.cue / 2))
    actions, best = np.transpose(pairs)
    return ((actions - best) ** 2).mean() < 0.4 * best.var()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo"])
def test_a_policy_learns_from_rendered_frames_and_takes_raw_ones(train, algorithm):
    own = {
        "td3": {"steps": 1_500, "block": 20},
        "sac": {"steps": 1_500, "block": 20, "temperature": 0.01},
        "ppo": {"steps": 4_000, "block": 128, "epochs": 4, "initial_std": 0.3},
    }[algorithm] | {"encoder.strided": 0, "encoder.shift": 0, "hidden": [32], "discount": 0}
    pixels = {"render": "alone", "size": [4, 12], "grey": True}
    run = train(algorithm, Spot, pixels=pixels, stack=1, learning_rate=2e-3, **TINY, **own)
    assert follows_the_cue(run.policy(), lambda env, _: env.render())


@pytest.mark.slow
def test_the_actor_learns_to_see_though_the_critic_is_told(train):
    run = train(env=Spot, privileged=["secret"], steps=1_500, block=20, learning_rate=3e-3, **TINY)

    def without_secret(env, observation):
        return {key: observation[key] for key in ("camera", "clock")}

    assert follows_the_cue(run.policy(), without_secret)
    log = (run.path / "log.txt").read_text()
    assert "['secret'] of shape (1,), for the critic only" in log
    assert "3×16×24 picture (channels first, 0 to 255), seen as 16×24×3, 3 frames" in log


class Gamble(Toy):
    """Pays what the secret says, which nothing else tells."""

    observation_space = gymnasium.spaces.Dict({"secret": box(1), "noise": box(1)})

    def observe(self):
        self.secret, noise = self.np_random.uniform(-1, 1, 2)
        return {"secret": [self.secret], "noise": [noise]}

    def pay(self, action):
        return self.secret


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_the_critic_sees_privileged_keys(train, algorithm):
    own = {"normalize_rewards": False} if algorithm == "ppo" else {"action_embedding": 4}
    own |= {"atoms": "none"} if algorithm == "td3" else {}  # For a loss that is a squared error.
    settings = {"privileged": ["secret"], "discount": 0, "learning_rate": 0.01, "stack": 2}
    run = train(algorithm, Gamble, steps=1_000, log_every=200, **settings, **own)
    assert metrics(run.path)[-1]["critic_loss"] < 0.05  # Blind: 1/3 for each critic.
    assert run.policy()({"noise": [0.5]}).shape == (1,)


@pytest.mark.slow
def test_resume_is_exact_across_the_rings_wrap(train):
    settings = {
        "env": Spot, "env_kwargs": {"length": 7}, "replay": {"capacity": 60}, "horizon": 200,
        "priority": {"kind": "per"}, "elite": {"episodes": 2}, "max_episode_steps": 7,
        "parameter_noise": {"distance": 0.2}, **TINY,
    }  # fmt: skip
    whole = train(out="whole", **settings)
    train(steps=103, **settings)
    assert_same_agent(whole.path, train(**settings).path)
    pictures = replay(whole.path)["pictures"]
    assert (pictures.dtype, pictures.shape[1:]) == (np.uint8, (1, 2, 1, 16 * 24 * 3))
    settings["elite"] |= {"load": whole.path}
    assert train(out="heir", init_from=whole.path, **settings).record["status"] == "finished"


@pytest.mark.slow
def test_pictures_beside_goals(train):
    drawn = type("Drawn", (Reach,), {"render": lambda self: np.zeros((8, 8, 3), np.uint8)})
    run = train(env=drawn, pixels={"render": "beside"}, hindsight={"kind": "future"}, **TINY)
    assert replay(run.path)["observation"].shape[-1] == 3 * 6


@pytest.mark.slow
def test_pictures_in_the_device_loop(train):
    class Screen(DeviceToy):
        observation_space = gymnasium.spaces.Box(0, 8, (16, 16))

        def reset(self, key):
            state = super().reset(key)[0]
            return state, state[1] + np.zeros((16, 16))

        def step(self, state, action, key):
            state, _, *rest = super().step(state, action, key)
            return state, state[1] + np.zeros((16, 16)), *rest

    pictures = replay(train(env=Screen, pixels={"size": 16}, **TINY).path)["pictures"]
    assert pictures[:3, 0, :, 0, 0].tolist() == [[0, 32], [32, 64], [64, 96]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": {"depth": 2}}, "encoder.depth has no effect"),
        ({"env": Toy, "pixels": {"render": "alone"}}, "render"),
        ({"env": Spot, "encoder": {"depth": 9}}, "16×24 is too small for 9"),
        (
            {"env": Spot, "privileged": ["secrets"]},
            r"names secrets, which is no key of .*\['secret'\]",
        ),
        ({"env": Spot, "privileged": ["camera"]}, "only numbers can be privileged"),
        ({"env": Gamble, "privileged": ["secret"], "algorithm": "naf"}, "an actor and a critic"),
        ({"env": Gamble, "privileged": ["secret", "noise"]}, "nothing to see"),
    ],
)
def test_refusals(train, settings, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(**settings)
