"""One module per library, each run in a process of its own, and the code that starts them."""
