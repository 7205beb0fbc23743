"""Reads episodes from a controller's log, in the environment's own units.

A row holds an observation, the action taken on it, and the reward and flags that followed.
"""

import math
import re
from collections.abc import Sequence
from itertools import count, pairwise, takewhile
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.replay.demonstrations import Demonstrations
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field
from trimtab.spaces.stated import Stated
from trimtab.store.datasets.column_reward import computed_rewards
from trimtab.store.datasets.flags import Flags
from trimtab.store.datasets.plausibility import require_whole_range
from trimtab.store.datasets.recordings import Recording
from trimtab.store.datasets.timeline import Timeline, find_timeline
from trimtab.store.tables.names import listed
from trimtab.store.tables.sheet import Hints
from trimtab.store.tables.table import Table

Names = list[list[str]]
"""For each number of an observation or action, the names that its column may have."""

SAMPLE = 5_000
_OBSERVED = ["observation", "obs", "observations", "observation.state"]
_ACTED = ["action", "act", "actions"]
_REWARDED = ["reward", "rewards", "next.reward"]


class Log:
    def __init__(self, path: Path, settings: Demonstrations, fields: Sequence[Field] = ()) -> None:
        self._settings = settings
        usual = [*_OBSERVED, *_ACTED, *(name for f in fields for name in _field_names(f)[0])]
        given = [*settings.observation_columns, *settings.action_columns, settings.reward_column]
        landmarks = [*given, *usual, *(f"{name}_0" for name in usual)]
        self._table = Table(path, Hints(landmarks, settings.decimal, group="demonstrations."))
        self.notice = ""
        """A sentence for the user on how `recordings` read the log."""
        self.observed: list[str] = []
        """For each number of a frame, the name of the column that it came from."""
        self.stated = Stated()
        """The names and units of the columns that were read, and the time between rows."""

    def sizes(self) -> tuple[int, int]:
        """Return the sizes of an observation and of an action, judged by the columns alone."""
        given = self._settings.observation_columns, self._settings.action_columns

        def size(stems: list[str]) -> int:
            found = (self._table.find([f"{stem}_{n}" for stem in stems]) for n in count())
            return max(len(list(takewhile(lambda column: column is not None, found))), 1)

        return len(given[0]) or size(_OBSERVED), len(given[1]) or size(_ACTED)

    def sample(self, interface: Interface) -> np.ndarray:
        """Return frames [N, F] from rows spread evenly over the log."""
        columns = self._find(self._observation_names(interface), "observation_columns")
        every = len(self._table) // SAMPLE + 1
        numbers = np.stack([self._table.numbers(column)[::every] for column in columns], 1)
        return np.hstack(_encoded(numbers[~np.isnan(numbers).any(1)], interface))

    def recordings(self, interface: Interface) -> list[Recording]:
        """Split the log into episodes, with frames in float64."""
        table, settings = self._table, self._settings
        wanted = self._observation_names(interface)
        observed = self._find(wanted, "observation_columns")
        usual = _numbered(_ACTED, math.prod(interface.bounds.shape))
        chosen = _chosen(settings.action_columns, usual, "action_columns")
        acted = self._find(chosen, "action_columns")
        for column in set(observed) & set(acted):
            raise UsageError(
                f"{table.name(column)} is named as an observation and as an action, but a policy "
                "cannot see the action that it has yet to choose. With memory it sees the last."
            )
        rewarded = _REWARDED if settings.reward_column == "reward" else [settings.reward_column]
        paid = [] if settings.reward else self._find([rewarded], "reward_column")
        if not len(table):
            return []
        flags = Flags(table, settings.terminated_column)
        used = [*observed, *acted, *paid, *flags.columns]
        timeline = find_timeline(table, used, settings.time_column, settings.episode_column)
        self._order = timeline.order
        self._require_decisions(timeline, interface.action_repeat)
        named = self._names(observed, "observation"), self._names(acted, "action")
        self.stated = Stated(*named, timeline.period)
        Stated(_keys(interface)).require_same(
            self.stated, "The observation space", str(table.path), "The keys of a Dict are sorted."
        )

        frames, actions = self._frames(observed, interface), self._numbers(acted)
        # A row with no action at all holds only the final observation of its episode.
        acts = ~np.isnan(actions).all(1)
        for row, index in np.argwhere(acts[:, None] & ~interface.bounds.allows(actions))[:1]:
            value = "empty" if np.isnan(actions[row, index]) else f"{actions[row, index]:g}"
            allowed = interface.bounds.describe_range(index)
            raise self._error(row, f"{table.name(acted[index])} is {value}, not {allowed}")
        if settings.check_range and acts.any() and isinstance(bounds := interface.bounds, Bounds):
            require_whole_range(table.path, list(map(table.name, acted)), actions[acts], bounds)
        logged = self._numbers(paid)[:, 0] if paid else None
        terminated, truncated = flags.read(timeline, logged)
        breaks = timeline.breaks | ((terminated | truncated)[:-1] & acts[1:]) | ~acts[:-1]
        following = None
        if table.find((later := [[f"next {n}" for n in names] for names in wanted])[0]) is not None:
            following = self._frames(self._find(later, "observation_columns"), interface, acts)
            breaks |= acts[:-1] & (following[:-1] != frames[1:]).any(1)

        is_last = np.append(breaks, True)
        # A terminal step needs no next observation, since nothing is bootstrapped from it.
        is_step = acts & (~is_last | terminated | (following is not None))
        is_final = acts & (is_last | np.append(~acts[1:], True))
        flags.require_no_other_flag(used, self._order, is_final, acts & ~is_final)
        if logged is not None:
            flags.require_no_lost_reward(self._order, logged, is_final, acts & ~is_step)
            rewards, doubts = logged, list[str]()
        else:
            rewards, doubts = computed_rewards(table, settings, self._order, is_step, is_last)
        for row in np.flatnonzero(is_step & ~np.isfinite(rewards))[:1]:
            problem = f"{table.name(paid[0])} is empty" if paid else "demonstrations.reward gives"
            raise self._error(row, problem + f" {rewards[row]}" * (not paid))
        units, recordings = interface.bounds.encode(actions), []
        for start, stop in pairwise([0, *(np.flatnonzero(is_last) + 1).tolist()]):
            seen, taken = frames[start:stop], slice(start, stop - (not is_step[stop - 1]))
            if is_step[stop - 1]:
                seen = np.vstack([seen, (frames if following is None else following)[stop - 1]])
            if len(seen) > 1:
                ended = bool(terminated[start:stop].any())
                recordings.append(Recording(seen, units[taken], rewards[taken], ended))
        widths = [n for f in interface.fields for n in f.choices or [1] * f.size]
        self.observed = np.repeat(list(map(table.name, observed)), widths).tolist()
        roles = {"observation": observed, "action": acted, "reward": paid}
        notes = [f"{k} from {listed(list(map(table.name, v)))}" for k, v in roles.items() if v]
        if alone := len(is_last.nonzero()[0]) - len(recordings):
            notes.append(f"{alone:,} row(s) that no other follows or precedes, and make no step")
        notes = [*table.form, *notes, *doubts, *timeline.notes]
        self.notice = f"{table.path.name}: {'; '.join(notes)}."
        return recordings

    def _observation_names(self, interface: Interface) -> Names:
        if interface.layout.pictures:
            raise UsageError(f"A log such as {self._table.path} cannot hold pictures. Use Minari.")
        usual = [names for field in interface.fields for names in _field_names(field)]
        return _chosen(self._settings.observation_columns, usual, "observation_columns")

    def _find(self, wanted: Names, setting: str) -> list[int]:
        other = ", or a function in demonstrations.reward" * (setting == "reward_column")
        return [self._table.require(names, setting, other) for names in wanted]

    def _names(self, columns: list[int], kind: str) -> tuple[str, ...]:
        """Return the columns' names with their units, or () if they are generic, like `obs_0`."""
        found = tuple(map(self._table.name_with_unit, columns))
        is_chosen = self._table.header and getattr(self._settings, f"{kind}_columns")
        is_bare = all(re.fullmatch(r"(?i)(obs|act)[\w.]*", name) for name in found)
        return found if is_chosen or (self._table.header and not is_bare) else ()

    def _numbers(self, columns: list[int]) -> np.ndarray:
        """Return the columns' values [N, columns], in the order of time."""
        return np.stack([self._table.numbers(column)[self._order] for column in columns], 1)

    def _error(self, row: int, problem: str) -> UsageError:
        return self._table.error(self._order[row], problem)

    def _frames(
        self, columns: list[int], interface: Interface, needed: np.ndarray | bool = True
    ) -> np.ndarray:
        numbers = self._numbers(columns)
        for row, index in np.argwhere(np.isnan(numbers) & np.reshape(needed, (-1, 1)))[:1]:
            raise self._error(row, f"{self._table.name(columns[index])} is empty, or NaN")
        parts = _encoded(numbers, interface)
        for field, part in zip(interface.fields, parts, strict=True):
            if field.choices:
                for row in np.flatnonzero((part.sum(1) != len(field.choices)) & needed)[:1]:
                    raise self._error(row, f"{field.name} is not one of its choices")
        return np.concatenate(parts, axis=1, dtype=float)

    def _require_decisions(self, timeline: Timeline, repeat: int) -> None:
        spanned = self._settings.steps_per_row or (repeat if timeline.stride == repeat else 1)
        if spanned != repeat:
            raise UsageError(
                f"action_repeat is {repeat}, but a row of {self._table.path} is taken for "
                f"{spanned} step(s) of the simulator. If each is one decision, with its rewards "
                f"summed, set demonstrations.steps_per_row to {repeat}."
            )


def _encoded(numbers: np.ndarray, interface: Interface) -> list[np.ndarray]:
    """Encode logged numbers [N, columns] as one array [N, size] for each field."""
    stops = np.cumsum([math.prod(field.shape) for field in interface.fields])
    pairs = zip(interface.fields, np.hsplit(numbers, stops[:-1]), strict=True)
    return [f.one_hot(values) if f.choices else f.from_origin(values) for f, values in pairs]


def _keys(interface: Interface) -> tuple[str, ...]:
    """Name each number of a Dict observation by its key, and an index if the key has several."""
    if not all(field.path and isinstance(field.path[0], str) for field in interface.fields):
        return ()
    return tuple(names[0] for field in interface.fields for names in _field_names(field))


def _chosen(given: Sequence[str], usual: Names, setting: str) -> Names:
    if given and len(given) != len(usual):
        raise UsageError(f"demonstrations.{setting} needs {len(usual)} names, got {len(given)}.")
    return [[name] for name in given] or usual


def _field_names(field: Field) -> Names:
    path = ".".join(map(str, field.path))
    stems = [path] if path and not path[0].isdigit() else []
    stems += [f"{prefix}.{path}".rstrip(".") for prefix in _OBSERVED]
    return _numbered(stems, math.prod(field.shape))


def _numbered(stems: list[str], count: int) -> Names:
    bare = stems if count == 1 else []
    return [[*bare, *(f"{stem}_{index}" for stem in stems)] for index in range(count)]
