"""The private names of torch that this package needs."""

IMPORTED_BY_OPTIMIZERS = "torch._dynamo"
"""Importing it takes seconds, which each of the trials' processes would spend again."""
