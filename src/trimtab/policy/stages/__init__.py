"""The stages that settings turn on. Settings, files, loops and exports all go by this table."""

from collections.abc import Sequence
from dataclasses import replace

from trimtab.policy.stages.clock import Clock
from trimtab.policy.stages.correction import Correction
from trimtab.policy.stages.filters import Filters
from trimtab.policy.stages.last_action import LastAction
from trimtab.policy.stages.rate_limit import RateLimit
from trimtab.policy.stages.recurrent import Recurrent
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import Stage

STAGES: tuple[Stage, ...] = (
    LastAction(),
    RateLimit(),
    Correction(),
    Filters(),
    Clock(),
    Recurrent(),
)
"""From the plant to the network. Readings pass them in this order, and actions in the reverse.

A GRU comes last, since it reads what the others add, and learning looks for it at a frame's end.
"""


def with_stages(interface: Interface, stages: Sequence[Stage]) -> Interface:
    """Return the interface with these stages, each fitted to the spaces and checked."""
    interface = replace(interface, stages=())
    for stage in stages:
        fitted = replace(stage, signals=interface.layout.numbers, bounds=interface.bounds)
        fitted.check()
        interface = replace(interface, stages=(*interface.stages, fitted))
    return interface
