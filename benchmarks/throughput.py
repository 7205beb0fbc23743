"""Time trimtab against its peers at equal settings, on the CPU, and print Markdown tables.

The libraries take turns, each in a fresh process, because only ratios from one interleaved run
can be trusted. Start-up, compilation and the random warm-up are not timed. Each peer keeps the
thread count that was fastest for it in the first round; trimtab runs as it comes.
"""

import argparse
import json
import platform
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

from runners.launch import BENCHMARKS, BenchmarkError, interpreter, launch
from runners.protocol import Job, usable_cores
from runners.tables import Series, version_list, workload_table
from workloads import WORKLOADS

PEERS = list(dict.fromkeys(peer for each in WORKLOADS.values() for peer in each.task.peers))
# Learning in blocks acts on weights up to a block old. The peers do not, so it gets no ratio.
LONG_BLOCK = 20


def main() -> None:
    arguments = parse_arguments()
    peers_dir = arguments.peers_dir
    tables = {name: plan(name, arguments.peers) for name in arguments.workloads}
    all_rows = [row for rows in tables.values() for row in rows]
    for row in all_rows:  # Install first, so that a failure there costs no measurements.
        interpreter(row.job.library, peers_dir)

    flops = launch(Job("matmul", "square matrices"), peers_dir).rate
    machine = {"cpu": cpu_model(), "cores": usable_cores(), "gflops": flops / 1e9}
    for name, rows in tables.items():
        for _ in range(arguments.rounds):
            for row in rows:
                add_round(row, peers_dir)
        print(workload_table(name, rows, flops), end="\n\n", flush=True)
        if arguments.json:  # After every workload, so that a later failure loses nothing.
            series = [asdict(row) for row in all_rows if row.rates]
            arguments.json.write_text(json.dumps({**machine, "series": series}, indent=2) + "\n")
    print(
        f"{machine['cpu']}, {machine['cores']} cores, {machine['gflops']:.0f} GFLOP/s in float32. "
        f"Python {platform.python_version()}. Rounds: {arguments.rounds}.\n"
    )
    print(version_list(all_rows))


def plan(name: str, peers: list[str]) -> list[Series]:
    """The rows of a workload's table, trimtab at equal settings first."""
    workload = WORKLOADS[name]
    jobs = [Job("trimtab", name)]
    if workload.algorithm != "ppo" and not (
        workload.task.on_device or workload.hindsight or workload.eyes
    ):
        jobs.append(Job("trimtab", name, block=LONG_BLOCK))
    jobs += [Job(peer, name) for peer in workload.task.peers if peer in peers]
    return [Series(job) for job in jobs]


def add_round(row: Series, peers_dir: Path) -> None:
    candidates = [row.job]
    if row.is_peer and not row.rates:
        cores = usable_cores()
        thread_counts = sorted({min(count, cores) for count in (1, 2, 4, cores)})
        candidates = [replace(row.job, threads=count) for count in thread_counts]
    trials = [(job, launch(job, peers_dir)) for job in candidates]
    job, best = max(trials, key=lambda trial: trial[1].rate)
    row.job, row.versions = replace(job, expected_rate=best.rate), best.versions
    row.rates.append(best.rate)
    progress = f"{job.workload_name}, round {len(row.rates)}: {row.label}: {best.rate:,.0f} steps/s"
    print(progress, file=sys.stderr)


def cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return match[1]
    return platform.processor() or platform.machine()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=list(WORKLOADS),
        metavar="WORKLOAD",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns for each library (default: 3)")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all; empty: none"
    )
    parser.add_argument(
        "--peers-dir",
        type=Path,
        default=BENCHMARKS.parent / ".peers",
        metavar="DIR",
        help="the peers' virtual environments, created if missing (default: .peers)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round here")
    arguments = parser.parse_args()
    # Not `choices`, which Python 3.11 cannot combine with an optional list of positionals.
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the folder {arguments.json.parent} does not exist")
    return arguments


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
