"""Short trials of an environment, and the faults that they show. `train` and `check` share them."""
