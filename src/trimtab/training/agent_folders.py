"""The folders that a `trimtab.Agent` has been loaded from or saved to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.assembly.setup import Setup
from trimtab.assembly.variants import Variant, variant
from trimtab.config.stored import changes_from
from trimtab.core.errors import UsageError
from trimtab.envs.simulators.base import Description
from trimtab.loops.base import Start
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.folder import RunFolder
from trimtab.training.checkpointing import CheckpointManager


class AgentFolders:
    """A save writes only the new rows, so a folder must be as this agent left it."""

    def __init__(self, setup: Setup, about: dict[str, Any]) -> None:
        self._setup, self._about = setup, about
        self.known: dict[Path, tuple[CheckpointManager, bytes | None]] = {}
        """For each folder, its manager and the digest of its checkpoint."""

    def load(self, path: Path, description: Description) -> Start:
        setup, checkpoints = self._setup, self._manager(path, description.interface)
        self.known[path] = checkpoints, _digest(path)
        first = Variant(setup.config, setup.agent, description.interface)
        variants = partial(variant, first, description)
        return checkpoints.start(setup.config.run.seed, None, variants)[0]

    @contextmanager
    def writing(self, path: Path, interface: Interface) -> Iterator[CheckpointManager]:
        """Claim the folder, and lend what saves a checkpoint there."""
        folder, config = RunFolder(path), self._setup.config
        checkpoints, left = self.known.get(path, (None, None))
        if checkpoints is None or left != _digest(path):
            if folder.stored_config() is not None:
                raise UsageError(f"{path} holds another agent or run. Load it, or save elsewhere.")
            checkpoints = self._manager(path, interface)
        with folder.claimed():
            if not (stored := folder.stored_config()) or changes_from(config, stored):
                folder.write_config(config.for_file())
            self._setup.keep_inputs(interface, path)
            try:
                yield checkpoints
            finally:
                self.known[path] = checkpoints, _digest(path)

    def _manager(self, path: Path, interface: Interface) -> CheckpointManager:
        return CheckpointManager(path, self._setup.agent, interface, self._about)


def _digest(folder: Path) -> bytes | None:
    return Checkpoint(folder / "checkpoint").digest()
