"""The `eval` command: plays a policy, and any baseline, on one plant or a grid of plants."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from trimtab.cli import flags
from trimtab.cli.flags import Result
from trimtab.core.files import csv_bytes, require_free, write_atomically
from trimtab.monitor import traces
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.verdict import USUAL_EPISODES
from trimtab.spaces.observations import figure
from trimtab.training.assessment import Assessment, Assessor, grid_rows


def evaluate(words: Sequence[str]) -> Result:
    purpose = "Play fresh episodes with no exploration noise."
    parser = flags.command_parser("eval", "FOLDER [options]", purpose)
    flags.add_episode_options(parser, USUAL_EPISODES)
    parser.set_defaults(episodes=None)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each episode")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a row for each step")
    flags.add_control_options(parser)
    arguments = parser.parse_args(words)
    for path in filter(None, (arguments.csv, arguments.trace)):
        require_free(path)
    assessor = Assessor(arguments.folder, flags.control_options(arguments), arguments.trust)
    points = [] if arguments.grid is None else assessor.grid_points(arguments.grid)
    names = "seed", "best", "env", "accept_changed_env"
    options = {name: getattr(arguments, name) for name in names}
    plant = arguments.env_kwargs or {}
    trace, episodes = bool(arguments.trace) or assessor.is_judged, arguments.episodes
    if episodes is None:
        found, episodes = assessor.judge(plant, trace, **options), USUAL_EPISODES
    else:
        found = assessor.assess(plant, episodes, trace=trace, **options)
    if arguments.csv:
        write_atomically(arguments.csv, csv_bytes(_episode_rows(found.seeds)))
    if arguments.trace:
        write_atomically(arguments.trace, csv_bytes(traces.step_rows(found.traces)))
    found = assessor.probed(found, **options)
    result = _as_result(found)
    _show(found)
    if grid := [assessor.assess(plant | point, episodes, **options) for point in points]:
        result["grid"] = [{"env_kwargs": each.plant} | _as_result(each) for each in grid]
        _show_table(*grid_rows(grid))
    return result


def _as_result(found: Assessment) -> Result:
    result = _figures(found.policy) | _probes(found, "policy")
    if len(found.seeds) > 1:
        result["seeds"] = {seed: part.mean for seed, part in found.seeds.items()}
        if any((each := {seed: _probes(found, f"seed {seed}") for seed in found.seeds}).values()):
            result["by_seed"] = each
    if found.baseline and found.advantage:
        result["baseline"] = _figures(found.baseline) | _probes(found, "baseline")
        result["advantage"] = found.advantage.figures
    return result | {"verdict": found.verdict.as_dict()}


def _probes(found: Assessment, controller: str) -> Result:
    result: Result = {}
    if controller in found.margins:
        result["margins"] = asdict(found.margins[controller])
    if controller in found.responses:
        responses = found.responses[controller].items()
        result["step_responses"] = {signal: each.as_dict() for signal, each in responses}
    return result


def _figures(evaluation: Evaluation) -> Result:
    result: Result = {"mean": evaluation.mean, "std": evaluation.std}
    result |= {"returns": evaluation.returns, "lengths": evaluation.lengths}
    result |= {"capped": sum(evaluation.capped), "failed": sum(evaluation.failures)}
    rates = {"success_rate": evaluation.success_rate, "breach_rate": evaluation.breach_rate}
    result |= {name: rate for name, rate in rates.items() if rate is not None}
    if evaluation.agent_means:
        result |= {"score": evaluation.score, "agents": evaluation.agent_means}
    if evaluation.traces:
        result["travel"] = traces.travel(evaluation.traces)
        seconds = evaluation.traces[0].seconds
        result["responses"] = {
            signal: each._asdict() | {"settling_seconds": seconds(each.settling_time)}
            for (signal, _), each in traces.responses(evaluation.traces).items()
        }
    return result


def _show(found: Assessment) -> None:
    for name, mean in found.policy.agent_means.items():
        print(f"{name}: {figure(mean)}")
    for seed, part in found.seeds.items() if len(found.seeds) > 1 else ():
        print(f"seed {seed}: {part}")
    print(found.policy)
    if found.baseline:
        print(f"baseline: {found.baseline}")
    print("\n".join(found.verdict.lines))
    if rows := found.rows:
        _show_table(["", *found.traces], rows)
    if notes := found.notes:
        print("", *notes, sep="\n")


def _show_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    print()
    Console(width=200, markup=False, emoji=False).print(table)


def _episode_rows(parts: dict[int, Evaluation]) -> Iterator[Sequence[Any]]:
    yield "run_seed", "episode", "seed", "return", "length", "success", "capped", "failed"
    for run_seed, part in parts.items():
        successes = ["" if success is None else int(success) for success in part.successes]
        ends = successes, map(int, part.capped), part.failures
        episodes = zip(part.seeds, part.returns, part.lengths, *ends, strict=True)
        yield from ([run_seed, number, *row] for number, row in enumerate(episodes))
