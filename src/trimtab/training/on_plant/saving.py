"""Shows a coach's work to a checkpoint as that of one agent, whose replay is the plant's steps."""

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.core.backend import jax
from trimtab.envs.plants.model import FILE
from trimtab.policy.chain import Chain
from trimtab.store.choices import Choice, in_force
from trimtab.training.checkpointing import CheckpointManager, RunState
from trimtab.training.on_plant.coach import Coach

REASON = "The plant's model calls for it"


def announce(coach: Coach, checkpoints: CheckpointManager, run_state: RunState) -> None:
    """Make the coach's result the run's agent, and write its model."""
    result, step = coach.result, len(coach.pilot.journal)
    if result.chosen != in_force(run_state.choices):
        choice = Choice(
            step=step, remedy="model", reason=REASON, settings=result.chosen, outcome="kept"
        )
        run_state.choices[:] = [choice] * bool(result.chosen)
    if checkpoints.interface != result.variant.interface:
        checkpoints.promote(step)  # Its rows have other features.
    checkpoints.agent, checkpoints.interface = result.variant.agent, result.variant.interface
    if model := coach.pilot.orders.model:
        model.save(checkpoints.folder / FILE)


def with_rows(coach: Coach, stop: int) -> AgentState:
    """Return the result's state, with the plant's steps up to `stop` in its ring."""
    (_, agent, interface), state = coach.result.variant, coach.result.state
    stores, size, parts = agent.init(0).stores, interface.fields_size, []
    for each in coach.pilot.journal.as_read(stop) if stop else ():
        outputs = Chain(interface).undo({"baseline": each.frames[:-1, size:]}, each.actions)
        each = each.with_features(interface)._replace(actions=outputs)
        parts.append(each.rows(interface, agent.spec.info))

    def write(ring: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        ring, rows = np.array(ring), np.concatenate(columns)[-len(ring) :]
        ring[np.arange(stop - len(rows), stop) % len(ring), 0] = rows
        return ring

    rows = jax.tree.map(write, stores.rows, *parts) if parts else stores.rows
    return state._replace(stores=state.stores._replace(rows=rows))
