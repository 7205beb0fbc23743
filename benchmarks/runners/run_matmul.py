"""The most float32 FLOP/s that NumPy or JAX reaches in a matrix product on this machine."""

from .protocol import Job, calls_per_second, serve

SIZES = (256, 512, 1024, 2048)
# The best of several short trials, because interference only ever slows a trial down.
TRIALS = 4
TRIAL_SECONDS = 0.1


def measure(_: Job) -> float:
    return max(_best_flops(size) for size in SIZES)


def _best_flops(size: int) -> float:
    import jax
    import numpy as np

    matrix = np.random.default_rng(0).standard_normal((size, size), dtype=np.float32)
    other, product = matrix.copy(), np.empty_like(matrix)
    on_device, multiply = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    products = (
        lambda: np.matmul(matrix, other, out=product),
        lambda: multiply(on_device, on_device).block_until_ready(),
    )
    best = max(calls_per_second(call, TRIAL_SECONDS) for call in products for _ in range(TRIALS))
    return 2 * size**3 * best


if __name__ == "__main__":
    serve(measure, "numpy", "jax")
