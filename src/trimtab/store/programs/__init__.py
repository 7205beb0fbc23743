"""A cache of compiled programs that, unlike JAX's own, finds a program without tracing it."""
