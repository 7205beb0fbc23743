"""Simulators of several agents, which the loops see as one environment."""
