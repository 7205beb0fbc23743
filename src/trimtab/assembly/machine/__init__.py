"""What this machine offers a run: devices, memory and the state of the process."""
