"""Settings, wiring, loops and evaluation."""
