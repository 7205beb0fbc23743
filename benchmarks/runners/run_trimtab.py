"""trimtab through its public `train`, timed from the run's own metrics.csv."""

import csv
import math
import tempfile
from pathlib import Path

from workloads import REPLAY_CAPACITY

from .protocol import STEADY_SECONDS, Job, serve, steady_rate

SHORTEST_SECONDS = 0.8 * STEADY_SECONDS


def measure(job: Job) -> float:
    if job.workload.hindsight:
        return _with_full_replay(job)
    # `train` takes steps, not seconds, so a run that was too short only serves to size the next.
    rate, seconds = job.expected_rate, 0.0
    while seconds < SHORTEST_SECONDS:
        chunks = max(2, math.ceil(rate * STEADY_SECONDS / job.workload.chunk))
        steps, seconds = _steady_state(job, chunks)
        rate = steps / seconds
    return rate


def _with_full_replay(job: Job) -> float:
    from .filled import filled_trainer

    workload = job.workload
    train = filled_trainer(
        REPLAY_CAPACITY,
        algorithm=workload.algorithm,
        env=workload.task.env_id,
        hidden=workload.hidden,
        batch_size=workload.batch_size,
        hindsight={"kind": "future"},
    )
    return steady_rate(lambda: train(workload.chunk), workload)


def _steady_state(job: Job, timed_chunks: int) -> tuple[float, float]:
    """Train, and return the steps and seconds between the first and the last steady row."""
    import trimtab

    workload = job.workload
    if workload.algorithm == "ppo":
        schedule = {"block": workload.rollout, "epochs": workload.epochs, "envs": workload.envs}
    else:
        schedule = {"warmup": workload.warmup} | ({"block": job.block} if job.block else {})
    if workload.memory:
        schedule |= {"recurrent": True, "recurrent_width": workload.memory}
        schedule |= {"sequence": workload.rollout}
    if eyes := workload.eyes:  # TD3's own schedule, as the peer has it, in place of DrQ-v2's.
        shape = {"depth": len(eyes.strides), "strided": eyes.strides.count(2)}
        schedule |= {"encoder": shape | {"width": eyes.channels / 32}, "action_repeat": 1}
        schedule |= {"n_step": 1, "policy_delay": 2, "updates_per_step": 1}
        schedule |= {"env_kwargs": {"side": eyes.side}}
    # One more chunk is run and left out, because its row includes the final evaluation.
    total_steps = workload.untimed_steps + (timed_chunks + 1) * workload.chunk
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        trimtab.train(
            workload.algorithm,
            workload.task.env_id,
            preset="paper",
            out=str(out),
            steps=total_steps,
            hidden=list(workload.hidden),
            batch_size=workload.batch_size,
            eval_every=0,
            eval_episodes=1,
            checkpoint_every=0,
            log_every=workload.chunk,
            quiet=True,
            **schedule,
        )
        with (out / "metrics.csv").open(newline="") as file:
            clock = {float(row["step"]): float(row["seconds"]) for row in csv.DictReader(file)}
    steady = [step for step in clock if workload.untimed_steps <= step < total_steps]
    if len(steady) < 2:
        raise RuntimeError(f"metrics.csv needs two rows in steady state, but has {list(clock)}")
    return steady[-1] - steady[0], clock[steady[-1]] - clock[steady[0]]


if __name__ == "__main__":
    serve(measure, "trimtab", "jax", "numpy", "gymnasium")
