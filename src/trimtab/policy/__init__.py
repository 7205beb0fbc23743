"""The policy: its stages, its one step, and its file. It needs only NumPy and safetensors."""
