"""Rows of Dense layers as single calls to C, for learning on a CPU.

At a controller's sizes, XLA spends much of its time between products. The layers' own `__call__`
stays the definition: it runs wherever these kernels do not, and tests hold the two equal.
"""
