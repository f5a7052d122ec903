"""A hookloop plugin that cuts padded batches into micro-batches with little padding."""

from ._plugin import Microbatch

__all__ = ["Microbatch"]
