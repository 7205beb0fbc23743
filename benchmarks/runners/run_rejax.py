"""Rejax on gymnax's Pendulum, without its evaluation.

No setting removes these differences: TD3's actor loss runs both critics, and batches are drawn
without replacement. PPO clips the value loss, clips gradients by element, not by norm, and has a
constant learning rate.
"""

from workloads import (
    EXPLORATION_NOISE,
    LEARNING_RATE,
    MAX_GRADIENT_NORM,
    POLICY_DELAY,
    TAU,
    Workload,
)

from .protocol import Job, serve, steady_rate

# Rejax ranks the whole buffer to draw a batch, so at the published capacity this would time the
# sampler and little else. A small buffer departs from equal settings in Rejax's favour.
REPLAY_CAPACITY = 1_024


def measure(job: Job) -> float:
    import jax
    import rejax

    workload = job.workload
    agent = getattr(rejax, workload.algorithm.upper()).create(
        env="Pendulum-v1",
        num_envs=workload.envs,
        learning_rate=LEARNING_RATE,
        total_timesteps=workload.chunk,
        eval_freq=workload.chunk,
        skip_initial_evaluation=True,
        **(_ppo_settings(workload) if workload.algorithm == "ppo" else _td3_settings(workload)),
    )
    agent = agent.replace(eval_callback=lambda *_: None)
    state = agent.init_state(jax.random.PRNGKey(0))
    train = jax.jit(lambda state: agent.train(train_state=state)[0])

    def train_one_chunk() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    # The first call turns Python numbers in the state into arrays, so the second compiles again.
    train_one_chunk()
    if state.global_step != workload.chunk:
        raise RuntimeError(f"Rejax took {state.global_step} steps, not {workload.chunk}")
    return steady_rate(train_one_chunk, workload)


def _td3_settings(workload: Workload) -> dict[str, object]:
    if workload.hidden != (64, 64):
        raise ValueError("Rejax's TD3 has its hidden layers fixed at 64,64")
    return {
        "actor_kwargs": {"activation": "relu"},
        "critic_kwargs": {"activation": "relu"},
        "batch_size": workload.batch_size,
        # An iteration is `policy_delay` steps, each with `num_epochs` critic updates, then
        # `num_epochs` actor updates and one move of the targets: with one epoch, the paper's TD3.
        "num_epochs": 1,
        "policy_delay": POLICY_DELAY,
        "polyak": 1 - TAU,
        "exploration_noise": EXPLORATION_NOISE,
        "fill_buffer": workload.warmup,
        "buffer_size": REPLAY_CAPACITY,
    }


def _ppo_settings(workload: Workload) -> dict[str, object]:
    return {
        "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": workload.hidden},
        "num_steps": workload.rollout,
        "num_minibatches": workload.envs * workload.rollout // workload.batch_size,
        "num_epochs": workload.epochs,
        "max_grad_norm": MAX_GRADIENT_NORM,
        "ent_coef": 0.0,
        "normalize_observations": True,
        "normalize_rewards": True,
    }


if __name__ == "__main__":
    serve(measure, "rejax", "gymnax", "jax")
