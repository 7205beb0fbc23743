"""Whether a run's latest policy is as good as its best."""

import math
from pathlib import Path

from trimtab.store.folder import METRICS
from trimtab.store.metrics import read_rows
from trimtab.store.policies.file import best_rank, best_return

OF_RETURN, OF_PROGRESS = 0.2, 0.5
"""Far below is either share: of the best return, or of the way to it from the first."""


def shortfall(folder: Path) -> str | None:
    """A warning, if the last evaluation was far below the best."""
    if not ((folder / METRICS).is_file() and (found := best_return(folder))):
        return None
    try:
        rows = [row for row in read_rows(folder / METRICS)[0] if "eval_return" in row]
    except (ValueError, KeyError):  # A damaged file must not cost more than this advice.
        return None
    scores = [row.get("eval_score", row["eval_return"]) for row in rows]
    best, step = found
    if not scores or rows[-1]["step"] == step:
        return None
    if (breached := rows[-1].get("eval_breach_rate", 0)) > -(best_rank(folder) or (0,))[0]:
        return (
            f"The last policy breached a limit in {breached:.2%} of steps, more than the best, "
            f"from step {step:,}. To take that one, pass --best, or best=True in Python."
        )
    last = scores[-1]
    noise = rows[-1]["eval_std"] / 2
    progress = best - scores[0] if step else math.inf
    if best - last <= max(min(OF_RETURN * abs(best), OF_PROGRESS * progress), noise):
        return None
    return (
        f"The last policy scored {last:,.6g}, far below the best, which scored {best:,.6g} at step "
        f"{step:,}. To take that one, pass --best, or best=True in Python."
    )
