"""Closes a seed's run that an error or a signal has ended early."""

import traceback
from contextlib import suppress

from trimtab.core.errors import RunError, TrimtabError
from trimtab.core.references import blame
from trimtab.store.folder import LOG
from trimtab.training.session import Session


def status_after(error: BaseException) -> dict[str, str]:
    """Return the entries of run.json for a run that this exception ended."""
    if not isinstance(error, Exception):
        return {"status": "interrupted"}
    cause = str(error) if isinstance(error, TrimtabError) else blame(error)
    return {"status": "failed", "error": cause}


def end(session: Session, error: BaseException, is_sound: bool) -> BaseException:
    """Save the run if its state is sound, and record the cause. Return the error to raise."""
    if is_sound:
        try:
            session.save()
        except RunError as unsaved:
            error = unsaved if not isinstance(error, Exception) else error
    outcome = status_after(error)
    with suppress(OSError, RunError):  # The disk may be what failed.
        if "error" in outcome:
            session.folder.log("".join(traceback.format_exception(error)))
        session.close(**outcome)
    if not isinstance(error, TrimtabError):
        return error
    saved = session.saved_at
    kept = f"The run is saved at step {saved:,}." if saved else "No step was saved."
    failure = type(error)(f"{str(error).rstrip('.')}.\n{kept} Details: {session.folder.path / LOG}")
    failure.__cause__ = error
    return failure
