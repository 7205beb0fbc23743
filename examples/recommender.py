"""Wolpertinger as a recommender over 10,000 generated items.

    python examples/recommender.py

writes runs/items.csv and trains twice, as these commands do:

    trimtab train wolpertinger examples/recommender.py:Shop --embeddings runs/items.csv \
        --k 20 --steps 20000 --discount 0.5 [--candidates examples/recommender.py:in_stock]
"""

from pathlib import Path

import gymnasium
import numpy as np

import trimtab

ITEMS, TOPICS = 10_000, 6
_rng = np.random.default_rng(0)
STYLES = _rng.uniform(-1, 1, (ITEMS, TOPICS))
PRICES = _rng.uniform(5, 200, ITEMS)
EMBEDDINGS = np.column_stack([STYLES, PRICES])  # Their units need not match.

# Every second band of prices is poor value. The bands are narrower than the gaps between items,
# so the item nearest to any point is often a poor one, and only a look at several avoids them.
POOR = (PRICES - 5) // 39 % 2 == 0
STOCKED = np.flatnonzero(_rng.random(ITEMS) < 0.3)


class Shop(gymnasium.Env):
    """A visitor is shown twenty items, and their taste drifts toward those that they like."""

    observation_space = gymnasium.spaces.Box(-1, 1, (TOPICS,), float)
    action_space = gymnasium.spaces.Discrete(ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taste, self.shown = self.np_random.uniform(-1, 1, TOPICS), 0
        return self.taste, {}

    def step(self, item):
        reward = 1 - np.mean((STYLES[item] - self.taste) ** 2) - POOR[item]
        if reward > 0:
            self.taste = 0.95 * self.taste + 0.05 * STYLES[item]
        self.shown += 1
        return self.taste, reward, False, self.shown == 20, {}


_SPREAD = np.ptp(EMBEDDINGS, axis=0)
_SHELF = (EMBEDDINGS[STOCKED] / _SPREAD).astype(np.float32)
_HALF_SQUARES = (_SHELF**2).sum(1) / 2


def in_stock(observation, point, k):
    """The k nearest items in stock, less those against the visitor's taste."""
    scaled = (point / _SPREAD).astype(np.float32)
    nearest = STOCKED[np.argpartition(_HALF_SQUARES - _SHELF @ scaled, k)[:k]]
    suitable = nearest[STYLES[nearest] @ observation > 0]
    return suitable if len(suitable) else nearest[:1]


def write_embeddings(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    names = ",".join([*(f"topic {n}" for n in range(TOPICS)), "price"])
    np.savetxt(path, EMBEDDINGS, delimiter=",", header=names, comments="")
    return path


SETTINGS = {"k": 20, "steps": 20_000, "discount": 0.5}

if __name__ == "__main__":
    file = write_embeddings(Path("runs/items.csv"))
    for name, candidates in ("search", None), ("own", f"{__file__}:in_stock"):
        options = {"embeddings": file, "candidates": candidates, "out": f"runs/recommender-{name}"}
        print(trimtab.train("wolpertinger", f"{__file__}:Shop", **options, **SETTINGS).evaluate())
