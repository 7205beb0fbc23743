"""Readers of the user's logs, datasets and tables of actions."""
