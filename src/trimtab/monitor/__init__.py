"""Watching a run. Nothing here can change what is learned."""
