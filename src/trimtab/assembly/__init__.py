"""From settings to objects, refusing what makes no sense together."""
