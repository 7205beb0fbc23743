"""Layers, networks and their optimizer."""
