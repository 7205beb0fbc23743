"""Keeps traced programs between runs, as tracing is half of a short run's start."""
