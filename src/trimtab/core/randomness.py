"""Random numbers derived from (seed, stream, counter), so that no use affects another."""

from enum import IntEnum

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.types import Array


class Stream(IntEnum):
    """The uses of random numbers. Runs depend on the values: add streams, but never renumber."""

    INIT = 0
    ACT = 1
    SAMPLE = 2
    UPDATE = 3
    ADAPT = 4
    TRAINING_EPISODES = 5
    EVALUATION_EPISODES = 6
    CONFIRMATION_EPISODES = 7
    TEST_EPISODES = 8
    SIMULATE = 9
    PLANT = 10
    CHALLENGERS = 11
    TRIAL_EPISODES = 12


def episode_seed(seed: int, stream: Stream, episode: int) -> int:
    """Return a seed for `env.reset`. It has 31 bits because simulators pass it on to C."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, episode)).generate_state(1)[0] >> 1)


def generator(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream,)))


def key_table(seed: int) -> np.ndarray:
    """Return the data [32, 2] of one JAX key per stream, with spare rows for future streams."""
    return np.random.SeedSequence(seed).generate_state(64).reshape(32, 2)


def as_key(data: Array) -> Array:
    # Philox compiles in less than half the time of Threefry and, unlike rbg, gives a seed the
    # same numbers under vmap as alone.
    return jax.random.wrap_key_data(data, impl="philox4x32")


def key_for(table: Array, stream: Stream, counter: Array) -> Array:
    return jax.random.fold_in(as_key(table[int(stream)]), counter)
