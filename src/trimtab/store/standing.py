"""Whether a run's latest policy is as good as its best."""

from pathlib import Path

from trimtab.store.files import reading
from trimtab.store.folder import METRICS
from trimtab.store.metrics import read_rows
from trimtab.store.policy_file import best_return

FAR_BELOW = 0.2
"""Of the best return, or of the way from the worst to it if that is shorter."""


def shortfall(folder: Path) -> str | None:
    """A warning, if the last evaluation was far below the best."""
    if not ((folder / METRICS).is_file() and (found := best_return(folder))):
        return None
    with reading(folder / METRICS):
        rows = [row for row in read_rows(folder / METRICS)[0] if "eval_return" in row]
    scores = [row.get("eval_score", row["eval_return"]) for row in rows]
    best, step = found
    if not scores or rows[-1]["step"] == step:
        return None
    last = scores[-1]
    noise = rows[-1]["eval_std"] / 2
    if best - last <= max(FAR_BELOW * min(abs(best), best - min(scores)), noise):
        return None
    return (
        f"The last policy scored {last:,.6g}, far below the best, which scored {best:,.6g} at step "
        f"{step:,}. To take that one, pass --best, or best=True in Python."
    )
