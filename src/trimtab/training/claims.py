"""Locks a job's folders, and delays writing to them until the job can no longer be refused."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from trimtab.assembly.setup import Setup
from trimtab.config.request import Config
from trimtab.config.stored import changes_from
from trimtab.core.errors import RunError, UsageError
from trimtab.core.files import write_atomically
from trimtab.spaces.interface import Interface
from trimtab.store.folder import CONFIG, RECORD, RunFolder
from trimtab.training.checkpointing import require_checkpoint
from trimtab.training.ending import status_after


class Claims:
    def __init__(
        self, setup: Setup, interface: Interface, entries: dict[str, Any], stack: ExitStack
    ) -> None:
        """`entries` are written to the record of each folder when it is committed."""
        self._setup, self._entries, self._stack = setup, entries, stack
        self._interface = interface
        self._waiting: dict[RunFolder, Config] = {}
        self._held: list[RunFolder] = []

    @property
    def has_begun(self) -> bool:
        return len(self._waiting) < len(self._held)

    def take(self, folder: RunFolder, config: Config, expected: Any, clear: bool = False) -> None:
        """Lock a folder, and check that its config is still the `expected` one."""
        self._stack.enter_context(folder.claimed())
        if folder.stored_config() != expected:
            raise UsageError(f"Another job has just changed {folder.path}.")
        if clear:
            folder.clear()
        require_checkpoint(folder.path)
        self._waiting[folder] = config
        self._held.append(folder)

    def commit_provisionally(
        self, folder: RunFolder, seeds: Sequence[RunFolder]
    ) -> Callable[[], bool]:
        """Commit the parent folder of seeds whose own processes may yet refuse the job.

        Return a function that undoes this if no seed has changed, and tells whether it did so.
        """
        paths = folder.path / CONFIG, folder.path / RECORD
        kept = {path: path.read_bytes() for path in paths if path.exists()}
        records = [seed.record() for seed in seeds]
        self.commit(folder)

        def undo() -> bool:
            if not kept or records != [seed.record() for seed in seeds]:
                return False
            for path, content in kept.items():
                write_atomically(path, content)
            return True

        return undo

    def end(self, error: BaseException) -> None:
        for folder in self._held:
            with suppress(RunError):  # The disk may be what failed.
                if folder not in self._waiting and folder.record().get("status") == "running":
                    folder.update_record(**status_after(error))

    def commit(self, folder: RunFolder) -> None:
        config, stored, record = self._waiting.pop(folder), folder.stored_config(), folder.record()
        changes = changes_from(config, stored).items() if stored else ()
        folder.write_config(config.for_file())
        self._setup.keep_inputs(self._interface, folder.path)
        first = {key: value for key, value in record.items() if key == "git"}
        folder.update_record(status="running", error=None, failed_at=None, **self._entries | first)
        tuned = {name: pair for name, pair in changes if config.schema.entries[name].rules.tunable}
        if tuned and config.run.seeds is None:  # With several seeds, each records its own changes.
            folder.note_changes(record.get("steps", 0), tuned)
