"""Puts a report together, and writes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import matplotlib

from trimtab.core.errors import UsageError
from trimtab.report import diagnostics, one_run, page, several_runs
from trimtab.report.drawing import STYLE, Plot
from trimtab.report.page import PageTable
from trimtab.report.reading import Trace, grouped, read_traces
from trimtab.store.files import write_atomically
from trimtab.store.folder import dotted


@dataclass(frozen=True)
class ReportOptions:
    figures: Path | None = None
    """A folder that gets each figure as a file."""
    format: str = "png"
    dimensions: Sequence[int] | None = None
    play: bool = True
    within: Path | None = None
    """A folder to leave out of the runs' names."""
    trust: bool = False


def write_report(
    paths: Sequence[Path],
    out: Path,
    options: ReportOptions,
    first: Sequence[PageTable] = (),
    title: str = "",
) -> tuple[list[Path], list[str]]:
    """The files that were written, and a line on each path that was left out."""
    _require_replaceable(out)
    traces, skipped = read_traces(paths)
    if options.within and len(traces) > 1:
        traces = [replace(trace, path=trace.path.relative_to(options.within)) for trace in traces]
    sections: list[Plot | PageTable] = list(first)
    with matplotlib.rc_context(STYLE):
        if len(traces) == 1:
            title, trace = title or str(traces[0].path), traces[0]
            sections += [_summary(trace), *one_run.from_metrics(trace)]
            sections += diagnostics.from_checkpoint(
                trace.path, options.dimensions, options.play, options.trust
            )
            settings = list(trace.settings.items())
            sections.append(PageTable("Settings", "As in config.toml.", (), settings))
        else:
            groups, differing = grouped(traces)
            title = title or f"{len(traces)} runs of {len(groups)} config{'s' * (len(groups) > 1)}"
            sections += several_runs.compare(groups, differing)
        if skipped:
            sections.append(PageTable("Left out", "", (), [[line] for line in skipped]))
        files = {out: page.render(title, sections).encode()}
        for plot in sections if options.figures else ():
            if options.figures and isinstance(plot, Plot) and plot.figure is not None:
                path = options.figures / f"{plot.name}.{options.format}"
                _require_replaceable(path)
                files[path] = page.picture(plot, options.format)
    for path, content in files.items():
        write_atomically(path, content)
    return list(files), skipped


def _summary(trace: Trace) -> PageTable:
    settings, record = trace.settings, trace.record
    steps, scores = trace.series("step")[1], trace.series("eval_return")[1]
    rows = {
        "job": f"{settings['algorithm']} ({settings['preset']}) on {settings.get('env')}",
        "status": f"{trace.status} at step {int(steps[-1]) if len(steps) else 0:,}",
        "cause": record.get("error"),
        "last evaluation": len(scores) and f"{scores[-1]:,.5g}",
        "device": record.get("device"),
        "versions": ", ".join(f"{k} {v}" for k, v in record.get("versions", {}).items()),
        **dotted({"git": record.get("git") or {}}),
    }
    shown = [(name, value) for name, value in rows.items() if value or name == "git.clean"]
    return PageTable("Summary", "", (), shown)


def _require_replaceable(path: Path) -> None:
    has_content = path.exists() and path.stat().st_size
    if path.is_dir() or (has_content and page.MARK.encode() not in path.read_bytes()):
        raise UsageError(f"{path} exists and is not from an earlier report. Choose another name.")
