"""Reads Wolpertinger's actions, and picks the way to search them."""

import math
from pathlib import Path

from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.envs.source import Source
from trimtab.envs.spaces import ActionTable
from trimtab.nets.chooser import ActionSet
from trimtab.nets.index import IndexSearch
from trimtab.nets.search import (
    COMPILED_ROWS,
    MOST_ON_AN_AXIS,
    MOST_RATED,
    ExactSearch,
    GridSearch,
    OwnSearch,
    Search,
    grid_counts,
)
from trimtab.policy.file import LATEST, is_whole, stored_table
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Interface


def action_table(config: Config, folder: Path | None) -> ActionTable | None:
    """Read the table of actions. A continued run uses its own copy, as the file may change."""
    if ActionSet not in config.schema.parts:
        return None
    wanted = config.build(ActionSet)
    named = [name for name in ("grid", "allowed_actions", "embeddings") if getattr(wanted, name)]
    if len(named) > 1:
        raise UsageError(f"{' and '.join(named)} each give the actions. Set one of them.")
    file = wanted.allowed_actions or wanted.embeddings
    if file is None:
        return ActionTable(None, "")
    policies = [*folder.glob(LATEST), *folder.glob(f"seed-*/{LATEST}")] if folder else []
    own = min(policies, default=None)
    rows = stored_table(own) if own and is_whole(own) else None
    if rows is not None:
        return ActionTable(rows, file, named[0])
    from trimtab.store.tables.matrix import read_matrix  # Polars is slow to import.
    from trimtab.store.tables.sheet import Hints

    readings, doubt = read_matrix(Path(file), Hints((), wanted.decimal, wanted.header))
    first, *others = (rows for rows, _ in readings)
    notices = {rows.shape: notice for rows, notice in readings}
    return ActionTable(first, file, named[0], tuple(others), doubt, notices)


def build_search(config: Config, interface: Interface) -> tuple[Search, list[str]]:
    """Return the search, and the notices about it."""
    wanted, actions = config.build(ActionSet), interface.bounds
    assert isinstance(actions, Bounds | Choices)
    for name in "actuator_noise", "privileged", "critic.atoms", "critic.prediction":
        if config[name]:
            raise UsageError(f"{name} does not apply to {config.algorithm}.")
    for name in config.build(Source).control_settings:
        raise UsageError(f"{name} does not work with a search among actions.")
    if wanted.grid and (isinstance(actions, Choices) or wanted.candidates):
        raise UsageError("grid applies to a Box, and not together with candidates.")
    if wanted.search != "auto" and (isinstance(actions, Bounds) or wanted.candidates):
        raise UsageError("search has no effect on a grid, or with candidates.")
    if wanted.candidates is not None:
        if interface.layout.pictures:
            raise UsageError(
                "candidates cannot be shown pictures, as replay keeps only small ones."
            )
        k = _count(config, wanted, actions.count if isinstance(actions, Choices) else None)
        function = references.load(wanted.candidates)
        text = f"Comparing up to {k:,} candidates of your own."
        return OwnSearch(function, interface, k), [text]
    if isinstance(actions, Bounds):
        counts = _grid(wanted.grid, actions)
        k, sides = _count(config, wanted, math.prod(counts)), "×".join(f"{n:,}" for n in counts)
        text = f"Comparing {k:,} actions of a grid of {sides}."
        return GridSearch(counts, k), [text, *_if_greedy(config, k, math.prod(counts))]
    k = _count(config, wanted, actions.count)
    text = f"Comparing {k:,} of {actions.count:,} actions in {actions.size} dimensions"
    if wanted.search == "exact" or (wanted.search == "auto" and actions.count <= COMPILED_ROWS):
        warnings = _if_greedy(config, k, actions.count)
        return ExactSearch(actions, k), [f"{text}, found exactly.", *warnings]
    index = IndexSearch(actions, k, wanted.recall)
    return index, [f"{text}, found by an index with a recall of {index.recall:.2f}."]


def _if_greedy(config: Config, k: int, total: int) -> list[str]:
    if k < total or config["random.share"] or config["random.phase"]:
        return []
    return ["Warning: with all compared, noise cannot explore. Set random.share = 0.1, or lower k."]


def _grid(size: int | None, bounds: Bounds) -> tuple[int, ...]:
    if size is None:
        raise UsageError(
            "The actions are a Box, and it needs to be said which of them to choose from. "
            "Set grid, as in --grid 1e6, or allowed_actions or candidates."
        )
    free = [low < high for low, high in zip(bounds.low, bounds.high, strict=True)]
    if size < 2 ** sum(free):
        raise UsageError(
            f"A grid over {sum(free)} dimensions needs {2 ** sum(free):,} actions or more."
        )
    counts = grid_counts(size, free)
    if max(counts) > MOST_ON_AN_AXIS:
        raise UsageError(f"A grid is limited to {MOST_ON_AN_AXIS:,} actions in each dimension.")
    return counts


def _count(config: Config, wanted: ActionSet, total: int | None) -> int:
    if wanted.k != "all" and wanted.k >= 1:
        if wanted.k % 1:
            raise UsageError(f"k should be a whole number, or a share below 1, got {wanted.k:g}.")
        k = min(int(wanted.k), total or MOST_RATED)
    elif total is None:
        raise UsageError("A Box has no number of actions to take a share of. Give k as a count.")
    else:
        k = total if wanted.k == "all" else max(round(wanted.k * total), 1)
    if k * config["batch_size"] > MOST_RATED:
        raise UsageError(f"k × batch_size is limited to {MOST_RATED:,}, and k is {k:,}. Lower one.")
    return k
