"""trimtab's host loop with a replay that is already filled, as a long run would have left it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trimtab.assembly.environment import open_job
from trimtab.assembly.setup import prepare
from trimtab.config.request import Config
from trimtab.loops.base import Counters, Start
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.loops.host import HostLoop
from trimtab.replay import sum_tree
from trimtab.store.folder import RunFolder

REAL_ROWS = 1_000
"""Whole episodes of every task that is timed. Replay is filled with copies of them."""


def filled_trainer(rows: int, **settings: Any) -> Callable[[int], None]:
    """A function that trains for a number of steps, by default with the `paper` preset."""
    asked = Config.gather(None, {"preset": "paper", "steps": 2e6, "warmup": REAL_ROWS} | settings)
    stack = ExitStack()
    opened, setup = prepare(open_job(asked, RunFolder(Path()), None, False, stack), None, stack)
    config, agent, simulators = setup.config, setup.agent, opened.source.open(1)

    def loop_from(state: Any, counters: Counters) -> HostLoop:
        start = Start(0, jax.device_put(state, may_alias=False), counters, None)
        horizon, overlap = config.given["horizon"], config.given["overlap"]
        runner = EpisodeRunner(simulators, agent, simulators.description.interface, 0)
        return HostLoop(agent, runner, horizon, start, overlap=overlap)

    def train(steps: int) -> None:
        until = loop.counters.step + steps
        while loop.counters.step < until:
            loop.run(until, lambda: False)

    loop = loop_from(agent.init(0), Counters())
    train(REAL_ROWS)
    state = jax.tree.map(np.array, loop.state(0))
    for field in jax.tree.leaves(state.stores.rows):
        field[:rows] = np.resize(field[:REAL_ROWS], field[:rows].shape)
    if own := state.stores.own.get("priorities"):
        state.stores.own["priorities"] = own._replace(tree=sum_tree.filled(agent.replay.size, rows))
    loop = loop_from(state, Counters(rows, rows, rows))
    return train
