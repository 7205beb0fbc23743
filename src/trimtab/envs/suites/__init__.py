"""Tasks from third-party suites, looked up by name."""
