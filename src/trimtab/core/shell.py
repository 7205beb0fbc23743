"""What differs between the shells of Windows and of other systems."""

import glob
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path


def quoted(path: object) -> str:
    """Quote a path as one word of a command that the user can paste into a shell."""
    text = str(path)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:\\/-]+", text):
        return text
    if "$" in text or "`" in text:  # PowerShell would act on these between double quotes.
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", text) + "'"
    return f'"{text}"'


def expanded(paths: Iterable[Path]) -> list[Path]:
    """Expand ~ and glob patterns, as Windows shells do not. A path that exists is kept as it is."""
    found = []
    for path in (each.expanduser() for each in paths):
        matches = [] if path.exists() else sorted(glob.glob(str(path)))
        found += [Path(each) for each in matches] or [path]
    return found
