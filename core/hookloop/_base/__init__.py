"""Containers of tensors, devices, RNG state: what knows nothing of training."""
