"""Measures pictures in replay, action search, teams and the tools, and prints Markdown rows.

python benchmarks/features.py [MEASURE ...]
"""

import json
import resource
import shutil
import subprocess
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from uuid import uuid4

import jax
import jax.extend
import numpy as np
from overheads import Rows, command, report_on, seconds
from runners.filled import filled_trainer

import trimtab
from trimtab.core.types import Batch, Clock, Spec
from trimtab.learners.maddpg import MADDPG
from trimtab.nets.index import IndexSearch
from trimtab.nets.search import ExactSearch, Query
from trimtab.parts import Critic, Network
from trimtab.spaces.actions import Choices
from trimtab.spaces.roster import Group

BENCHMARKS = Path(__file__).absolute().parent
RNG = np.random.default_rng(0)


def in_turns(first: Callable[[], object], second: Callable[[], object]) -> list[float]:
    """The second's time over the first's, from many short turns."""
    turns = np.array([[seconds(each) for each in (first, second)] for _ in range(26)])
    return np.divide(*turns[1:].reshape(5, 5, 2).sum(1).T[::-1]).tolist()


def pictures() -> Rows:
    """With a fifth of `fast`'s updates, which makes saving's share larger than it is by default."""
    job = f"train td3 {BENCHMARKS}/runners/screen.py:Screen --max-episode-steps 200"
    command(f"{job} --pixels.size 84 --updates-per-step 0.1 --steps 100000 --out pictures")
    pieces = sum(file.stat().st_size for file in Path("pictures/checkpoint").glob("replay-*"))
    yield "GB of replay: 100,000 steps of three stacked 84×84 RGB frames", [pieces / 1e9]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    yield "GB that the run took at most, saves included", [peak * 1024 / 1e9]
    spent = trimtab.Run("pictures").record["seconds"]
    yield "% of its time spent saving", [100 * spent["save"] / spent["total"]]


def search() -> Rows:
    for env in "InvertedPendulum-v5", "Reacher-v5":
        job = {"algorithm": "wolpertinger", "env": env, "preset": "fast", "k": 10}
        few, many = (filled_trainer(10**4, **job, grid=size) for size in (10**3, 10**6))
        ratios = in_turns(lambda few=few: few(100), lambda many=many: many(100))
        yield f"time of a step on {env} with 10⁶ grid actions, over 10³", ratios
    centers = RNG.normal(size=(200, 8))
    table = centers[RNG.integers(200, size=10**6)] + 0.5 * RNG.normal(size=(10**6, 8))
    choices, made = Choices.of(table, 0, (), "int64"), []
    yield (
        "seconds to index 10⁶ actions in 8 dimensions",
        [seconds(lambda: made.append(IndexSearch(choices, 10, 0.95)))],
    )
    points = np.concatenate([RNG.uniform(-1, 1, (64, 8)), RNG.choice(choices.units, 64) * 0.9])
    query, exact = Query(points.astype(np.float32), (), ()), ExactSearch(choices, 10)
    found, true = (each(query).sent[..., 0] for each in (made[0], exact))
    yield "its recall on 128 fresh points", [np.mean(list(map(np.isin, true, found)))]
    yield (
        "its speed over exact search",
        [seconds(exact, query) / seconds(made[0], query) for _ in range(5)],
    )


def team_update(agents: int) -> tuple[Callable[[], object], Callable[[], object], float]:
    """Ten updates at the published size on simple_spread, the products alone, and their FLOP."""
    spec, shape = (
        Spec(agents * (6 * agents + 1), agents * 5),
        {"hidden": (64, 64), "max_grad_norm": 0.5},
    )
    networks = {"actor": Network(**shape), "critic": Critic(**shape, critics=1)}
    groups = (Group(agents, 6 * agents, 5),)
    learner = MADDPG(spec, **networks, groups=groups, policy_delay=1, target_noise=0)
    widths = spec.observations, spec.actions, agents, spec.observations, agents, agents
    arrays = jax.device_put([RNG.random((1_024, width), np.float32) for width in widths])
    state = jax.device_put(learner.init(RNG))

    def update(state: object, arrays: list[object]) -> object:
        return learner.update(state, Batch(*arrays), None, Clock(0, 0, 0.0))[0]

    def ten(state: object, arrays: list[object]) -> object:
        # The barrier keeps the compiler from hoisting work on a batch that never changes.
        step = lambda _, own: jax.lax.optimization_barrier((update(*own), own[1]))  # noqa: E731
        return jax.lax.fori_loop(0, 10, step, (state, arrays))

    products = list(_products(jax.make_jaxpr(update)(state, arrays).jaxpr))
    operands = [[RNG.random(shape, np.float32) for shape in pair] for pair in products]
    multiply, learn = jax.jit(lambda pairs: [a @ b for a, b in pairs]), jax.jit(ten)
    operands = jax.device_put(operands)
    return (
        lambda: jax.block_until_ready(learn(state, arrays)),
        lambda: [jax.block_until_ready(multiply(operands)) for _ in range(10)],
        sum(2.0 * np.prod(left) * right[-1] for left, right in products),
    )


def _products(jaxpr: object) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    for equation in jaxpr.eqns:
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _products(inner)
        if equation.primitive.name == "dot_general":
            (summed, _), (batched, _) = equation.params["dimension_numbers"]
            left, right = (np.array(each.aval.shape) for each in equation.invars)
            inner, batch = (int(left[list(axes)].prod()) for axes in (summed, batched))
            rows, columns = (int(each.prod()) // inner // batch for each in (left, right))
            yield (batch, rows, inner), (batch, inner, columns)


def teams() -> Rows:
    (three, _, few), (six, products, many) = team_update(3), team_update(6)
    yield "MADDPG's update with six agents, over its matrix products alone", in_turns(products, six)
    scaled = [ratio * few / many for ratio in in_turns(three, six)]
    yield "the same, over three agents' time scaled by the products' FLOP", scaled


TIMING_C = """
#include <stdio.h>
#include <time.h>
#include "policy.h"
int main(void) {
    policy_state state; float observation[17] = {0}, action[6];
    policy_reset(&state);
    clock_t began = clock();
    for (int n = 0; n < 200000; n++) {
        observation[n % 17] = (float)(n % 100) / 100;
        policy_act(&state, observation, action);
    }
    printf("%f", (double)(clock() - began) / CLOCKS_PER_SEC * 5);
}
"""


def policy() -> Rows:
    command("train td3 HalfCheetah-v5 --steps 2000 --eval-every 0 --eval-episodes 1 --out small")
    loaded, observation = trimtab.load_policy("small"), RNG.normal(size=17)
    turns = timeit.repeat(lambda: loaded(observation), number=10_000)
    yield "µs for the default policy on HalfCheetah, in Python", [100 * turn for turn in turns]
    command("export small policy.c")
    Path("timing.c").write_text(TIMING_C)
    subprocess.run(["gcc", "-O2", "timing.c", "policy.c", "-o", "timing", "-lm"], check=True)
    yield "µs in C, with gcc -O2", [float(subprocess.check_output("./timing")) for _ in range(5)]


def report() -> Rows:
    """Copies of one real run of a million steps, as four configs with five seeds each."""
    command("train ppo trimtab/Pendulum-v0 --steps 1000000 --eval-every 5000 --out million")
    for config, seed in np.ndindex(4, 5):
        copy = shutil.copytree("million", Path(f"twenty/{config}/seed-{seed}"))
        text = (copy / "config.toml").read_text().replace("seed = 0", f"seed = {seed}")
        (copy / "config.toml").write_text(text.replace("epochs = 10", f"epochs = {config + 1}"))
    yield (
        "seconds to report on twenty runs of 10⁶ steps",
        [seconds(command, "report twenty") for _ in range(3)],
    )


def options() -> Rows:
    job = {"algorithm": "auto", "preset": "fast", "env": f"{BENCHMARKS}/runners/wide_tasks.py:Lags"}
    job |= {"envs": 1, "overlap": False}
    few, many = (
        filled_trainer(10**3, **job, env_kwargs={"inputs": 0, "options": n}) for n in (24, 240)
    )
    yield (
        "time of a step with 240 discrete options, over 24",
        in_turns(lambda: few(32), lambda: many(32)),
    )


def sweep() -> Rows:
    job = {"algorithm": "td3", "env": "Pendulum-v1", "steps": 15_000}
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in job.items())
    # With the winner's confirmation, that makes eight runs.
    Path("eight.toml").write_text(
        f"{settings}seeds = 6\nsweep.confirm_seeds = 2\nsweep.grid.tau = [0.005]"
    )
    Path("one.toml").write_text(settings)

    def in_a_row(runs: int) -> None:
        for seed in range(runs):
            command(f"train --config one.toml --seed {seed} --out {uuid4()}")

    in_a_row(1)  # Fills the compilation cache.
    turns = [
        (seconds(command, f"sweep eight.toml --out {uuid4()}"), seconds(in_a_row, 8))
        for _ in range(4)
    ]
    yield (
        "time of a sweep of eight small runs, over one after another",
        [a / b for a, b in turns[1:]],
    )


if __name__ == "__main__":
    report_on([pictures, search, options, teams, policy, report, sweep], __doc__)
