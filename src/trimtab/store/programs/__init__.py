"""Keeps compiled programs under a name that takes no tracing to find, unlike JAX's own cache."""
