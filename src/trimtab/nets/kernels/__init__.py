"""Kernels in C for a CPU: rows of layers, convolutions, Adam, priorities, and acting.

At a controller's sizes, XLA and NumPy spend much of their time between products. The code in JAX
stays the definition: it runs wherever these kernels do not, and tests hold the two equal.
"""
