"""Finds mistakes in the user's own learner or networks before the run has a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from trimtab.agent.actor_learner import ActorLearner
from trimtab.core.backend import jax
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.protocols import Learner
from trimtab.core.references import blame
from trimtab.core.types import Batch, Clock, Transition, Tree
from trimtab.learners import LEARNERS
from trimtab.nets.kernels.fusing import fusing
from trimtab.nets.network import networks_of
from trimtab.policy.layers import require_portable


def dry_run(agent: ActorLearner, rows: int) -> ActorLearner:
    """Try the agent's learner, and turn off the C kernels if it needs derivatives they lack."""
    learner, block = agent.learner, agent.empty_block()
    seen = np.zeros((*block.position.shape, learner.spec.observations), np.float32)
    block = block._replace(observation=seen, next_observation=seen)
    with _naming("init"):
        state = learner.init(np.random.default_rng(0))
    with _naming("policy, a property that gives layers, or its weights(),"):
        for layers, _ in learner.exported(learner.weights(state)):
            require_portable(agent.from_raw(layers))
        if learner.chooser:
            require_portable(sum(learner.chooser.critic, ()))
    with _naming("policy, on the dict of arrays that weights() should give,"):
        action = learner.propose(learner.weights(state), block.observation[0], block.action[0])
    if action.shape != block.action[0].shape:
        raise UsageError(f"The policy gives {action.shape[1:]} actions, not {agent.spec.actions}.")
    is_built_in = type(learner) in LEARNERS.values()
    if is_built_in and not any(n.optimizer for n in networks_of(learner)):
        return agent  # Tracing would add to every start.
    _require_losses_in_use(type(learner))

    def update(state: Tree, block: Transition, clock: Clock) -> Tree:
        state, extras = learner.annotate(state, block)
        parts = (*block[:4], block.reward, extras)
        batch = Batch(*jax.tree.map(lambda field: field[np.zeros(rows, int), 0], parts))
        return learner.update(state, batch, jax.random.key(0), clock)

    results, arguments = None, (state, block, Clock(0, 0, 0.0))
    # An encoder's gradient passes through the whole update, which is not tried here.
    if agent.c_kernels and not (agent.preprocessor.encoder or agent.preprocessor.recurrence):
        with suppress(Exception), fusing():
            results = jax.eval_shape(partial(update), *arguments)  # Apart in JAX's cache.
    with _naming("update"):
        after, errors, metrics = results or jax.eval_shape(update, *arguments)
        shapes = {name: value.shape for name, value in metrics.items()}
    if jax.tree.map(np.shape, after) != jax.tree.map(np.shape, state):
        raise UsageError("update should return a state of the same form as that of init.")
    if np.shape(errors) != (rows,):
        raise UsageError("update should return a TD error for each row of the batch, of shape [B].")
    if shapes != dict.fromkeys(getattr(learner, "metrics", ()), ()):
        raise UsageError(f"update should return a scalar for each name in metrics, got {shapes}.")
    return agent if results or is_built_in else replace(agent, c_kernels=False)


def _require_losses_in_use(kind: type[Learner]) -> None:
    base = next((each for each in kind.__mro__ if each in LEARNERS.values()), None)
    for name in ("actor_loss", "critic_loss"):
        is_new = hasattr(kind, name) and not hasattr(base, name)
        if base and is_new and kind.update is getattr(base, "update", None):
            raise UsageError(
                f"{base.__name__} has no {name} to override, so that of {kind.__name__} would "
                "never be called. TD3 and SAC take their critics' loss from a subclass of Critic."
            )


@contextmanager
def _naming(member: str) -> Iterator[None]:
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        raise UsageError(f"The learner's {member} raised {blame(error)}") from error
