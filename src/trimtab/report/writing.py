"""Puts a report together, and writes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import matplotlib

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.files import write_atomically
from trimtab.policy.file import LATEST, stored_interface
from trimtab.report import control, diagnostics, figure_files, one_run, page, plant, several_runs
from trimtab.report.drawing import STYLE, Plot
from trimtab.report.page import PageTable
from trimtab.report.reading import RunLog, grouped, read_logs
from trimtab.store import choices
from trimtab.store.folder import CONFIG, RunFolder, dotted
from trimtab.training.assessment import Assessor


@dataclass(frozen=True)
class ReportOptions:
    figures: Path | None = None
    """A folder in which to save each plot as a picture and a CSV file."""
    format: str = "png"
    dimensions: Sequence[int] | None = None
    play: bool = True
    within: Path | None = None
    """The runs are named relative to this folder."""
    trust: bool = False
    best: bool = False
    control: Mapping[str, Any] = field(default_factory=dict)
    """A baseline, and settings such as `limits` and `follow`, which replace the run's own."""
    grid: Mapping[str, Any] | None = None
    labels: Sequence[str] = ()
    smoothing: int = 1

    @property
    def asks_for_control(self) -> bool:
        return self.grid is not None or any(x is not False for x in self.control.values())


def write_report(
    paths: Sequence[Path],
    out: Path,
    options: ReportOptions,
    first: Sequence[PageTable] = (),
    title: str = "",
) -> tuple[list[Path], list[str]]:
    """Write a report. Return the files written, and the reason for each path left out."""
    _require_replaceable(out)
    is_model = len(paths) == 1 and references.is_model(str(paths[0]))
    logs, skipped = ([], []) if is_model else read_logs(paths)
    if options.smoothing < 1 or options.smoothing % 2 == 0:
        raise UsageError(f"--smooth takes an odd number from 1 on, got {options.smoothing}.")
    if options.labels and len(logs) == 1:
        raise UsageError("--labels names groups of runs, and this is one run.")
    logs = [replace(log, smoothing=options.smoothing) for log in logs]
    if options.within and len(logs) > 1:
        logs = [replace(log, path=log.path.relative_to(options.within)) for log in logs]
    sections: list[Plot | PageTable] = list(first)
    with matplotlib.rc_context(STYLE):
        if is_model:
            title, sections = str(paths[0]), plant.sections(paths[0])
        elif len(logs) == 1:
            title, log = title or str(logs[0].path), logs[0]
            sections += [_summary(log), *_as_controller(log.path, log, options)]
            sections += one_run.from_metrics(log)
            sections += diagnostics.from_checkpoint(
                log.path, options.dimensions, options.play, options.trust
            )
            settings = list(log.settings.items())
            sections.append(PageTable("Settings", "As in config.toml.", (), settings))
        else:
            groups, differing = grouped(logs, options.labels)
            title = title or f"{len(logs)} runs of {len(groups)} config{'s' * (len(groups) > 1)}"
            sections += several_runs.compare(groups, differing)
            if len(paths) == 1 and (paths[0] / CONFIG).is_file():
                sections += _as_controller(paths[0], logs[0], options)
            elif options.asks_for_control:
                raise UsageError(
                    "A baseline, a grid, margins and traces are for a report on one run."
                )
        if skipped:
            sections.append(PageTable("Left out", "", (), [[line] for line in skipped]))
        files = {out: page.render(title, sections).encode()}
        for plot in sections:
            if options.figures and isinstance(plot, Plot) and plot.figure is not None:
                for name, content in figure_files.files_of(plot, options.format):
                    _require_replaceable(options.figures / name)
                    files[options.figures / name] = content
    for path, content in files.items():
        write_atomically(path, content)
    return list(files), skipped


def _as_controller(folder: Path, log: RunLog, options: ReportOptions) -> Iterator[Plot | PageTable]:
    """Yield the control sections. Raise if they fail and were asked for; else note the cause."""
    is_asked = options.asks_for_control
    can_play = options.play and not options.within and (log.path / LATEST).exists()
    if not (is_asked or (can_play and not stored_interface(log.path).team)):
        return
    try:
        assessor = Assessor(folder, options.control, options.trust)
        yield from control.as_controller(assessor, options.best)
        if options.grid is not None or assessor.has_ranges:
            points = assessor.grid_points(options.grid or {})
            yield from control.over_grid(assessor, points, options.best)
    except TrimtabError as error:
        if is_asked:
            raise
        cause = RunFolder(folder).scrubbed(str(error))
        yield Plot("traces", "As a controller", f"No episodes could be played: {cause}")


def _summary(log: RunLog) -> PageTable:
    settings, record = log.settings, log.record
    steps, scores = log.series("step")[1], log.series("eval_return")[1]
    last = []
    if log.standing:
        means = [f"{mean:,.5g}" for mean in scores[-1:] if not log.standing.failure_rate]
        last = [*means, log.standing.flaws]
    rows = {
        "job": f"{settings['algorithm']} ({settings['preset']}) on {settings.get('env')}",
        "status": f"{log.status} at step {int(steps[-1]) if len(steps) else 0:,}",
        "cause": record.get("error"),
        "last evaluation": ", and ".join(filter(None, last)),
        "verdict": (record.get("verdict") or {}).get("text"),
        **{
            f"auto at step {choice['step']:,}": (
                f"{choice['reason']}: {choices.shown(choice['settings'])} ({choice['outcome']})"
            )
            for choice in record.get("choices", ())
        },
        **{f"trial to step {each['step']:,}": each["text"] for each in record.get("trials", ())},
        **{
            name.replace("_", " "): f"{x:,.5g}" if isinstance(x, float | int) else x
            for name, x in record.get("estimate", {}).items()
        },
        "device": record.get("device"),
        "versions": ", ".join(f"{k} {v}" for k, v in record.get("versions", {}).items()),
        **dotted({"git": record.get("git") or {}}),
    }
    shown = [(name, value) for name, value in rows.items() if value or name == "git.clean"]
    return PageTable("Summary", "", (), shown)


def _require_replaceable(path: Path) -> None:
    has_content = path.exists() and path.stat().st_size
    mark = ",".join(figure_files.HEADER) if path.suffix == ".csv" else page.MARK
    if path.is_dir() or (has_content and mark.encode() not in path.read_bytes()):
        raise UsageError(f"{path} exists and is not from an earlier report. Choose another name.")
