"""Unity ML-Agents, whose Python package cannot share an interpreter with JAX."""
