"""Finds what in an environment would spoil training."""
