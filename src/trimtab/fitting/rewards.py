"""Fits the reward as a few terms of the kinds that costs are written in.

A file holds no code, and a plant's reward may be known only by its values. Few terms recover most
costs exactly, and so stay right far from the data.
"""

from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Weights
from trimtab.envs.plants.model import network, reward_inputs
from trimtab.fitting import network as networks
from trimtab.fitting.history import History

MOST_ROWS, MOST_VALUES, MOST_TERMS = 4_000, 10**7, 40


class Reward(NamedTuple):
    arrays: Weights
    is_rewarded: np.ndarray
    """[S] the signals that it depends on."""
    prices_moves: bool
    """Whether it depends on the change of an action."""
    error: float
    """The share of its variance that is left unexplained."""


def fitted_reward(history: History) -> Reward:
    steps = history.steps
    # An episode's first action has none before it, and a termination may have a reward of its own.
    usual = steps[~history.terminated[steps] & (history.position[steps] > 0)]
    usual = usual if len(usual) > 10 else steps
    left, right, is_kink = _terms(history)
    most_rows = min(MOST_ROWS, MOST_VALUES // len(is_kink))
    at = np.sort(np.random.default_rng(0).permutation(usual)[:most_rows])
    inputs, rewards = _inputs(history, at), history.rewards[at]
    values = inputs @ left
    values = np.where(is_kink, abs(values), values * (inputs @ right))
    # A sensor's noise weighs more in a large cost, and would hide the small terms.
    distances = abs(rewards - np.median(rewards))
    trust = 1 / np.sqrt(distances + np.median(distances) + 1e-3 * distances.mean() + 1e-30)
    chosen = _chosen(values * trust[:, None], rewards * trust)
    weights = np.linalg.lstsq(values[:, chosen] * trust[:, None], rewards * trust)[0]
    left, right, is_kink = left[:, chosen], right[:, chosen], is_kink[chosen]
    arrays = {"reward.square": (left * weights * ~is_kink) @ right.T}
    arrays |= {"reward.kinks": left, "reward.slopes": weights * is_kink}
    errors, spread = (rewards - values[:, chosen] @ weights)[:, None], rewards.std() or 1
    if (
        errors.std() > 0.01 * spread
        and networks.promise(inputs, errors / spread, history.fold[at]) > networks.WORTH_TRYING
    ):
        every = np.eye(inputs.shape[1])
        arrays |= networks.fitted("reward", every, inputs, errors, history.stretch[at], 1)
        errors = errors - network(arrays, "reward", inputs, 0)
    # Unless the terms are exact, a policy would seek out the places where they promise too much.
    room = (rewards.max() - np.median(rewards)) * (errors.std() < 1e-3 * spread)
    most, lasts = history.rewards[steps].max() + room, history.rewards[history.terminated]
    arrays["reward.ends"] = np.array([most, lasts.mean() - rewards.mean() if len(lasts) else 0])
    sizes, uses = (values[:, chosen] * weights).std(0) / spread, (left != 0) | (right != 0)
    signals, actions = history.signals, len(history.switches)
    after, now, acted, last, _ = np.split(uses, np.cumsum([signals, signals, actions, actions]))
    is_rewarded = (after | now)[:, sizes > 0.05].any(1)
    prices_moves = bool((acted & last)[:, sizes > 0.005].any())
    return Reward(arrays, is_rewarded, prices_moves, float(errors.var() / spread**2))


def _inputs(history: History, at: np.ndarray) -> np.ndarray:
    return np.asarray(reward_inputs(history.windows(at, 2), history.after(at)))


def _terms(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List T terms by two linear forms [Q, T] each: their product, or the first one's size."""
    mean, scale = (
        np.concatenate([x[: history.signals], x, x[history.signals :]])
        for x in (history.mean, history.scale)
    )
    *standard, one = np.eye(len(mean) + 1)
    raw = [s * each + m * one for each, m, s in zip(standard, mean, scale, strict=True)]
    gaps = [*raw, *(a - b for a, b in combinations(raw, 2))]
    products = [(one, one), *((one, each) for each in standard), *((gap, gap) for gap in gaps)]
    products += combinations_with_replacement(standard, 2)
    left, right = np.array([*products, *((gap, 0 * one) for gap in gaps)]).transpose(1, 2, 0)
    return left, right, np.arange(left.shape[1]) >= len(products)


def _chosen(values: np.ndarray, rewards: np.ndarray) -> list[int]:
    """Add the term [K, T] that helps most while any helps, and then drop needless ones."""
    count, floor = len(rewards), 1e-9 * (rewards @ rewards) + 1e-300
    price = 1 + max(3 * np.log(values.shape[1]) / count, 0.005)
    rest, errors, chosen, best = values.copy(), rewards, list[int](), 0
    least = 1e-12 * np.einsum("kt,kt->t", rest, rest) + 1e-300
    while len(chosen) < min(MOST_TERMS, count / 5):
        direction = rest[:, best] / np.linalg.norm(rest[:, best])
        errors = errors - direction * (direction @ errors)
        rest -= np.outer(direction, direction @ rest)
        chosen.append(best)
        sizes = np.einsum("kt,kt->t", rest, rest)
        gains = np.where(sizes > least, (errors @ rest) ** 2 / np.maximum(sizes, least), 0)
        best = int(np.argmax(gains >= (1 - 1e-6) * gains.max()))  # Of equals, the simplest.
        if errors @ errors + floor < price * (errors @ errors - gains[best] + floor):
            break

    def missed(terms: list[int]) -> float:
        fit = values[:, terms] @ np.linalg.lstsq(values[:, terms], rewards)[0]
        return float(((rewards - fit) ** 2).sum() + floor)

    for term in chosen[1:]:
        if missed(others := [each for each in chosen if each != term]) < price * missed(chosen):
            chosen = others
    return chosen
