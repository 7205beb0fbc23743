"""The `check`, `fit`, `play`, `report`, `export` and `sweep` commands."""

import importlib.util
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from trimtab.assembly.agreement import require_fit
from trimtab.assembly.control import require_signals
from trimtab.check.checkup import check as run_checks
from trimtab.cli import flags
from trimtab.cli.flags import Result
from trimtab.config.request import Config
from trimtab.config.schema import schema_of
from trimtab.core.errors import UsageError, require_extra
from trimtab.core.files import require_free
from trimtab.core.randomness import Stream
from trimtab.core.shell import expanded
from trimtab.envs.multi_agent.team import Teamwork
from trimtab.envs.multi_agent.unity import Unity
from trimtab.envs.pixels import Pixels
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.plants.plant import Plant
from trimtab.envs.source import Source
from trimtab.export import export as write_export
from trimtab.export.onnx_model import OnnxOptions
from trimtab.learners.sac import SAC
from trimtab.learners.td3 import TD3
from trimtab.monitor import video
from trimtab.monitor.evaluation import episode_seeds
from trimtab.monitor.progress import choose_display
from trimtab.monitor.references import evaluate_baseline
from trimtab.monitor.shortfall import shortfall
from trimtab.policy.file import load_policy, needs_candidates
from trimtab.replay.demonstrations import Demonstrations
from trimtab.sweep.plan import SweepPlan
from trimtab.sweep.run import one_run, run_sweep
from trimtab.training.api import Run, evaluation_job, execute
from trimtab.training.fitting_api import fit as fit_model

_OF_THE_TASK = (Source, Plant, Pixels, Teamwork, Unity)


def check(words: Sequence[str]) -> Result:
    purpose = "Say what in an environment would spoil training, and the fix."
    parser = flags.command_parser("check", "ENV [settings]", purpose)
    parser.add_argument("environment", metavar="env", help="as for train")
    meaning = "for each kind of trial [2]"
    parser.add_argument("--seconds", type=flags.positive, default=2.0, metavar="X", help=meaning)
    schema = schema_of(TD3)
    shown = schema.where(lambda e: e.part in _OF_THE_TASK and not e.rules.is_bookkeeping)
    flags.add_settings(parser, schema, shown)
    arguments, settings = flags.parse(parser, schema, words)
    config = Config.gather(None, {"algorithm": "td3", "env": arguments.environment, **settings})
    result = run_checks(config.build(Source), arguments.seconds)
    for finding in result.findings:
        print(f"{finding.level} ({finding.name}): {finding.problem}")
        print(f"  {finding.fix}\n" * bool(finding.fix), end="")
    if result.steps_per_second:
        returns = (result.random_return, result.midpoint_return)
        texts = ["unknown (no episode ended)" if x is None else f"{x:,.4g}" for x in returns]
        print(f"{result.steps_per_second:,.0f} steps a second.", end=" ")
        print("Return of random actions: {}; of midpoint actions: {}.".format(*texts))
    usable = all(finding.level != "error" for finding in result.findings)
    if usable:
        _check_as_controlled(config)
    is_brief = any(finding.name == "too little" for finding in result.findings)
    verdict = "It saw too little for a verdict." if is_brief else "It can be trained on."
    print(verdict if usable else "Training would stop.")
    return asdict(result) | {"findings": [f._asdict() for f in result.findings], "ok": usable}


def _check_as_controlled(config: Config) -> None:
    source = config.build(Source)
    if source.limits or source.follow:
        with closing(source.open(1)) as simulators:
            require_signals(simulators)
    if source.baseline:
        print(f"The baseline: {evaluate_baseline(source, [0], config['eval_max_steps'])}")


def fit(words: Sequence[str]) -> Result:
    purpose = "Fit a model of a plant to its logs. The file is an env for every other command."
    parser = flags.command_parser("fit", "LOG... --out FILE [--config FILE] [settings]", purpose)
    parser.add_argument("logs", nargs="*", type=Path, help="logs, Minari datasets or run folders")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".safetensors")
    parser.add_argument("--config", type=Path, metavar="FILE", help="an offline run's; flags win")
    parser.add_argument("--force", action="store_true", help="replace an earlier model")
    schema = schema_of(SAC)
    columns = set(schema.where(lambda entry: entry.part is Demonstrations))
    columns -= {"demonstrations.load", "demonstrations.share"}
    flags.add_settings(parser, schema, {*columns, "action_low", "action_high"})
    arguments, settings = flags.parse(parser, schema, words)
    options = {name: getattr(arguments, name) for name in ("out", "config", "force")}
    files = [fit_model(*expanded(arguments.logs), **options, **settings)]
    if importlib.util.find_spec("matplotlib"):
        from trimtab.report.writing import ReportOptions, write_report

        files += write_report(files, files[0].with_suffix(".html"), ReportOptions())[0]
        print(f"Look at its predictions and step responses in {files[1]}.")
    else:
        print("With the extra `report`, trimtab report draws its predictions and step responses.")
    return {"files": list(map(str, files)), **PlantModel.load(files[0]).about}


def play(words: Sequence[str]) -> Result:
    parser = flags.command_parser("play", "FOLDER [--video FILE] [options]", "Watch a policy.")
    flags.add_episode_options(parser, 1)
    parser.add_argument("--video", type=Path, metavar="FILE", help=".mp4 or .gif; else a window")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    arguments = parser.parse_args(words)
    run = Run(arguments.folder, trust=arguments.trust)
    policy = run.policy(best=arguments.best)
    asked = arguments.episodes, arguments.seed, arguments.env, arguments.env_kwargs
    settings, source = evaluation_job(run, *asked)
    if source.env == "unity":
        if arguments.video:
            raise UsageError("Unity draws in its own window, which cannot be recorded from here.")
        source = replace(source, unity=replace(source.unity, time_scale=1.0, no_graphics=False))
    if arguments.video and not arguments.force:
        require_free(arguments.video, ", or pass --force")
    seeds = episode_seeds(settings.seed, Stream.TEST_EPISODES, settings.eval_episodes)
    recorder = video.VideoRecorder(source)
    with closing(recorder):
        if not (arguments.accept_changed_env or (arguments.env_kwargs and not arguments.env)):
            require_fit(policy.about, source, recorder.description, bool(arguments.env))
        with recorder.screen(arguments.video) as screen:
            evaluation = recorder.play(policy, seeds, settings.eval_max_steps, screen)
    print(evaluation)
    written = arguments.video and str(arguments.video)
    return {"mean": evaluation.mean, "returns": evaluation.returns, "video": written}


def report(words: Sequence[str]) -> Result:
    purpose = "Write one HTML page about a run, or to compare several."
    parser = flags.command_parser("report", "FOLDER... [options]", purpose)
    parser.add_argument("folders", nargs="+", type=Path, help="runs, folders of them, or a model")
    parser.add_argument("--out", type=Path, default=Path("report.html"), help="[report.html]")
    parser.add_argument("--figures", type=Path, metavar="FOLDER", help="for each plot, and its CSV")
    kinds = "png", "pdf", "svg"
    parser.add_argument("--format", choices=kinds, default="png", help="theirs [png]")
    meaning = "one for each group"
    parser.add_argument("--labels", nargs="+", default=(), metavar="TEXT", help=meaning)
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="points to average [1]")
    parser.add_argument("--map", type=int, nargs=2, metavar="N", help="the inputs to map [0 1]")
    parser.add_argument("--no-play", action="store_true", help="play no episodes")
    parser.add_argument("--best", action="store_true", help="judge the best policy, not the latest")
    flags.add_trust(parser)
    flags.add_control_options(parser)
    arguments = parser.parse_args(words)
    require_extra("matplotlib", "report", "A report")
    from trimtab.report.writing import ReportOptions, write_report

    drawing = arguments.figures, arguments.format, arguments.map
    options = ReportOptions(*drawing, not arguments.no_play, trust=arguments.trust)
    control = flags.control_options(arguments)
    options = replace(options, best=arguments.best, control=control, grid=arguments.grid)
    options = replace(options, labels=arguments.labels, smoothing=arguments.smooth)
    files, skipped = write_report(expanded(arguments.folders), arguments.out, options)
    for line in skipped:
        print(f"Left out: {line}", file=sys.stderr)
    print(f"Wrote {files[0]}" + f" and {len(files) // 2} plots" * (len(files) > 1) + ".")
    return {"files": list(map(str, files)), "skipped": skipped}


def export(words: Sequence[str]) -> Result:
    purpose = "Write a policy as ONNX, C or an FMU."
    parser = flags.command_parser("export", "FOLDER FILE [options]", purpose)
    parser.add_argument("folder", type=Path, help="a run folder or a policy file")
    parser.add_argument("file", type=Path, help=".onnx, .c or .fmu")
    parser.add_argument("--best", action="store_true", help="the best policy, not the latest")
    parser.add_argument("--agent", metavar="NAME", help="which agent of a team")
    meaning = "from one action to the next, if the policy does not know"
    parser.add_argument("--period", type=flags.positive, metavar="SECONDS", help=meaning)
    meaning = "give every ONNX model the outputs outside and rejected"
    parser.add_argument("--flags", action="store_true", help=meaning)
    ways, meaning = ("optional", "required", "none"), "that input of ONNX with a state [optional]"
    parser.add_argument("--applied", choices=ways, default=ways[0], help=meaning)
    parser.add_argument("--force", action="store_true", help="replace the files if they exist")
    arguments = parser.parse_args(words)
    if needs_candidates(arguments.folder, best=arguments.best):
        raise UsageError("No export can hold your own candidates function.")
    policy = load_policy(arguments.folder, best=arguments.best, agent=arguments.agent)
    options = OnnxOptions(arguments.flags, arguments.applied)
    files, note = write_export(policy, arguments.file, arguments.force, arguments.period, options)
    print(f"Wrote {', '.join(map(str, files))}. {note}")
    if not arguments.best and (warning := shortfall(arguments.folder.expanduser())):
        print(f"Warning: {warning}")
    return {"files": list(map(str, files))}


def sweep(words: Sequence[str]) -> Result:
    purpose = "Run a grid or a search over settings. Repeating the command continues it."
    parser = flags.command_parser("sweep", "FILE --out FOLDER [options]", purpose)
    parser.add_argument("file", type=Path, help="settings as for train, and a table [sweep]")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="for its results")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    parser.add_argument("--only", type=int, metavar="N", help="train only run N of a grid, from 0")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    arguments = parser.parse_args(words)
    plan, folder = SweepPlan.read(arguments.file), arguments.out.expanduser()
    if arguments.only is not None:
        config = one_run(plan, folder, arguments.only)
        run = execute(config, None, arguments.quiet, False)
        return {"out": str(run.path), **run.record}
    with closing(choose_display(arguments.quiet)) as display:
        return run_sweep(plan, folder, arguments.ray, display)
