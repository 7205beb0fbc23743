"""`trimtab.fit`: from logs to the file of a plant's model."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trimtab.assembly import from_logs
from trimtab.assembly.environment import read_logs
from trimtab.assembly.machine.host_state import as_guest, use_compilation_cache
from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.files import require_free
from trimtab.envs.plants.model import PlantModel
from trimtab.fitting import excitation
from trimtab.fitting.summary import described

PathLike = str | os.PathLike[str]


def fit(
    *logs: PathLike,
    out: PathLike,
    config: PathLike | None = None,
    force: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Path:
    """Fit a model to logs, and return its file. `settings` are those of an offline run.

    An earlier model at `out` is replaced only with `force`.
    """
    path = Path(out).expanduser().absolute()
    if not references.is_model(str(path)):
        raise UsageError(f"A model's file should end in .safetensors, got {out}.")
    if not force:
        require_free(path, ", or pass --force")
    elif path.exists():
        PlantModel.load(path)  # Anything else there, such as a policy, is kept.
    keywords = {"algorithm": "auto", **settings, "offline": True}
    keywords |= {"demonstrations.load": list(map(str, logs))} if logs else {}
    asked = Config.gather(Path(config) if config else None, keywords)
    if not asked["demonstrations.load"]:
        raise UsageError("Name a log, as in: trimtab fit log.csv --out plant.safetensors")
    with as_guest(), ExitStack() as stack:
        use_compilation_cache()
        data, description, notices = read_logs(asked, stack)
        try:
            found = from_logs.fit_to(data, description)
        except UsageError as error:
            raise UsageError(f"These logs cannot be fitted, as {error}.") from None
        if (shows := excitation.of(found)).is_blind.any():
            raise UsageError(excitation.advice(found, shows.is_blind))
        model = described(found, found.model(), from_logs.doubt_about(found, shows))
    model.save(path)
    for line in () if quiet else (*notices, f"Wrote {path}. {model.about['text']}"):
        print(line)
    if doubt := model.about["doubt"]:
        warnings.warn(f"A policy that is learned in this model may fail, as {doubt}.", stacklevel=2)
    return path
