"""Stepping simulators and learning. It writes no file."""
