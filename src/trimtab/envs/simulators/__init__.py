"""Sets of simulators behind one interface: here, in workers, in a vector or in JAX."""
