"""Looks inside one run: the states in its replay, and its critic on fresh episodes."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from trimtab.agent.valuer import Valuer
from trimtab.assembly.agent import build_learner
from trimtab.assembly.environment import open_job
from trimtab.assembly.machine.host_state import as_guest, use_compilation_cache
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs.playing import Player
from trimtab.envs.simulators.base import Simulators
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.choices import chosen_in
from trimtab.store.datasets.recordings import Recording
from trimtab.store.folder import RunFolder
from trimtab.store.trees import fill
from trimtab.training.api import stored_config

EPISODES, MOST_STEPS, POINTS_EACH, MOST_PIECES = 10, 1_000, 30, 24


class Rollouts(NamedTuple):
    states: np.ndarray
    """[N, D] the public numbers of each step."""
    actions: np.ndarray
    """[N, A] in [-1, 1] units."""
    predicted: np.ndarray
    """The critic's values for some of the steps, in the environment's reward units."""
    real: np.ndarray


def replay_states(folder: Path, interface: Interface) -> np.ndarray | None:
    """Return a sample [N, D] of the public numbers in replay, if the run keeps one."""
    pieces, samples = sorted(folder.glob("checkpoint/replay-*.safetensors")), []
    for path in pieces[:: len(pieces) // MOST_PIECES + 1]:
        with suppress(OSError), safetensors.safe_open(path, "numpy") as file:  # It may be training.
            rows = file.get_tensor("observation")[file.get_tensor("position") >= 0]
            frames = rows.reshape(len(rows), interface.stack, rows.shape[1] // interface.stack)
            public = frames[..., frames.shape[-1] - interface.layout.numbers :]
            samples.append(public.reshape(len(rows), interface.stack * public.shape[-1]))
    every = sum(map(len, samples)) // 20_000 + 1
    return np.concatenate(samples)[::every] if samples else None


@as_guest()
def roll_out(folder: Path, policy: AnyPolicy, trust: bool = False) -> Rollouts:
    """Play fresh episodes beside the critic. This imports the run's code, if that is trusted."""
    with ExitStack() as stack:
        place = RunFolder(folder)
        opened = open_job(stored_config(folder, {}, trust), place, place.config(), True, stack)
        config = opened.config.changed(**chosen_in(folder))
        interface = opened.probe.description.interface.staged_like(policy.interface)
        policy.interface.require_same_spaces(interface.public, "The policy", "the environment")
        use_compilation_cache()
        value = Valuer(*build_learner(config, interface.spec(config.run.envs), interface))
        saved = fill(value.blank(), Checkpoint(folder / "checkpoint").load()[0], "agent/")
        episodes = [_recorded(policy, opened.probe, number) for number in range(EPISODES)]

    predicted, real, discount = [], [], value.learner.discount
    for episode in episodes:
        frames, actions, rewards, terminated = episode
        steps = np.linspace(0, len(rewards) - 1, POINTS_EACH).astype(int)
        stacks = frames[episode.history(interface)[steps]].reshape(len(steps), -1)
        values = value(saved, stacks, actions[steps])
        # Past a time limit only the critic knows the value, so steps that rest on it are left out.
        beyond = (not terminated) * discount ** (len(rewards) - 1.0 - steps)
        earned = np.append(rewards[:-1], rewards[-1] if terminated else values[-1])
        powers = discount ** np.arange(len(earned))
        sums = np.array([earned[t:] @ powers[: len(earned) - t] for t in steps])
        predicted.append(values[beyond < 0.5])
        real.append(sums[beyond < 0.5])
    numbers = slice(interface.layout.privileged, interface.layout.all_numbers)
    states = np.tile(np.concatenate([e.frames[:-1, numbers] for e in episodes]), interface.stack)
    taken = np.concatenate([each.actions for each in episodes])
    return Rollouts(states, taken, np.concatenate(predicted), np.concatenate(real))


def _recorded(policy: AnyPolicy, simulators: Simulators, number: int) -> Recording:
    player = Player(simulators, policy.chain)
    interface = player.interface
    seeds, seen, outputs = [episode_seed(0, Stream.TEST_EPISODES, number)], [], []

    def act(_: int, stacked: np.ndarray) -> np.ndarray:
        seen.append(stacked[0, -interface.frame_size :].copy())
        outputs.append(policy.act_in(interface, stacked))
        return outputs[-1]

    played = player.play(seeds, act, MOST_STEPS, record=True)
    frames = np.array([*seen, played.last_observations[0, -interface.frame_size :]])
    actions = interface.bounds.as_learned(np.array(outputs)[:, 0])
    return Recording(frames, actions, played.first.rewards, played.first.terminated)
