"""Optimizers, their gradients and their learning rates."""
