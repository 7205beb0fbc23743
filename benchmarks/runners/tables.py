"""The benchmark's results, and their form in Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from workloads import WORKLOADS

from .protocol import Job


@dataclass
class Series:
    """One row of a table: a job, and its steps a second in each round."""

    job: Job
    rates: list[float] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        return self.job.library != "trimtab"

    @property
    def label(self) -> str:
        if self.is_peer:
            return f"{self.job.library}, threads={self.job.threads}"
        return "trimtab" if self.job.block is None else f"trimtab, block={self.job.block}"


def workload_table(name: str, rows: Sequence[Series], machine_flops: float) -> str:
    """The first row is trimtab at equal settings, for which the ratios are quoted."""
    workload, trimtab = WORKLOADS[name], rows[0]
    lines = [
        f"### {name}: {workload.algorithm.upper()}, {workload.task.env_id}, "
        f"hidden {','.join(map(str, workload.hidden))}, batch {workload.batch_size}",
        "",
        "| library | steps/s, median (min-max) | trimtab / peer, median (min-max) |",
        "| --- | ---: | ---: |",
    ]
    for row in rows:
        ratio = _ratio(trimtab, row) if row.is_peer else ""
        lines.append(f"| {row.label} | {_spread(row.rates, _style(row.rates[0]))} | {ratio} |")
    if peers := [row for row in rows if row.is_peer]:
        fastest = max(peers, key=lambda row: median(row.rates))
        lines.append(f"| **fastest peer** ({fastest.job.library}) | | {_ratio(trimtab, fastest)} |")
    limit = machine_flops / workload.flops_per_step
    lines.append(
        f"| matrix-multiply limit ({workload.flops_per_step / 1e6:.3g} MFLOP a step) "
        f"| {limit:{_style(limit)}} | |"
    )
    return "\n".join(lines)


def version_list(rows: Sequence[Series]) -> str:
    versions = {row.job.library: row.versions for row in rows}
    return "\n".join(
        f"- {library}: " + ", ".join(f"{name} {number}" for name, number in packages.items())
        for library, packages in versions.items()
    )


def _ratio(ours: Series, theirs: Series) -> str:
    # Round by round, so that a machine whose speed drifts affects both sides alike.
    return _spread([a / b for a, b in zip(ours.rates, theirs.rates, strict=True)], ".2f")


def _style(rate: float) -> str:
    return ",.0f" if rate >= 20 else ".2f"


def _spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}}-{max(values):{style}})"
