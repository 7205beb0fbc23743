"""C kernels for a CPU: dense layers, convolutions, Adam, priorities, and traced NumPy code.

At a controller's sizes, XLA and NumPy spend much of their time between matrix products. The JAX
code stays the definition: it runs wherever these kernels do not, and tests hold the two equal.
"""
