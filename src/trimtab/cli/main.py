"""Picks the command, and turns its outcome into output and an exit status."""

import atexit
import difflib
import gc
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from trimtab.core.backend import collector_paused
from trimtab.core.errors import Interrupted, RunError, UsageError
from trimtab.core.version import __version__

COMMANDS = {
    "train": "commands.train",
    "resume": "commands.resume",
    "eval": "evaluation.evaluate",
    "import": "importing.import_model",
    **{name: f"tools.{name}" for name in ("check", "fit", "play", "report", "export", "sweep")},
}

HELP = """\
usage: trimtab COMMAND ...

Train controllers by deep reinforcement learning.

commands:
  check    find faults in an environment   trimtab check my_sim.py:Boiler
  fit      fit a model of a plant to logs  trimtab fit log.csv --out plant.safetensors
  train    train a policy                  trimtab train td3 Pendulum-v1 --out runs/p
  resume   continue a run                  trimtab resume runs/p --steps 200000
  eval     measure a policy                trimtab eval runs/p --episodes 100
  play     watch it, or record a video     trimtab play runs/p --video p.mp4
  report   plot and compare runs           trimtab report runs/* --out report.html
  export   write it as ONNX, C or an FMU   trimtab export runs/p policy.c
  import   read a Stable-Baselines3 model  trimtab import m.zip p.safetensors --env Pendulum-v1
  sweep    run a grid or a search          trimtab sweep sweep.toml --out runs/sweep

trimtab COMMAND --help lists a command's options, and trimtab --version gives the version.
Exit status: 0 done, 2 a mistake in the call, config or environment, 1 a failure while running."""


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        words = sys.argv[1:]
        atexit.register(gc.freeze)  # Exit sooner: collecting JAX's many objects is slow.
    for stream in sys.stdout, sys.stderr:  # A pipe on Windows cannot encode characters such as σ.
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"trimtab {__version__}" if "--version" in words else HELP)
        return 0 if words else 2
    try:
        return _dispatch(words[0], words[1:])
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # As under `| head`. Keep Python from flushing into it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT)


def _dispatch(name: str, words: Sequence[str]) -> int:
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, 1, 0)[0]
        raise UsageError(f"There is no command {name!r}. Did you mean {nearest}?")
    module, function = COMMANDS[name].split(".")
    as_json = "--json" in words
    with _output_to_stderr() if as_json else nullcontext(), warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
        with collector_paused():
            command = getattr(import_module(f"trimtab.cli.{module}"), function)
        result = command(words)
    if as_json:
        print(json.dumps(result))
    return 0 if result.get("ok", True) else 2


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Send stdout to stderr, so that a simulator's prints, even from C, stay out of the JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
