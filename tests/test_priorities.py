import jax
import numpy as np
import pytest

from trimtab.core.types import Batch
from trimtab.replay import sum_tree
from trimtab.replay.priorities import Priorities

ERRORS = np.array([0.0, 0.5, 1.0, 3.0, 10.0], np.float32)
ROWS = np.array([0, 31, 32, 700, 1500])


def rated(priorities):
    return priorities.update_priorities(jax.device_put(priorities.init(2_000, 0)), ROWS, ERRORS)


@pytest.mark.parametrize(
    ("priorities", "expected"),
    [
        (Priorities("per", alpha=0.6, epsilon=0.1), (ERRORS + 0.1) ** 0.6),
        (Priorities("lap", alpha=0.4), np.maximum(ERRORS, 1) ** 0.4),
    ],
)
def test_frequencies_match_the_priorities(priorities, expected):
    uniform = np.random.default_rng(0).random(10_000, np.float32)
    numbers = np.array(jax.jit(priorities.pick)(rated(priorities), uniform, 0.0)[0])
    # Draws are stratified, so each count is right to within its two end strata.
    counts = [(numbers == row).sum() for row in ROWS]
    np.testing.assert_allclose(counts, 10_000 * expected / expected.sum(), atol=2)


@pytest.mark.parametrize(("progress", "beta"), [(0.0, 0.4), (0.5, 0.7), (1.0, 1.0)])
def test_importance_weights(progress, beta):
    per = Priorities("per", epsilon=0.1)
    numbers, weights = jax.jit(per.pick)(rated(per), np.full(64, 0.5, np.float32), progress)
    chance = (ERRORS + 0.1) ** 0.6 / ((ERRORS + 0.1) ** 0.6).sum()
    expected = (5 * chance[np.searchsorted(ROWS, numbers)]) ** -beta
    np.testing.assert_allclose(weights, expected / expected.max(), rtol=1e-5)


def test_which_losses_are_weighted():
    def effect(priorities):
        batch = priorities.weighted(Batch(*range(5)), 0.5)
        return batch.weight, batch.actor_weight, batch.huber

    assert effect(Priorities("per")) == (0.5, 1.0, False)
    assert effect(Priorities("per", weigh_actor=True)) == (0.5, 0.5, False)
    assert effect(Priorities("lap")) == (1.0, 1.0, True)


def test_a_new_row_gets_the_largest_priority_so_far():
    per = Priorities("per", alpha=0.5)
    state = per.update_priorities(rated(per), ROWS, np.zeros(5, np.float32))
    state = per.add(state, np.array([1998, 1999]), np.array([False, True]))
    assert state.tree[-1].ravel()[1998:2000].tolist() == pytest.approx([0, 10**0.5])
    assert sum_tree.find(state.tree, np.float32([1.0]))[0] == 1999


def test_a_million_updates_leave_the_sums_exact_and_empty_slots_undrawn():
    rng, filled = np.random.default_rng(0), 1_500
    leaves = rng.integers(filled, size=(4_000, 256))
    values = np.exp(rng.uniform(-12, 12, leaves.shape)).astype(np.float32)
    tree, _ = jax.lax.scan(
        lambda tree, new: (sum_tree.assign(tree, *new), ()),
        sum_tree.empty(40_000),
        (leaves, values),
    )
    last = np.array(tree[-1], float).ravel()
    for leaf in set(leaves[-1]):
        assert last[leaf] == values[-1][leaves[-1] == leaf].max()
    assert tree[0].sum() == pytest.approx(last.sum(), rel=1e-6)
    found, priorities = sum_tree.find(tree, np.linspace(0, 1, 10_001, dtype=np.float32))
    assert found.max() < filled
    assert priorities.min() > 0
