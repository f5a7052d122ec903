"""Micro-batches without padding for hookloop."""

from ._plugin import Microbatch

__all__ = ["Microbatch"]
