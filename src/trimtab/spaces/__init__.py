"""How observations and actions map to flat arrays. It needs only NumPy."""
