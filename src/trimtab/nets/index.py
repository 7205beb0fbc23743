"""Approximate search in a large set of actions, by FAISS.

The index is an inverted file, which builds in seconds and deterministically, as resuming needs.
"""

import math

import numpy as np

from trimtab.core.errors import require_extra
from trimtab.core.types import namespace
from trimtab.nets.search import Candidates, ExactSearch, Query, by_number, on_host
from trimtab.spaces.actions import Choices

TRIAL_POINTS = 100


class IndexSearch:
    def __init__(self, choices: Choices, k: int, recall: float) -> None:
        """Build the index, and probe enough cells to find the share `recall` of true neighbors."""
        faiss = require_extra("faiss", "index", "Searching a large set, unless search = exact,")
        self.choices, self.k = choices, k
        cells = math.isqrt(choices.count)
        self._index = faiss.index_factory(choices.size, f"IVF{cells},Flat")
        clustering = self._index.cp
        clustering.niter, clustering.max_points_per_centroid = 8, 40
        clustering.min_points_per_centroid = 1
        self._index.train(choices.units)
        self._index.add(choices.units)
        self._exact = ExactSearch(choices, k)

        # Tune on both kinds of an actor's points: anywhere in the box at first, later near actions.
        rng = np.random.default_rng(0)
        near = rng.choice(choices.units, (2, TRIAL_POINTS)).mean(0)
        anywhere = rng.uniform(-1, 1, near.shape).astype(np.float32)
        points = np.where(np.arange(TRIAL_POINTS)[:, None] % 2, near, anywhere)
        self.recall = self._tune(Query(points, (), ()), recall)

    def __call__(self, query: Query) -> Candidates:
        if namespace(query.point) is not np:
            return on_host(self, query, 1)
        numbers = self._index.search(query.point, self.k)[1]
        for row in np.flatnonzero(numbers[:, 0] < 0):  # Every probed cell was empty.
            numbers[row] = self._exact(query._replace(point=query.point[[row]])).sent[0, :, 0]
        return by_number(self.choices, np.where(numbers < 0, numbers[:, :1], numbers))

    def _tune(self, query: Query, wanted: float) -> float:
        def distances(found: Candidates) -> np.ndarray:
            return np.linalg.norm(found.units - query.point[:, None], axis=-1)

        # Compare distances, so that an action as near as a true neighbor counts as one.
        radius = distances(self._exact(query)).max(1, keepdims=True) * (1 + 1e-5)
        while True:
            found = self(query)
            is_new = (found.sent != found.sent[:, :1])[..., 0] | (np.arange(self.k) == 0)
            recall = float(((distances(found) <= radius) & is_new).mean())
            if recall >= wanted or self._index.nprobe >= self._index.nlist:
                return recall
            self._index.nprobe = math.ceil(1.5 * self._index.nprobe)
