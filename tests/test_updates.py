"""Each learner's updates against separate float64 arithmetic."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from by_hand import Adam, assert_close, doubled, head, leaves, move_toward
from scipy import special, stats

from trimtab.core.types import Batch, Clock, Spec, Transition
from trimtab.learners import NAF, PPO, SAC, TD3
from trimtab.parts import Critic, Network

B, D, A = 12, 3, 2
SPEC = Spec(D, A)
# With Adam's usual ε a first step is ±rate whatever the gradient's size, which would hide errors.
EPSILON = 0.1
ACTOR = Network(hidden=(5, 4), learning_rate=0.05, adam_epsilon=EPSILON)
CRITIC = Critic(hidden=(6, 4), learning_rate=0.08, adam_epsilon=EPSILON)


def random_batch(seed):
    rng = np.random.default_rng(seed)
    parts = (
        rng.normal(size=(B, D)),
        rng.uniform(-1, 1, (B, A)),
        2 * rng.normal(size=B),
        rng.normal(size=(B, D)),
        rng.choice([0, 0.9, 0.81], B),
    )
    weights = rng.uniform(0.2, 1, (2, B)).astype(np.float32)
    return Batch(*(part.astype(np.float32) for part in parts), (), *weights)


def updates(learner, state, huber=False, **facts):
    """Yields the batch, the key and the results of four updates in a row."""
    facts["huber"] = huber
    update = jax.jit(lambda s, b, k, c: learner.update(s, b._replace(**facts), k, c))
    for index in range(4):
        batch, key = random_batch(index), jax.random.key(index)
        state, errors, metrics = update(state, batch, key, Clock(0, index, 0.0))
        yield batch, key, state, errors, metrics


def q_values(critics, observation, action, layer=0):
    return np.array([head(q, "value", observation, action, layer)[:, 0] for q in critics.values()])


def mispredictions(critics, batch):
    ahead = [head(q, "change", batch.observation, batch.action) for q in critics.values()]
    return ((batch.observation + np.array(ahead) - batch.next_observation) ** 2).mean(-1)


FORMS = {
    "td3": TD3(SPEC, actor=ACTOR, critic=CRITIC, tau=0.3, target_noise=1.5, target_noise_clip=0.9),
    "ddpg-2015": TD3(
        SPEC,
        actor=replace(ACTOR, layer_norm=True, output_scale=3e-3),
        critic=replace(CRITIC, critics=1, action_layer=1, weight_decay=0.1, layer_norm=True),
        tau=0.3,
        policy_delay=1,
        target_noise=0.0,
    ),
    "clipped": TD3(
        SPEC,
        actor=replace(ACTOR, max_grad_norm=0.01, weight_decay=0.2, decoupled_decay=True),
        critic=replace(CRITIC, max_grad_norm=0.2, value_range=(-1, 0.5)),
        tau=0.3,
        action_penalty=0.7,
    ),
    "predicting": TD3(SPEC, actor=ACTOR, critic=replace(CRITIC, prediction=0.6), tau=0.3),
}


@pytest.mark.parametrize(("form", "huber"), [*((form, False) for form in FORMS), ("td3", True)])
def test_td3(form, huber):
    td3 = FORMS[form]
    first = td3.init(np.random.default_rng(0))
    actor, target_actor = doubled(first.actor.weights), doubled(first.actor.weights)
    critics, targets = doubled(first.critics.weights), doubled(first.critics.weights)
    actor_adam, critic_adam = (
        Adam(w, n.learning_rate, EPSILON, n.weight_decay, n.decoupled_decay, n.max_grad_norm or 1e9)
        for w, n in ((actor, td3.actor), (critics, td3.critic))
    )
    layer = td3.critic.action_layer

    def check(index, batch, key, state, errors, metrics):
        noise = td3.target_noise * np.array(jax.random.normal(key, (B, A)))
        noise = noise.clip(-td3.target_noise_clip, td3.target_noise_clip)
        ahead = (np.tanh(head(target_actor, "action", batch.next_observation)) + noise).clip(-1, 1)
        y = batch.reward + batch.discount * q_values(
            targets, batch.next_observation, ahead, layer
        ).min(0)
        y = y.clip(*td3.critic.value_range or (-np.inf, np.inf))

        def critic_loss(prediction):
            error = q_values(critics, batch.observation, batch.action, layer) - y
            losses = 2 * special.huber(1, error) if huber else error**2
            if prediction:
                losses += prediction * (batch.discount != 0) * mispredictions(critics, batch)
            return (batch.weight * losses).sum() / B

        def actor_loss():
            action = np.tanh(head(actor, "action", batch.observation))
            value = q_values(critics, batch.observation, action, layer)[0]
            return (batch.actor_weight * (td3.action_penalty * (action**2).mean(1) - value)).mean()

        values = q_values(critics, batch.observation, batch.action, layer)
        assert_close(errors, abs(values - y).max(0))
        assert_close(metrics["critic_loss"], critic_loss(prediction=0))
        critic_adam.minimize(lambda: critic_loss(td3.critic.prediction))
        if td3.policy_delay == 1 or index % 2:
            assert_close(metrics["actor_loss"], actor_adam.minimize(actor_loss))
            move_toward(target_actor, actor, 0.3)
            move_toward(targets, critics, 0.3)
        assert_close(state.critics.weights, critics)
        assert_close(state.actor.weights, actor)
        assert_close(state.target_actor, target_actor)
        assert_close(state.target_critics, targets)

    for index, result in enumerate(updates(td3, first, huber=huber)):
        check(index, *result)


def test_td3_moves_only_its_critics_between_delayed_steps():
    first = FORMS["td3"].init(np.random.default_rng(0))
    state = next(updates(FORMS["td3"], first))[2]
    unmoved = [(s.actor, s.target_actor, s.target_critics) for s in (first, state)]
    assert jax.tree.all(jax.tree.map(np.array_equal, *unmoved))
    twins = leaves(first.critics.weights["q0"]), leaves(first.critics.weights["q1"])
    assert not any(map(np.array_equal, *twins))


@pytest.mark.parametrize(
    ("delay", "pessimism", "has_terminated", "combined"),
    [
        (1, "always", False, np.min),
        (2, "terminations", True, np.min),
        (2, "terminations", False, np.mean),
        (2, "never", True, np.mean),
    ],
)
def test_sac(delay, pessimism, has_terminated, combined):
    critic = replace(CRITIC, pessimism=pessimism)
    sac = SAC(SPEC, actor=ACTOR, critic=critic, tau=0.3, temperature=0.4, temperature_rate=0.1)
    sac = replace(sac, policy_delay=delay)
    first = sac.init(np.random.default_rng(0))
    actor, log_alpha = doubled(first.actor.weights), np.array(np.log(0.4))
    critics, targets = doubled(first.critics.weights), doubled(first.critics.weights)
    adams = Adam(critics, 0.08, EPSILON), Adam(actor, 0.05, EPSILON), Adam(log_alpha, 0.1, 1e-8)

    def sample(observation, noise):
        mean, std = head(actor, "action", observation), np.exp(head(actor, "log_std", observation))
        u = mean + std * noise
        return np.tanh(u), (stats.norm.logpdf(u, mean, std) - np.log(1 - np.tanh(u) ** 2)).sum(1)

    def check(index, batch, key, state, errors, metrics):
        next_noise, noise = np.array(jax.random.normal(key, (2, B, A)), float)
        alpha, (ahead, next_log_pi) = np.exp(log_alpha), sample(batch.next_observation, next_noise)
        soft = combined(q_values(targets, batch.next_observation, ahead), 0) - alpha * next_log_pi
        y = batch.reward + batch.discount * soft
        log_pi_before = sample(batch.observation, noise)[1]

        def td_errors():
            return q_values(critics, batch.observation, batch.action) - y

        def actor_loss():
            action, log_pi = sample(batch.observation, noise)
            value = combined(q_values(critics, batch.observation, action), 0)
            return (batch.actor_weight * (alpha * log_pi - value)).mean()

        assert_close(errors, abs(td_errors()).max(0))
        adams[0].minimize(lambda: (batch.weight * td_errors() ** 2).sum() / B)
        if delay == 1 or index % 2:
            assert_close(metrics["actor_loss"], adams[1].minimize(actor_loss))
            adams[2].minimize(lambda: -log_alpha * (log_pi_before - A).mean())
            move_toward(targets, critics, 0.3)
            assert_close(metrics["entropy"], -log_pi_before.mean())
        assert_close(state.critics.weights, critics)
        assert_close(state.actor.weights, actor)
        assert_close(state.target_critics, targets)
        assert_close(state.log_temperature.weights, log_alpha)

    for index, result in enumerate(updates(sac, first, has_terminated=has_terminated)):
        check(index, *result)


def test_sac_stays_finite_where_tanh_rounds_to_one():
    sac = SAC(SPEC, actor=ACTOR, critic=CRITIC)
    first = sac.init(np.random.default_rng(0))
    first.actor.weights["action.bias"][:] = 20, -20
    *_, state, _, metrics = next(updates(sac, first))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, metrics)))


def test_naf():
    naf = NAF(SPEC, network=ACTOR, tau=0.3)
    first = naf.init(np.random.default_rng(0))
    weights, target = doubled(first.network.weights), doubled(first.target)
    adam = Adam(weights, 0.05, EPSILON)

    def check(batch, key, state, errors, metrics):
        y = batch.reward + batch.discount * head(target, "value", batch.next_observation)[:, 0]

        def td_errors():
            a, b, c = head(weights, "triangle", batch.observation).T
            lower = np.array([[np.exp(5 * np.tanh(a / 5)), 0 * a], [b, np.exp(5 * np.tanh(c / 5))]])
            away = batch.action - np.tanh(head(weights, "action", batch.observation))
            advantage = -0.5 * np.einsum("bi,ikb,jkb,bj->b", away, lower, lower, away)
            return head(weights, "value", batch.observation)[:, 0] + advantage - y

        assert_close(errors, abs(td_errors()))
        adam.minimize(lambda: (batch.weight * td_errors() ** 2).mean())
        move_toward(target, weights, 0.3)
        assert_close(state.network.weights, weights)
        assert_close(state.target, target)

    for result in updates(naf, first):
        check(*result)


def rollout():
    """Two environments: one terminates and one is truncated, each after its third step."""
    rng, ended = np.random.default_rng(0), np.arange(6)[:, None] == 2
    numbers = (rng.normal(size=(6, 2, *shape)).astype(np.float32) for shape in [[D], [A], [], [D]])
    position = np.array([[0, 1, 2, 0, 1, 2], [4, 5, 6, 0, 1, 2]]).T
    return Transition(*numbers, ended & [True, False], ended & [False, True], position, ())


@pytest.mark.parametrize("normalized", [False, True])
def test_ppo(normalized):
    ppo = PPO(
        Spec(D, A, envs=2), 0.9, ACTOR, ACTOR, gae_lambda=0.8, clip_range=0.02,
        entropy_bonus=0.1, initial_std=0.7, normalize_rewards=normalized,
    )  # fmt: skip
    state, rows = ppo.init(np.random.default_rng(0)), rollout()
    actor, critic = doubled(state.actor.weights), doubled(state.critic.weights)
    observation, action = rows.observation.reshape(B, D), rows.action.reshape(B, A)

    def value(x):
        return head(critic, "value", x.reshape(B, D)).reshape(6, 2)

    def log_density():
        mean = head(actor, "action", observation)
        return stats.norm.logpdf(action, mean, np.exp(actor["log_std"])).sum(1)

    so_far = [
        sum(0.9 ** (t - k) * rows.reward[k] for k in range(t - t % 3, t + 1)) for t in range(6)
    ]
    reward = rows.reward / (np.std(so_far) if normalized else 1)
    delta = reward + 0.9 * ~rows.terminated * value(rows.next_observation) - value(observation)
    advantage = np.array(
        [sum(0.72 ** (k - t) * delta[k] for k in range(t, t - t % 3 + 3)) for t in range(6)]
    )
    target, old = advantage + value(observation), log_density()
    state, extras = ppo.annotate(state, rows)
    assert_close(extras.advantage, advantage)
    assert_close(extras.value_target, target)

    advantage = ((advantage - advantage.mean()) / advantage.std()).ravel()

    def actor_loss():
        ratio = np.exp(log_density() - old)
        gain = np.minimum(ratio * advantage, ratio.clip(0.98, 1.02) * advantage).mean()
        return -gain - 0.1 * stats.norm.entropy(scale=np.exp(actor["log_std"])).sum()

    batch = Batch(observation, action, (), (), (), jax.tree.map(np.ravel, extras))
    adams, clipped = (Adam(actor, 0.05, EPSILON), Adam(critic, 0.05, EPSILON)), []
    for index in range(3):
        state, _, metrics = jax.jit(ppo.update)(state, batch, None, Clock(0, index, 0.0))
        ratio = np.exp(log_density() - old)
        assert_close(metrics["kl"], (ratio - 1 - np.log(ratio)).mean())
        assert_close(metrics["clip_fraction"], (abs(ratio - 1) > 0.02).mean())
        clipped.append(metrics["clip_fraction"])
        adams[0].minimize(actor_loss)
        adams[1].minimize(lambda: ((value(observation) - target) ** 2).mean())
        assert_close(state.actor.weights, actor)
        assert_close(state.critic.weights, critic)
    assert clipped[0] == 0 < clipped[-1]


@pytest.mark.parametrize(
    ("bounds", "support", "pessimism", "has_terminated"),
    [
        ((-2, 2), [-2, -1, 0, 1, 2], "terminations", True),
        ((-2, 2), [-2, -1, 0, 1, 2], "terminations", False),
        ((-2, 2), [-2, -1, 0, 1, 2], "never", True),
        (None, [-1_000, -250, 0, 250, 1_000], "terminations", True),
    ],
)
def test_a_distributional_critic_learns_the_projected_distribution(
    bounds, support, pessimism, has_terminated
):
    critic = replace(CRITIC, atoms=5, value_range=bounds, pessimism=pessimism)
    is_pessimistic = has_terminated and pessimism != "never"
    first, batch = critic.init(np.random.default_rng(0), SPEC), random_batch(0)
    batch = batch._replace(reward=batch.reward * support[-1] / 2, has_terminated=has_terminated)
    weights, bonus = doubled(first), np.linspace(-1, 1, B, dtype=np.float32)

    def probabilities(observation):
        logits = [head(q, "value", observation, batch.action) for q in weights.values()]
        return special.softmax(logits, axis=-1)

    ahead, wanted = probabilities(batch.next_observation), np.zeros((B, 5))
    for row, lowest in enumerate((ahead @ support).argmin(0)):
        masses = ahead[lowest, row] if is_pessimistic else ahead[:, row].mean(0)
        for point, mass in zip(support, masses, strict=True):
            moved = batch.reward[row] + batch.discount[row] * (point + bonus[row])
            wanted[row] += [mass * np.interp(moved, support, hat) for hat in np.eye(5)]

    def loss():
        entropies = -(wanted * np.log(probabilities(batch.observation))).sum(-1)
        return (batch.weight * entropies).sum() / B

    fit = jax.jit(lambda critics: critic.fit(critics, first, batch, batch.action, 0.0, bonus))
    fit = fit(critic.trainable(first))
    assert_close(fit.loss, Adam(weights, 0.08, EPSILON).minimize(loss))
    assert_close(fit.critics.weights, weights)
