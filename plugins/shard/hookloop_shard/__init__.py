"""Parameters, gradients and optimizer state divided among ranks, for hookloop."""

from ._plugin import Shard

__all__ = ["Shard"]
