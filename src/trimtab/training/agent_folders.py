"""The folders that a `trimtab.Agent` has been loaded from or saved to."""

from pathlib import Path

from trimtab.assembly import datasets
from trimtab.assembly.setup import Setup
from trimtab.config.stored import changes_from
from trimtab.core.errors import UsageError
from trimtab.core.types import Weights
from trimtab.loops.base import Start
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.folder import RunFolder
from trimtab.training.backlog import Backlog
from trimtab.training.checkpointing import CheckpointManager, RunState


class AgentFolders:
    """A save writes only the new rows, so a folder must be as this agent left it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.known: dict[Path, tuple[CheckpointManager, bytes | None]] = {}
        """For each folder, its manager and the digest of its checkpoint."""

    def load(self, path: Path, interface: Interface) -> Start:
        checkpoints = self._manager(path, interface)
        self.known[path] = checkpoints, _digest(path)
        return checkpoints.start(self._setup.config.run.seed, None)[0]

    def save(self, path: Path, interface: Interface, backlog: Backlog, snapshot: Weights) -> None:
        folder, config = RunFolder(path), self._setup.config
        checkpoints, left = self.known.get(path, (None, None))
        if checkpoints is None or left != _digest(path):
            if folder.stored_config() is not None:
                raise UsageError(f"{path} holds another agent or run. Load it, or save elsewhere.")
            checkpoints = self._manager(path, interface)
        with folder.claimed():
            if not (stored := folder.stored_config()) or changes_from(config, stored):
                folder.write_config(config.for_file())
            datasets.keep(self._setup.experience, interface, path)
            try:
                checkpoints.save(backlog.train_step.state, backlog.counters, snapshot, RunState())
            finally:
                self.known[path] = checkpoints, _digest(path)

    def _manager(self, path: Path, interface: Interface) -> CheckpointManager:
        return CheckpointManager(path, self._setup.agent, interface, self._setup.about(interface))


def _digest(folder: Path) -> bytes | None:
    return Checkpoint(folder / "checkpoint").digest()
