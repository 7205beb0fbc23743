"""The `train` and `resume` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.cli import flags
from trimtab.cli.flags import Result
from trimtab.config.request import Config, algorithm_in, find_learner
from trimtab.config.schema import Schema, schema_of
from trimtab.config.trust import require_trusted
from trimtab.learners import AUTO, NAMES
from trimtab.store.folder import RunFolder, read_config
from trimtab.training.api import execute, stored_config


def train(words: Sequence[str]) -> Result:
    parser = flags.command_parser(
        "train",
        "ALGORITHM ENV [--out FOLDER] [--config FILE] [settings]",
        "Train a policy. The algorithm auto picks one that suits the job. Repeating the command "
        "continues the run. The settings below are one algorithm's, by default sac's, with their "
        "defaults in brackets. For another, run: trimtab train ppo --help",
    )
    parser.epilog = (
        f"{flags.STARRED} For all settings, such as --baseline, --residual, --memory and "
        "--smoothness for a plant with a PID: trimtab train ALGORITHM --help-all"
    )
    parser.add_argument("--help-all", action="help", help="show every setting, and exit")
    parser.add_argument("algorithm", nargs="?", help=f"{', '.join(NAMES)}, or file.py:name")
    kinds = "a Gymnasium id, file.py:name, module:name, and more"
    parser.add_argument("environment", nargs="?", metavar="env", help=kinds)
    parser.add_argument("--out", metavar="FOLDER", help="the run folder [a new one under runs/]")
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings in TOML; flags win")
    _add_run_options(parser)
    schema = _schema_for(words)
    shown = schema.names if "--help-all" in words else schema.common
    flags.add_settings(parser, schema, shown if flags.wants_help(words) else ())
    arguments, settings = flags.parse(parser, schema, words)
    named = {"algorithm": arguments.algorithm, "env": arguments.environment, "out": arguments.out}
    keywords = {name: value for name, value in named.items() if value is not None} | settings
    return _train(Config.gather(arguments.config, keywords), arguments, resuming=False)


def resume(words: Sequence[str]) -> Result:
    parser = flags.command_parser(
        "resume",
        "FOLDER [--steps N] [settings]",
        "Continue a run from its checkpoint. --steps or --episodes gives the new total. "
        "A setting that is left out stays as it was.",
    )
    parser.add_argument("folder", type=Path, help="the run folder")
    _add_run_options(parser)
    flags.add_trust(parser)
    algorithm, wants_help, parser.epilog = "td3", flags.wants_help(words), flags.STARRED
    if words and not words[0].startswith("-"):
        folder = Path(words[0]).expanduser()
        named = algorithm_in(RunFolder(folder).config(), folder)
        # Asking for help must not run the folder's code, so TD3's settings stand in for its own.
        if not (wants_help and ":" in str(named)):
            require_trusted(folder, {"algorithm": named}, "--trust" in words)
            algorithm = named
    schema = schema_of(find_learner(algorithm))
    shown = schema.where(lambda entry: entry.rules.adjustable or entry.rules.tunable)
    flags.add_settings(parser, schema, shown if wants_help else ())
    arguments, settings = flags.parse(parser, schema, words)
    config = stored_config(arguments.folder, settings, arguments.trust)
    return _train(config, arguments, resuming=True)


def _schema_for(words: Sequence[str]) -> Schema:
    """Find the algorithm's settings before parsing, since they decide which flags exist."""
    if words and not words[0].startswith("-"):
        return schema_of(find_learner(algorithm_in({"algorithm": words[0]}, Path.cwd())))
    for word in words:
        if word.lower() in NAMES:
            return schema_of(find_learner(word.lower()))
    scout = flags.Parser(prog="trimtab train", add_help=False)
    scout.add_argument("--config", type=Path)
    file = scout.parse_known_args(words)[0].config
    return schema_of(find_learner(algorithm_in(read_config(file), file.parent) if file else AUTO))


def _add_run_options(parser: flags.Parser) -> None:
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    meaning = "continue even if the simulator no longer behaves as it did"
    parser.add_argument("--accept-changed-env", action="store_true", help=meaning)


def _train(config: Config, arguments: Any, resuming: bool) -> Result:
    run = execute(config, None, arguments.quiet, resuming, arguments.accept_changed_env)
    return {"out": str(run.path), **run.record}
