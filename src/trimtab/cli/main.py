"""Picks the command, and turns its outcome into output and an exit status."""

import difflib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout

from trimtab.core.errors import Interrupted, RunError, UsageError
from trimtab.core.version import __version__

COMMANDS = {"train": "train", "resume": "resume", "eval": "evaluate"}

HELP = """\
usage: trimtab COMMAND ...

Train controllers for continuous actions by deep reinforcement learning.

commands:
  train    train a policy     trimtab train td3 Pendulum-v1 --out runs/p
  resume   continue a run     trimtab resume runs/p --steps 200000
  eval     measure a policy   trimtab eval runs/p --episodes 100

trimtab COMMAND --help lists a command's options, and trimtab --version gives the version.
Exit status: 0 done, 2 a mistake in the call, config or environment, 1 a failure while running."""


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"trimtab {__version__}" if "--version" in words else HELP)
        return 0 if words else 2
    try:
        _dispatch(words[0], words[1:])
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT)
    return 0


def _dispatch(name: str, words: Sequence[str]) -> None:
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, 1, 0)[0]
        raise UsageError(f"There is no command {name!r}. Did you mean {nearest}?")
    from trimtab.cli import commands

    as_json = "--json" in words
    with _output_to_stderr() if as_json else nullcontext():
        result = getattr(commands, COMMANDS[name])(words)
    if as_json:
        print(json.dumps(result))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Simulators print, from Python and from C, and none of that may reach the JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
