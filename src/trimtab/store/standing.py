"""Whether a run's latest policy is as good as its best."""

from pathlib import Path

from trimtab.store.files import load_tensors
from trimtab.store.folder import METRICS
from trimtab.store.metrics import read_rows
from trimtab.store.policy_file import BEST

FAR_BELOW = 0.2
"""Of the best return, or of the way from the worst to it if that is shorter."""


def shortfall(folder: Path) -> str | None:
    """A warning, if the last evaluation was far below the best."""
    if not ((folder / BEST).is_file() and (folder / METRICS).is_file()):
        return None
    rows = [row for row in read_rows(folder / METRICS)[0] if "eval_return" in row]
    scores = [row.get("eval_score", row["eval_return"]) for row in rows]
    about = load_tensors(folder / BEST, "policy")[1]["about"]
    if not scores or rows[-1]["step"] == about["step"]:
        return None
    best, last = about["return"], scores[-1]
    noise = rows[-1]["eval_std"] / 2
    if best - last <= max(FAR_BELOW * min(abs(best), best - min(scores)), noise):
        return None
    return (
        f"The last policy scored {last:,.6g}, far below the best, which scored {best:,.6g} at step "
        f"{about['step']:,}. To take that one, pass --best, or best=True in Python."
    )
