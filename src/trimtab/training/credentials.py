"""Keeps the credentials of a curriculum and of `set_env` out of the checkpoint."""

from typing import Any

import numpy as np

from trimtab.loops.change_check import packed, unpacked
from trimtab.store.folder import RunFolder
from trimtab.store.secrets import numbered, secrets_in, unnumbered


class Credentials:
    """A checkpoint refers to each by its number, and `config.toml` holds it.

    The curriculum's come first, so one that is replaced on resuming takes the old one's number.
    """

    def __init__(self, folder: RunFolder, curriculum: dict[str, Any]) -> None:
        self._folder, self._staged = folder, secrets_in(dict(sorted(curriculum.items())))

    def keep(self, env_kwargs: Any) -> None:
        """Adds to the config any credentials in these that it lacks."""
        if found := secrets_in(env_kwargs):
            known = self._known()
            self._folder.add_credentials([x for x in dict.fromkeys(found) if x not in known])

    def hidden(self, snapshot: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A loop's snapshot, with numbers in place of credentials."""
        changes = _changes(snapshot)
        self.keep(list(changes.values()))
        known = self._known() if changes else []
        return snapshot | {name: packed(numbered(x, known)) for name, x in changes.items()}

    def restored(self, saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inverse of `hidden`."""
        known, changes = self._known(), _changes(saved)
        return saved | {name: packed(unnumbered(x, known)) for name, x in changes.items()}

    def _known(self) -> list[str | int]:
        return self._staged + self._folder.credentials()


def _changes(snapshot: dict[str, np.ndarray]) -> dict[str, Any]:
    """The `env_kwargs` that running and sampled episodes began with, by their entry's name."""
    return {name: unpacked(x) for name, x in snapshot.items() if name.split("/")[-1] == "changes"}
