"""Other people's tasks, by name."""
