"""RLtools with MKL. It compiles each configuration once, with the system's C++ compiler.

No setting removes these differences: TD3 and SAC compute the target once for each critic. PPO
does not clip gradients, takes its observation statistics from the first rollout alone, and has a
constant learning rate.
"""

from workloads import EXPLORATION_NOISE, LEARNING_RATE, REPLAY_CAPACITY, Workload

from .protocol import Job, serve, steady_rate

# Compiled in, and out of reach, so that the clock ends the run.
STEP_LIMIT = 1_000_000


def measure(job: Job) -> float:
    import gymnasium
    import numpy as np
    import rltools

    workload = job.workload

    def make_env() -> gymnasium.Env:
        env = gymnasium.make(workload.task.env_id)
        # RLtools acts in [-1, 1]. The wrapper costs time, so only tasks that need it get it.
        if np.any(env.action_space.high != 1):
            env = gymnasium.wrappers.RescaleAction(env, -1.0, 1.0)
        if workload.algorithm == "ppo":
            env = gymnasium.wrappers.NormalizeReward(env)
        return env

    module = getattr(rltools, workload.algorithm.upper())(
        make_env,
        interface_name=f"trimtab_benchmark_{job.workload_name}",
        enable_evaluation=False,
        **_settings(workload),
    )
    state = module.State(0)

    def train_one_chunk() -> None:
        # A step of RLtools' PPO is a whole rollout, with its epochs.
        for _ in range(workload.chunk // (workload.envs * workload.rollout)):
            if state.step():
                raise RuntimeError("RLtools reached STEP_LIMIT while it was being timed")

    return steady_rate(train_one_chunk, workload)


def _settings(workload: Workload) -> dict[str, object]:
    """What is not set here has the published value by default."""
    (width,) = set(workload.hidden)  # RLtools has one width for all hidden layers.
    settings: dict[str, object] = {
        "STEP_LIMIT": STEP_LIMIT,
        "N_ENVIRONMENTS": workload.envs,
        "OPTIMIZER_ALPHA": LEARNING_RATE,
    }
    for network in ("ACTOR", "CRITIC"):
        settings[f"{network}_HIDDEN_DIM"] = width
        settings[f"{network}_NUM_LAYERS"] = len(workload.hidden) + 1  # The output layer counts.
    if workload.algorithm == "ppo":
        return settings | {
            "ACTOR_ACTIVATION_FUNCTION": "TANH",
            "CRITIC_ACTIVATION_FUNCTION": "TANH",
            "ON_POLICY_RUNNER_STEPS_PER_ENV": workload.rollout,
            "BATCH_SIZE": workload.batch_size,
            "N_EPOCHS": workload.epochs,
            "NORMALIZE_OBSERVATIONS": True,
            "INITIAL_ACTION_STD": 1.0,
            "ACTION_ENTROPY_COEFFICIENT": 0.0,
        }
    if workload.algorithm == "td3":
        settings["EXPLORATION_NOISE"] = EXPLORATION_NOISE
    return settings | {
        "ACTOR_BATCH_SIZE": workload.batch_size,
        "CRITIC_BATCH_SIZE": workload.batch_size,
        "N_WARMUP_STEPS": workload.warmup,
        "REPLAY_BUFFER_CAP": REPLAY_CAPACITY,
    }


if __name__ == "__main__":
    serve(measure, "rltools", "mkl", "gymnasium")
