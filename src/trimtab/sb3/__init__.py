"""Turns a model of Stable-Baselines3 into a policy file, without PyTorch and with no pickle run."""
