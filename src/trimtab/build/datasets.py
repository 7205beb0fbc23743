"""The episodes that a run is given: demonstrations, and the elite of earlier runs."""

from pathlib import Path

from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.replay.demonstrations import Demonstrations
from trimtab.spaces.interface import Interface
from trimtab.store.datasets.controller_log import read_log
from trimtab.store.datasets.minari_dataset import data_folder, read_dataset
from trimtab.store.datasets.recordings import Recording, load_recordings, save_recordings

Experience = dict[str, list[Recording]]
"""By the name of the part that takes them."""


def gather(config: Config, interface: Interface, folder: Path | None) -> Experience:
    """The run's own copy comes first, so that a changed file cannot change a continued run."""
    experience = {}
    for part in "demonstrations", "elite":
        if not (names := config.given.get(f"{part}.load")):
            continue
        if folder and (copy := _copy(folder, part)).exists():
            experience[part] = load_recordings(copy, interface)
            continue
        recordings = [each for name in names for each in _read(name, config, interface)]
        if part == "elite":  # An archive may hold episodes of the archives that its run loaded.
            recordings = list({each.frames.tobytes(): each for each in recordings}.values())
        experience[part] = recordings
    return experience


def keep(experience: Experience, interface: Interface, folder: Path) -> None:
    for part, recordings in experience.items():
        if not (copy := _copy(folder, part)).exists():
            save_recordings(copy, recordings, interface)


def _copy(folder: Path, part: str) -> Path:
    return folder / "inputs" / f"{part}.safetensors"


def _read(name: str, config: Config, interface: Interface) -> list[Recording]:
    path = Path(name)
    if path.suffix == ".safetensors" or (path.is_dir() and not data_folder(name)):
        return load_recordings(path, interface)
    if config["residual"]:
        raise UsageError(f"residual cannot learn from {name}, which holds no corrections.")
    if path.is_file():
        log = config.build(Demonstrations, loaded=())
        columns = log.observation_columns, log.action_columns, log.reward_column
        recordings = read_log(path, interface, *columns)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        raise UsageError(f"There is no file {name}.")
    else:
        recordings = read_dataset(name, interface)
    if not recordings:
        raise UsageError(f"{name} holds no complete step.")
    return [each.with_features(interface) for each in recordings]
