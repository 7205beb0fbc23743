"""Turns FMUs and python-control systems into environments, given a few settings."""
