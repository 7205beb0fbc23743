"""Where experience waits to be learned from, and how many updates it earns."""
