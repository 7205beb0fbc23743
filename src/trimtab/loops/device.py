"""The loop for simulators in JAX: many blocks in one compiled call, all seeds in a `vmap`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState, Plan
from trimtab.assembly.machine.hardware import compiler_options
from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.randomness import Stream
from trimtab.core.types import Array, Clock, Transition, Tree, Weights
from trimtab.envs.episodes import LENGTH, Totals, episode_columns
from trimtab.envs.simulators.device import DeviceBatch, EpisodeState
from trimtab.loops.base import Report, Start
from trimtab.policy.chain import Chain
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import State
from trimtab.store.trees import fill, flatten

# One call cannot be interrupted, so its work is bounded.
CALL_TRANSITIONS, CALL_UPDATES = 2**16, 2**9

FIELDS = ("action", "observation", "reward", "action mask")


class World(NamedTuple):
    """One seed's environments, between two steps."""

    episodes: EpisodeState
    observation: Array
    stages: State
    position: Array
    totals: Totals
    carry: Tree
    fault: Array
    """(tick, environment, index in FIELDS) of the first value that was not finite, or -1s."""


class DeviceLoop:
    def __init__(
        self,
        agent: ActorLearner,
        interface: Interface,
        envs: DeviceBatch,
        horizon: int,
        starts: Sequence[Start],
    ) -> None:
        self.counters = starts[0].counters
        self._agent, self._envs, self._horizon = agent, envs, horizon
        self._chain, self._stacked = Chain(interface), len(starts) > 1
        self._block_steps = agent.block * agent.spec.envs
        later = 2**40  # Past any warm-up.
        updates = max(agent.updates_between(later, later + self._block_steps), 1)
        self._blocks = max(min(CALL_TRANSITIONS // self._block_steps, CALL_UPDATES // updates), 1)

        self.episodes_cut, self._baselines = 0, envs.baselines(agent.spec.envs)
        self._new_world, self._slice = jax.jit(self._first_world), jax.jit(_of_lane)
        lanes = [(start.state, self._world_at(start)) for start in starts]
        self._lanes = jax.tree.map(lambda *x: jnp.stack(x), *lanes) if self._stacked else lanes[0]
        advance = jax.vmap(self._advance, (0, None, None)) if self._stacked else self._advance
        lowered = jax.jit(advance, donate_argnums=0).lower(self._lanes, *self._schedule(0))
        self._compiled = lowered.compile(compiler_options(agent))

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        began = time.perf_counter()
        # Calls end at fixed multiples, so that a continued run notices what the unbroken one did.
        aligned = self._blocks - self.counters.step // self._block_steps % self._blocks
        count = min(aligned, -((self.counters.step - until) // self._block_steps))
        self._lanes, results = self._compiled(self._lanes, *self._schedule(count))
        results = jax.device_get(results)
        seconds = time.perf_counter() - began
        return [
            Report(_finished(tables[:count]), sums, 0.0, seconds, self._explain(fault))
            for tables, sums, fault in (zip(*results, strict=True) if self._stacked else [results])
        ]

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        state = self._lanes[0] if with_rows else self._lanes[0].without_rows()
        own: AgentState = self._of_lane(state, lane)
        return own

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        world = flatten(self._of_lane(self._lanes[1], lane))
        return world | self._baselines.snapshot() if self._baselines else world

    def _of_lane(self, tree: Tree, lane: int) -> Tree:
        return self._slice(tree, lane) if self._stacked else tree

    def _schedule(self, count: int) -> tuple[Tree, Array]:
        """Move the counters past `count` blocks, and return the clock and updates of each."""
        clocks = Clock(*(np.zeros(self._blocks, part.dtype) for part in self.counters.clock(1)))
        updates = np.zeros(self._blocks, np.int32)
        for index in range(count):
            for column, value in zip(clocks, self.counters.clock(self._horizon), strict=True):
                column[index] = value
            self.counters.step += self._block_steps
            updates[index] = self.counters.close_block(self._agent)
        return (clocks, updates), np.int32(count)

    def _world_at(self, start: Start) -> World:
        count = self._agent.spec.envs
        own = start.state.keys, self._agent.preprocessor.weights(start.state.preprocessing)
        if start.saved is None:
            world: World = self._new_world(*own, np.arange(count, dtype=np.uint32))
            return world
        world = self._new_world(*own, start.saved["episodes/key"][:, 1] + count)
        try:
            # Making the world has called the baselines, which must end before they are restored.
            world = jax.device_put(fill(jax.block_until_ready(world), start.saved))
            if self._baselines:
                self._baselines.restore(start.saved)
        except UsageError:  # The state has another form, as Playground's has on another device.
            self.episodes_cut = count
        return world

    def _first_world(self, keys: Array, weights: Weights, numbers: Array) -> World:
        count, description = self._agent.spec.envs, self._envs.description
        # An episode's key is a word of the seed's, and the episode's number.
        word = jnp.full(count, keys[int(Stream.SIMULATE), 0])
        episodes, frames = self._envs.reset(jnp.stack([word, numbers], 1))
        readings = self._readings(frames, episodes, np.ones(count, bool))
        return World(
            episodes,
            *replace(self._chain, weights=weights).observe(self._chain.start(count), readings),
            np.zeros(count, np.int32),
            Totals.zeros(count, description, np.float32),
            self._agent.start(),
            np.full(3, -1, np.int32),
        )

    def _advance(self, lane: Tree, schedule: Tree, count: Array) -> tuple[Tree, Tree]:
        agent = self._agent

        def block(index: Array, carry: Tree) -> Tree:
            state, world, tables, sums = carry
            clock, updates = jax.tree.map(lambda column: column[index], schedule)
            plan = jax.tree.map(jnp.asarray, agent.plan(state, clock))
            world, (rows, table) = jax.lax.scan(
                lambda world, t: self._step(world, plan, t, clock.tick + t),
                world,
                jnp.arange(agent.block),
            )
            state, sums = agent.learn(state, rows, clock, updates, sums)
            return state, world, tables.at[index].set(table), sums

        columns = len(episode_columns(self._envs.description))
        tables = jnp.zeros((self._blocks, agent.block, agent.spec.envs, columns))
        carry = (*lane, tables, agent.empty_sums())
        state, world, tables, sums = jax.lax.fori_loop(0, count, block, carry)
        return (state, world), (tables, sums, world.fault)

    def _step(self, world: World, plan: Plan, t: Array, tick: Array) -> tuple[World, Tree]:
        chain = replace(self._chain, weights=plan.weights)
        action, output, carry = self._agent.act(
            plan, t, world.carry, world.observation, world.position
        )
        applied = chain.act(world.stages, output)
        episodes, outcome = self._envs.step(world.episodes, applied)
        readings = self._readings(outcome.frame, episodes, np.ones(len(action), bool))
        observation, stages = chain.observe(chain.track(world.stages, applied), readings)
        row = Transition(
            world.observation, action, outcome.reward, observation,
            outcome.terminated, outcome.truncated, world.position,
            outcome.info[:, 1 : 1 + self._agent.spec.info],
        )  # fmt: skip
        ended = outcome.terminated | outcome.truncated
        totals = world.totals.after(outcome)
        length = jnp.where(ended, world.position + 1, 0)
        table = totals.table(outcome, length, jnp.full(ended.shape, np.nan))

        def restart() -> Tree:
            fresh, frames = self._envs.reset(episodes.key + np.array([0, len(ended)], np.uint32))
            begun = (
                fresh,
                *chain.observe(chain.start(len(ended)), self._readings(frames, fresh, ended)),
            )
            return self._envs.select(ended, begun, (episodes, observation, stages))

        # Resetting can cost as much as stepping, and most steps end no episode.
        going_on = episodes, observation, stages
        episodes, observation, stages = jax.lax.cond(ended.any(), restart, lambda: going_on)
        position = jnp.where(ended, 0, world.position + 1)
        checked = [action, outcome.frame, outcome.reward[:, None]]
        if (mask := chain.interface.mask_in(world.observation)) is not None:
            checked.append(jnp.where(chain.interface.groups.is_unusable(mask), np.nan, 0)[:, None])
        fault = _first_fault(world.fault, tick, *checked)
        world = World(episodes, observation, stages, position, totals.without(ended), carry, fault)
        return world, (row, table)

    def _readings(self, frames: Array, episodes: EpisodeState, chosen: Array) -> Array:
        """Append any baseline's actions to frames [E, F]. Only the chosen [E] are asked for one."""
        if not self._baselines:
            return frames
        actions = self._baselines.called_back(chosen, episodes.elapsed, episodes.raw)
        return jnp.hstack([frames, actions])

    def _explain(self, fault: np.ndarray) -> str | None:
        tick, env, field = fault.tolist()
        if tick < 0:
            return self._baselines.error if self._baselines else None
        step = tick * self._agent.spec.envs + env + 1
        flaw = "allows no option, or is not 0s and 1s" if field == 3 else "is not finite"
        return f"At step {step:,}, the {FIELDS[field]} of environment {env} {flaw}"


def _of_lane(tree: Tree, lane: Array) -> Tree:
    return jax.tree.map(lambda stacked: stacked[lane], tree)


def _first_fault(fault: Array, tick: Array, *fields: Array) -> Array:
    broken = jnp.stack([~jnp.isfinite(field).all(1) for field in fields], 1).ravel()
    found = jnp.stack([tick, *jnp.divmod(broken.argmax(), len(fields))])
    return jnp.where((fault[0] < 0) & broken.any(), found, fault)


def _finished(tables: np.ndarray) -> np.ndarray | None:
    table = tables[tables[..., LENGTH] > 0]
    return table.astype(float) if len(table) else None
