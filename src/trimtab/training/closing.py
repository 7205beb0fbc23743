"""The closing lines of a run, which say what came of it."""

from collections.abc import Iterator

from trimtab.monitor.verdict import Verdict, listed
from trimtab.spaces.observations import figure
from trimtab.store.choices import in_force, shown
from trimtab.training.checkpointing import RunState


def of_choices(run_state: RunState, is_given_a_state: bool) -> Iterator[str]:
    """Yield the choices of `auto`, and how to call a policy with a state that nobody asked for."""
    if trial := run_state.trial:
        yield f"The trial of {shown(trial['settings'])} is judged if the run is continued."
    if chosen := in_force(run_state.choices):
        yield f"auto chose {shown(chosen)}."
    if is_given_a_state:
        yield (
            "The policy has a state: call it once for each step, "
            "and call policy.reset() when an episode starts."
        )


def last_line(
    status: str, step: int, seconds: float, run_state: RunState, verdict: Verdict | None, spent: int
) -> str:
    """`spent` counts the steps that an instance took outside training."""
    text = f"{status.capitalize()} at step {step:,} after {seconds:,.1f} s"
    if solved := status == "solved" and run_state.solved:
        text += f", at a confirmed return of {figure(solved['return'])}"
    if verdict and (rivals := verdict.loses_to):
        text += f", with a policy that is worse than {listed(rivals)}"
    if status == "unfinished":
        text += ". The curriculum never reached its last stage, which is the task"
    if spent:
        text += f". With checks and evaluations, the instance took {step + spent:,} steps"
    return text
