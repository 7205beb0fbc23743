"""Warns when a run's latest policy is much worse than its best."""

import math
from contextlib import suppress
from pathlib import Path

from trimtab.core.errors import UsageError
from trimtab.core.files import load_tensors, reading
from trimtab.monitor.standing import Standing
from trimtab.policy.file import BEST
from trimtab.store.folder import METRICS, RunFolder
from trimtab.store.metrics import read_rows

OF_RETURN, OF_PROGRESS = 0.2, 0.5
"""A drop is reported beyond either share: of the best return, or of its gain over the first."""


def best_standing(folder: Path) -> tuple[Standing, int] | None:
    """Return the best policy's standing and step, or None if it is unreadable or unrated."""
    with suppress(UsageError), reading(folder / BEST):
        about = load_tensors(folder / BEST, "policy")[1]["about"]
        figures = float(about["return"]), float(about.get("breach_rate", 0))
        return Standing.read(about, *figures), int(about["step"])
    return None


def last_standing(folder: Path) -> Standing | None:
    """Return the standing of a run's last evaluation, or None if it has had none."""
    record = RunFolder(folder).record()
    if not (record.get("standing", True) and (rows := _evaluations(folder))):
        return None
    return Standing.read(record, _score(rows[-1]), rows[-1].get("eval_breach_rate", 0))


def shortfall(folder: Path) -> str | None:
    rows, found, last = _evaluations(folder), best_standing(folder), last_standing(folder)
    if not (found and last) or rows[-1]["step"] == found[1] or not found[0].outranks(last):
        return None
    best, step = found
    is_untrained = any(row["step"] >= step and not row["updates"] for row in rows)
    other = "the one that the run began with" if is_untrained else f"the best, from step {step:,}"
    if last.faults > best.faults:
        problem = f"The last policy {last.flaws}, more than {other}."
    elif last.escapes(best):
        problem = f"The last policy ends its episodes early, and only so outscores {other}."
    else:
        progress = math.inf if is_untrained else best.score - _score(rows[0])
        margin = min(OF_RETURN * abs(best.score), OF_PROGRESS * progress)
        if best.score - last.score <= max(margin, rows[-1].get("eval_std", 0) / 2):
            return None
        problem = f"The last policy scored {last.score:,.6g}, far below {other}, which scored "
        problem += f"{best.score:,.6g}."
    way = " To take that one, pass --best, or best=True in Python."
    return problem if is_untrained else problem + way


def _evaluations(folder: Path) -> list[dict[str, float]]:
    # A damaged metrics.csv only means that there is no warning.
    with suppress(OSError, ValueError, KeyError):
        return [row for row in read_rows(folder / METRICS)[0] if "eval_length" in row]
    return []


def _score(row: dict[str, float]) -> float:
    return row.get("eval_score", row.get("eval_return", -math.inf))
