"""Grids and searches over settings."""
