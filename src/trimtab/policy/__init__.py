"""A trained policy, and its file."""
