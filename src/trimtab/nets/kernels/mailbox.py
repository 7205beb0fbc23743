"""Keeps a compiled program running from block to block, and passes it each through memory.

For a small network, a call to JAX and the threads that it wakes cost as much as an update.
"""

import ctypes
import itertools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels import calls, loading

Launch = Callable[[np.ndarray, np.int32], Array]
"""Calls the program with a block and a ticket, and returns its last answer."""

NO_TICKET = np.int32(0)
ROUND_SECONDS, ROUND_BLOCKS = 0.01, 4
"""The least time, and the fewest blocks, over which one way is timed."""
FEWEST_ROUNDS, MOST_ROUNDS = 4, 64
"""The rounds of the faster way before the other is tried. They double while it stays faster."""


class _Shared:
    """What all mailboxes share. As globals of the module, these would change programs' digests."""

    def __init__(self) -> None:
        self.tickets = itertools.count()
        self.in_use: Sequence[object] = ()
        """The holder's buffers, which the program may write after an interrupted wait."""


_shared = _Shared()


def repeated(
    advance: Callable[[Tree, Array], tuple[Tree, Array]],
    state: Tree,
    block: Array,
    ticket: Array,
    answer: Array,
) -> tuple[Tree, Array]:
    """Trace a loop that calls `advance` on the block, and on each that is posted in good time."""
    if not calls.take(block):
        return advance(state, block)

    def turn(carry: Tree) -> Tree:
        state, answer = advance(*carry[:2])
        block, goes_on = calls.call("exchange", [ticket, answer], [carry[1], ticket])
        return state, block, answer, goes_on

    first = state, block, answer, np.int32(1)
    state, _, answer, _ = jax.lax.while_loop(lambda carry: carry[3] > 0, turn, first)
    return state, answer


class Mailbox:
    """Python's side of `repeated`. Timing decides how a block travels, but never its results."""

    def __init__(self, block: np.ndarray, answer: np.ndarray, may_stay: bool) -> None:
        self._ticket, self._race = 0, _Race() if may_stay else None
        self._block, self._answer = np.zeros_like(block), np.zeros_like(answer)
        self._pointers = [x.ctypes.data_as(ctypes.c_void_p) for x in (self._block, self._answer)]
        self._is_held = False
        self.result: Array = self._answer
        """What the program gives when it ends."""

    def send(self, block: np.ndarray, launch: Launch) -> None:
        """Have the program begin on this block. The last one's answer must have been received."""
        self._block[...] = block
        if not (self._race and self._race.prefers_staying()):
            self.dismiss()
            self._is_held, self.result = False, launch(self._block, NO_TICKET)
        elif not (self._is_held and loading.library().trimtab_post(self._ticket)):
            self._launch_to_stay(launch)

    def receive(self) -> Array:
        """Wait for the answer to the last block. It is valid until the next is sent."""
        self._is_held = self._is_held and loading.library().trimtab_await(self._ticket)
        return self._answer if self._is_held else self.result

    def dismiss(self) -> None:
        """Let the program end once it has answered, as its state is about to be read."""
        if self._is_held:
            self.receive()
            loading.library().trimtab_release(self._ticket)

    def _launch_to_stay(self, launch: Launch) -> None:
        # A new ticket, as the last program may still look for its own. C adds a state below 8.
        self._ticket = 8 + 8 * (next(_shared.tickets) % 2**27)
        try:
            self._is_held = loading.library().trimtab_claim(self._ticket, *self._pointers)
            if self._is_held:
                _shared.in_use = self._pointers
            ticket = np.int32(self._ticket) if self._is_held else NO_TICKET
            self.result = launch(self._block, ticket)
        except BaseException:
            loading.library().trimtab_release(self._ticket)
            self._is_held = False
            raise


class _Race:
    """Times blocks with the mailbox and without, as polling is slower on a crowded machine."""

    def __init__(self) -> None:
        self._stays, self._rounds, self._left = True, FEWEST_ROUNDS, FEWEST_ROUNDS
        self._began, self._blocks, self._usual = time.perf_counter(), 0, math.inf

    def prefers_staying(self) -> bool:
        """Count a block, and return whether it should go by the mailbox."""
        seconds, self._blocks = time.perf_counter() - self._began, self._blocks + 1
        if seconds > ROUND_SECONDS and self._blocks >= ROUND_BLOCKS:
            self._end_round(seconds / self._blocks)
            self._began, self._blocks = self._began + seconds, 0
        is_trial = not self._left
        return self._stays != is_trial

    def _end_round(self, seconds: float) -> None:
        if self._left:  # A pause only ever slows a round, so the faster of the last two counts.
            self._usual = min(self._usual, seconds) if self._left == 1 else seconds
            self._left -= 1
            return
        has_lost = seconds < self._usual
        self._stays ^= has_lost
        self._left = self._rounds = (
            FEWEST_ROUNDS if has_lost else min(2 * self._rounds, MOST_ROUNDS)
        )
