"""Times each feature through each interface, on a small and a large task, and prints one table.

    python benchmarks/wide.py [ROW ...]

A row is chosen by any part of its name. All settings but the budget are the defaults. In brackets
is a time over the least that it could be: the simulator's own, plus the matrix products at this
machine's best rate.
"""

import csv
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from uuid import uuid4

import jax
import jax.extend
import numpy as np
from overheads import command, seconds
from runners import run_matmul, wide_tasks
from runners.protocol import calls_per_second

import trimtab
from trimtab.assembly.environment import Opened, open_job
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.setup import prepare
from trimtab.config.request import Config
from trimtab.envs.playing import play
from trimtab.loops.base import Counters
from trimtab.store.folder import RunFolder

RUNNERS = Path(__file__).absolute().parent / "runners"
Settings = dict[str, Any]
SECONDS = 0.5
"""How long a call is repeated for."""


def lags(steps: int, sizes: tuple[int, ...] = (), **settings: Any) -> Settings:
    given = dict(zip(("states", "inputs", "options"), sizes, strict=False))
    return {"env": f"{RUNNERS}/wide_tasks.py:Lags", "env_kwargs": given, "steps": steps} | settings


def screen(steps: int, side: int) -> Settings:
    task = {"env": f"{RUNNERS}/screen.py:Screen", "env_kwargs": {"side": side}}
    return task | {"max_episode_steps": 200, "steps": steps}


def spread(steps: int, agents: int, **settings: Any) -> Settings:
    return {"env": "mpe/simple_spread-v4", "env_kwargs": {"N": agents}, "steps": steps} | settings


def fmu(steps: int, count: int) -> Settings:
    plant = {"reward": f"-(level{count - 1} - 1)^2", "step": 0.1}
    task = {"env": wide_tasks.tanks(count), "action_low": 0, "action_high": 2}
    return task | {"plant": plant, "steps": steps}


def offline(steps: int, rows: int, *sizes: int) -> Settings:
    data = wide_tasks.log(rows, *sizes)
    return lags(steps, sizes, offline=True, model_based=False, demonstrations=data)


LARGE = 100, 12
PER, HER = {"priority": {"kind": "per"}}, {"hindsight": {"kind": "future"}}
ROWS: dict[str, Callable[[], Settings]] = {
    "states, 6": lambda: lags(10_000),
    "states, 100": lambda: lags(5_000, LARGE),
    "PPO, 6 states": lambda: lags(40_960, algorithm="ppo"),
    "PPO, 100 states": lambda: lags(40_960, LARGE, algorithm="ppo"),
    "priorities, 6 states": lambda: lags(10_000, **PER),
    "priorities, 100 states": lambda: lags(5_000, LARGE, **PER),
    "memory, 6 states": lambda: lags(5_000, memory=True),
    "memory, 100 states": lambda: lags(2_500, LARGE, memory=True),
    "randomize, 6 states": lambda: lags(10_000, randomize={"rate": [0.05, 0.2]}),
    "randomize, Hopper": lambda: {
        "env": "Hopper-v5", "steps": 4_000, "randomize": {"ctrl_cost_weight": [1e-3, 2e-3]},
    },
    "discrete, 24 options": lambda: lags(2_500, (6, 0, 24)),
    "discrete, 240 options": lambda: lags(640, (6, 0, 240)),
    "mixed, 3 options": lambda: lags(5_000, (6, 2, 3)),
    "mixed, 40 options": lambda: lags(1_280, (30, 4, 40)),
    "hindsight, FetchReach": lambda: {"env": "FetchReach-v4", "steps": 2_500} | HER,
    "hindsight, FetchPush": lambda: {"env": "FetchPush-v4", "steps": 2_000} | HER,
    "pictures, 32×32": lambda: screen(1_500, 32),
    "pictures, 128×128": lambda: screen(1_000, 128),
    "teams, 2 agents": lambda: spread(6_000, 2),
    "teams, 6 agents": lambda: spread(2_000, 6),
    "teams, 12 sharing a policy": lambda: spread(400, 12),
    "FMU, 2 outputs": lambda: fmu(8_000, 2),
    "FMU, 50 outputs": lambda: fmu(4_000, 50),
    "offline, 10⁴ rows": lambda: offline(4_000, 10_000, 6, 2),
    "offline, 2·10⁵ rows": lambda: offline(3_000, 200_000, 30, 6),
    "Wolpertinger, 10³ actions": lambda: lags(3_000, algorithm="wolpertinger", grid=1_000),
    "Wolpertinger, 10⁹ actions": lambda: lags(2_000, (30, 6), algorithm="wolpertinger", grid=10**9),
}  # fmt: skip


def products(jaxpr: Any, updates: float, delay: int) -> float:
    """Count the FLOP of the matrix products and convolutions in a program that learns."""
    total = 0.0
    for each in jaxpr.eqns:
        name, given = each.primitive.name, each.params
        inner = [products(x, updates, delay) for x in jax.extend.core.jaxprs_in_params(given)]
        if name == "cond":  # Either a choice by platform, or the actor's delayed update.
            total += min(inner) if given.get("branches_platforms") else max(inner) / delay
        elif inner:
            total += sum(inner) * {"while": updates, "scan": given.get("length")}.get(name, 1)
        elif name == "dot_general":
            summed = [each.invars[0].aval.shape[n] for n in given["dimension_numbers"][0][0]]
            total += 2 * each.outvars[0].aval.size * math.prod(summed)
        elif name == "conv_general_dilated":
            kernel = each.invars[1].aval
            outputs = kernel.shape[given["dimension_numbers"].rhs_spec[0]]
            total += 2 * each.outvars[0].aval.size * kernel.size / outputs
    return total


def flop_a_step(settings: Settings, stack: ExitStack) -> tuple[Opened, float]:
    asked = Config.gather(None, settings | {"c_kernels": False})
    opened, setup = prepare(open_job(asked, RunFolder(Path()), None, False, stack), None, stack)
    agent, delay = setup.agent, setup.config.given.get("policy_delay", 1)
    state, one, steps = agent.init(0), np.int32(1), agent.block * agent.spec.envs
    if settings.get("offline"):
        program = jax.make_jaxpr(agent.learn_offline, static_argnums=3)(state, one, one, 1)
        return opened, products(program.jaxpr, 1, delay)
    given = agent.empty_block(), Counters().clock(1), one, agent.empty_sums()
    updates = agent.updates_between(10**9, 10**9 + steps)
    return opened, products(
        jax.make_jaxpr(agent.learn)(state, *given).jaxpr, updates, delay
    ) / steps


def simulator_seconds(opened: Opened) -> float:
    """Time the environment's own `step` and `reset` under random actions, for one decision."""
    spent, steps, rng = 0.0, 0, np.random.default_rng(0)

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            nonlocal spent
            began, result = time.perf_counter(), method(*given, **named)
            spent += time.perf_counter() - began
            return result

        return call

    with closing(opened.source.open(1, in_workers=False)) as simulators:
        interface, (env,) = simulators.description.interface, simulators.envs
        env = env.env if interface.team else env
        env.step, env.reset = timed(env.step), timed(env.reset)
        actions = rng.uniform(0, 1, (200, 1, interface.bounds.sent_size)).astype(np.float32)
        until = time.perf_counter() + SECONDS
        while time.perf_counter() < until:
            steps += play(simulators, [int(steps)], lambda t, _: actions[t], 200).lengths[0]
    return spent / steps


def train_seconds(settings: Settings) -> tuple[trimtab.Run, float]:
    """Return a run, and the median time of a step between its rows of metrics."""
    rows = {"log_every": max(settings["steps"] // 320, 1) * 32, "eval_every": 0, "eval_episodes": 1}
    run = trimtab.train(out=str(uuid4()), quiet=True, **rows, **settings)
    with (run.path / "metrics.csv").open() as file:
        clock = [(float(x["step"]), float(x["seconds"])) for x in csv.DictReader(file)][2:-1]
    steps, spent = np.diff(clock, axis=0).T
    return run, float(np.median(spent / steps))


def agent_seconds(settings: Settings, env: Any) -> float | None:
    """Time a step of a user's own loop that learns after each, or return None if none can."""
    if settings.keys() & {"offline", "randomize", "plant"} or not hasattr(env, "unwrapped"):
        return None
    own = {k: v for k, v in settings.items() if not k.startswith(("env", "max_episode"))}
    own |= {"compute_reward": env.unwrapped.compute_reward} if "hindsight" in own else {}
    spaces = env.observation_space, env.action_space
    agent = trimtab.Agent(own.pop("algorithm"), *spaces, **own)
    observation = env.reset(seed=0)[0]

    def take(steps: int) -> None:
        nonlocal observation
        for _ in range(steps):
            observation, *rest, info = env.step(agent.act(observation))
            agent.observe(observation, *rest, info=info)
            observation = env.reset()[0] if any(rest[1:]) else observation
            agent.learn()

    steps = settings["steps"] // 10
    take(steps)
    return seconds(take, 2 * steps) / (2 * steps)


def measured(settings: Settings, flops: float) -> list[str]:
    def shown(spent: float | None, least: float) -> str:
        return f"{spent * 1e6:,.0f} ({spent / least:.1f})" if spent else ""

    settings = {"algorithm": "auto"} | settings
    with as_guest(), ExitStack() as stack:
        opened, flop = flop_a_step(settings, stack)
        simulator, arithmetic = simulator_seconds(opened), flop / flops
        run, training = train_seconds(settings)
        least = arithmetic + simulator * (not settings.get("offline"))
        cells = [f"{simulator * 1e6:,.0f}", f"{arithmetic * 1e6:,.0f}", shown(training, least)]
        env = stack.enter_context(closing(opened.source.make()))
        is_team = bool(opened.probe.description.interface.team)
        cells += [shown(None if is_team else agent_seconds(settings, env), least)]
        episodes = max(round(2 * SECONDS / (simulator + 2e-5) / run.evaluate(1).lengths[0]), 1)
        began, steps = time.perf_counter(), sum(run.evaluate(episodes).lengths)
        cells += [shown((time.perf_counter() - began) / steps, simulator)]
        policy = trimtab.load_policy(run.path)
        observation = (env.env if is_team and hasattr(env, "hold") else env).reset(seed=0)[0]
    cells += [f"{seconds(trimtab.load_policy, run.path) * 1e3:.0f}"]
    cells += [f"{1e6 / calls_per_second(lambda: policy(observation), SECONDS):,.0f}"]
    agent = f" --agent {next(iter(policy.agents))}" if is_team else ""
    kind = "onnx" if opened.job.picture_side else "c"  # C holds no pictures.
    tools = f"export {run.path} {uuid4()}/policy.{kind}{agent}", f"report {run.path}"
    return cells + [f"{seconds(command, words):.1f}" for words in tools]


def main() -> None:
    names = [name for name in ROWS if any(part in name for part in sys.argv[1:] or [""])]
    if not names:
        sys.exit(f"{__doc__}\nThe rows are: {'; '.join(ROWS)}.")
    warnings.simplefilter("ignore")  # Runs this short draw advice.
    flops = run_matmul.measure(None)
    header = ["simulator", "arithmetic", "`train`", "`Agent`", "`eval`", "`load_policy`, ms"]
    header += ["an action", "`export`, s", "`report`, s"]
    print(f"Microseconds a step, unless a column says otherwise. {flops / 1e9:.0f} GFLOP/s.\n")
    print(f"| feature | {' | '.join(header)} |\n| --- |{' ---: |' * len(header)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names:
            print(f"| {name} | {' | '.join(measured(ROWS[name](), flops))} |", flush=True)


if __name__ == "__main__":
    main()
