"""Whether rewards that are not standardized have a size that learning can use."""

import numpy as np

SMALLEST, LARGEST = 0.03, 100
"""Usable sizes of a reward. Below them, penalties and the noise of fresh weights outweigh it."""


def scale_advice(rewards: np.ndarray, scale: float = 1.0) -> tuple[str, str] | None:
    """Return a problem and its fix, unless rewards [...] times `scale` are near enough to 1.

    The size is the root mean square without zeros, so that a sparse reward counts in full.
    """
    paid = rewards[rewards != 0].astype(float)
    size = float(np.sqrt(np.mean(paid**2))) if paid.size else 0.0
    if not 0 < size < np.inf or SMALLEST <= scale * size <= LARGEST:
        return None
    factor = f" (times {scale:g})" * (scale != 1)
    return (
        f"A step's reward is about {size:.3g}{factor} in size, and learning expects about 1.",
        f"Set reward_scale = {10 ** -round(np.log10(size)):g}, or standardize_rewards.",
    )
