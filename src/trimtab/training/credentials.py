"""Keeps the credentials of a curriculum and of `set_env` out of the checkpoint."""

from typing import Any

import numpy as np

from trimtab.loops.change_check import packed, unpacked
from trimtab.store.folder import RunFolder
from trimtab.store.secrets import numbered, secrets_in, unnumbered


class Credentials:
    """Replaces credentials in a checkpoint by numbers, which refer to those in `config.toml`.

    The curriculum's come first, so one that is replaced on resuming takes the old one's number.
    """

    def __init__(self, folder: RunFolder, curriculum: dict[str, Any]) -> None:
        self._folder, self._staged = folder, secrets_in(dict(sorted(curriculum.items())))

    def keep(self, env_kwargs: Any) -> None:
        """Store in the config any credentials of these `env_kwargs` that it lacks."""
        if found := secrets_in(env_kwargs):
            known = self._known()
            self._folder.add_credentials([x for x in dict.fromkeys(found) if x not in known])

    def hidden(self, snapshot: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return a loop's snapshot with numbers in place of credentials."""
        changes = _changes(snapshot)
        self.keep(list(changes.values()))
        known = self._known() if changes else []
        return snapshot | {name: packed(numbered(x, known)) for name, x in changes.items()}

    def restored(self, saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Put back the credentials that `hidden` replaced."""
        known, changes = self._known(), _changes(saved)
        return saved | {name: packed(unnumbered(x, known)) for name, x in changes.items()}

    def _known(self) -> list[str | int]:
        return self._staged + self._folder.credentials()


def _changes(snapshot: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the snapshot's entries that hold the `env_kwargs` with which episodes began."""
    return {name: unpacked(x) for name, x in snapshot.items() if name.split("/")[-1] == "changes"}
