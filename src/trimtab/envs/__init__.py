"""Everything between a user's simulator and the loop. Importing it never imports JAX."""
